//! Loads and unloads the LoRA adapters of an engine that is running.

use std::collections::{BTreeMap, BTreeSet};

use weightlift::ErrorCode;

use super::readiness;
use crate::engines::{Adapter, ControlRequest, Launch, Model, RuntimeAdapters};
use crate::failure::{Failure, Phase};
use crate::model::AdapterFetcher;
use crate::process::Endpoint;
use crate::scheduler::AdapterStatus;

/// The adapters that one engine has.
pub(super) struct EngineAdapters {
    fetcher: AdapterFetcher,
    /// `None` if the engine has only those that were on its command line.
    runtime: Option<RuntimeAdapters>,
    loaded: BTreeSet<String>,
    /// The fingerprint of each adapter that the engine has ever had. Other files never get the same name in it, since
    /// its prefix cache could then answer with what the old ones computed.
    fingerprints: BTreeMap<String, String>,
}

impl EngineAdapters {
    /// Gives an engine that has just made its first token the model's adapters, unless it was started with them.
    pub(super) async fn load_first(
        fetcher: AdapterFetcher,
        launch: &Launch,
        model: &Model,
        endpoint: &Endpoint,
    ) -> (Self, AdapterStatus) {
        let runtime = endpoint.engine.driver().runtime_adapters(launch, model);
        let mut this = Self { fetcher, runtime, loaded: BTreeSet::new(), fingerprints: BTreeMap::new() };
        if this.runtime.is_none() {
            model.adapters.iter().for_each(|adapter| this.record_loaded(adapter));
        }
        let status = this.apply(launch, &model.adapters, model.adapter_errors.clone(), endpoint).await;
        (this, status)
    }

    /// Changes the engine's adapters to those of `launch`. If it cannot, it changes nothing and returns the reason.
    pub(super) async fn sync(&mut self, launch: &Launch, endpoint: &Endpoint) -> Result<AdapterStatus, String> {
        let (adapters, errors) = self.fetcher.fetch_all(launch).await;
        match adapters.iter().find_map(|adapter| self.obstacle(adapter, endpoint)) {
            Some(reason) => Err(reason),
            None => Ok(self.apply(launch, &adapters, errors, endpoint).await),
        }
    }

    /// Says why only a new engine could serve `adapter`, if that is so.
    fn obstacle(&self, adapter: &Adapter, endpoint: &Endpoint) -> Option<String> {
        let name = &adapter.name;
        match (self.fingerprints.get(name), &self.runtime) {
            (Some(known), _) => (*known != adapter.fingerprint).then(|| format!("the adapter `{name}` has changed")),
            (None, None) => Some(format!("this {} cannot load the adapter `{name}` while it runs", endpoint.engine)),
            (None, Some(runtime)) => (adapter.rank > Some(runtime.max_rank))
                .then(|| format!("the adapter `{name}` has a rank above {}", runtime.max_rank)),
        }
    }

    async fn apply(
        &mut self,
        launch: &Launch,
        adapters: &[Adapter],
        mut errors: BTreeMap<String, Failure>,
        endpoint: &Endpoint,
    ) -> AdapterStatus {
        if let Some(RuntimeAdapters { load, unload, .. }) = self.runtime {
            let unwanted: Vec<_> = self.loaded.extract_if(.., |name| !launch.adapters.contains_key(name)).collect();
            for name in unwanted {
                // The manager routes no more requests to it, so an adapter that stays costs only memory.
                let _ = send(unload(&name), &name, endpoint).await;
            }
            for adapter in adapters {
                if !self.loaded.contains(&adapter.name) {
                    match send(load(adapter), &adapter.name, endpoint).await {
                        Ok(()) => self.record_loaded(adapter),
                        Err(failure) => drop(errors.insert(adapter.name.clone(), failure)),
                    }
                }
            }
        }
        self.fetcher.record_served(|name| self.loaded.contains(name));
        let served = self.loaded.iter().filter(|name| launch.adapters.contains_key(*name));
        AdapterStatus { served: served.cloned().collect(), errors }
    }

    fn record_loaded(&mut self, adapter: &Adapter) {
        self.loaded.insert(adapter.name.clone());
        self.fingerprints.insert(adapter.name.clone(), adapter.fingerprint.clone());
    }
}

/// Sends a request about the adapter `name`, and describes the engine's refusal.
async fn send(control: ControlRequest, name: &str, endpoint: &Endpoint) -> Result<(), Failure> {
    let reason = match readiness::control(endpoint, &control).await {
        Some(Ok(())) => return Ok(()),
        Some(Err(reason)) => reason,
        None => return Err(endpoint.why_broken().await),
    };
    let message = format!("{} cannot load the adapter `{name}`: {reason}", endpoint.engine);
    let hint = "give an adapter that was trained for this model, and reload";
    Err(Failure::new(ErrorCode::EngineFailed, message, hint).during(Phase::Load))
}
