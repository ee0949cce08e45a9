//! Reads the manager's whole state from its event stream, which gives it as of one moment.

use std::collections::BTreeMap;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use weightlift::ErrorCode;

use super::client::{Client, model_route};
use super::failure::{Failure, Result};
use super::view::Model;

#[derive(Serialize)]
pub(super) struct Snapshot {
    pub(super) models: Vec<Model>,
    /// Why the manager has not taken the config that is in its file.
    pub(super) config_error: Option<Failure>,
    #[serde(flatten)]
    pub(super) server: Server,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Server {
    /// By the manager's clock, in seconds since 1970.
    pub(super) time: f64,
    /// By device.
    pub(super) memory: BTreeMap<String, Pool>,
}

/// In bytes.
#[derive(Serialize, Deserialize)]
pub(super) struct Pool {
    pub(super) total: u64,
    usable: u64,
    pub(super) free: u64,
}

#[derive(Deserialize)]
struct ConfigEvent {
    error: Option<Failure>,
}

impl Snapshot {
    pub(super) async fn take(client: &Client) -> Result<Self> {
        let read = async {
            let mut events = client.subscribe("/api/events?follow=false").await?;
            let (mut models, mut config_error) = (Vec::new(), None);
            while let Some(event) = events.next().await? {
                let data = event.data.as_bytes();
                match event.kind.as_str() {
                    "model" => models.push(client.decode(data)?),
                    "config" => config_error = client.decode::<ConfigEvent>(data)?.error,
                    "server" => return Ok(Self { models, config_error, server: client.decode(data)? }),
                    _ => {}
                }
            }
            Err(client.not_a_manager("its events do not describe one"))
        };
        client.promptly(read).await
    }

    /// Takes one that has only the model which serves `name`.
    pub(super) async fn of_model(client: &Client, name: &str) -> Result<Self> {
        let mut snapshot = Self::take(client).await?;
        snapshot.models.retain(|model| model.serves(name));
        // The name of a model that has been removed may be another's by now.
        snapshot.models.sort_by_key(|model| model.removed);
        snapshot.models.truncate(1);
        if snapshot.models.is_empty() {
            // The manager's refusal suggests a name that is spelt alike.
            let route = model_route("/api/models", name)?;
            client.promptly(client.call::<serde_json::Value>(Method::GET, &route)).await?;
            return Err(Failure::new(
                ErrorCode::NotFound,
                format!("there is no model `{name}`"),
                "run `weightlift ps`",
            ));
        }
        Ok(snapshot)
    }
}

/// Returns the model that serves `name`, which may be one of its aliases or adapters.
pub(super) async fn find_model(client: &Client, name: &str) -> Result<Model> {
    Ok(Snapshot::of_model(client, name).await?.models.swap_remove(0))
}
