//! Asks a model for one chat completion, and reads it as it streams.

use reqwest::Method;
use serde::Serialize;
use serde_json::Value;
use weightlift::ErrorCode;

use super::client::{Client, EventStream, own_refusal};
use super::failure::{Failure, Result};

const ROUTE: &str = "/v1/chat/completions";
/// The most characters of an engine's error that are quoted.
const MAX_QUOTE_CHARS: usize = 1000;

/// What has arrived so far.
#[derive(Default, Serialize)]
pub(super) struct Answer {
    pub(super) content: String,
    pub(super) reasoning: String,
    pub(super) finish_reason: Option<String>,
    /// The engine's count of tokens.
    usage: Value,
}

/// The text that one event adds to an answer.
pub(super) struct Delta {
    pub(super) content: String,
    pub(super) reasoning: String,
}

/// Dropping it makes the engine stop generating.
pub(super) struct AnswerStream<'a> {
    client: &'a Client,
    events: EventStream<'a>,
    pub(super) answer: Answer,
}

impl<'a> AnswerStream<'a> {
    /// Returns when the reply begins, which may be after the model has started.
    pub(super) async fn open(client: &'a Client, request: &Value) -> Result<Self> {
        let open = async {
            let response = client.send(Method::POST, ROUTE, Some(request)).await?;
            let status = response.status();
            if status.is_success() {
                return client.event_stream(response);
            }
            let body = client.read_body(response).await?;
            let what = format!("the request was refused with HTTP {}", status.as_u16());
            Err(own_refusal(ROUTE, status, &body)
                .unwrap_or_else(|| engine_error(&what, &String::from_utf8_lossy(&body))))
        };
        Ok(Self { client, events: client.patiently(open).await?, answer: Answer::default() })
    }

    /// Returns `None` once the answer is whole.
    pub(super) async fn next(&mut self) -> Result<Option<Delta>> {
        let Some(event) = self.client.patiently(self.events.next()).await? else {
            // Not every engine sends `[DONE]`.
            return if self.answer.finish_reason.is_some() { Ok(None) } else { Err(self.client.cut_short()) };
        };
        if event.data == "[DONE]" {
            return Ok(None);
        }
        let chunk: Value = serde_json::from_str(&event.data).unwrap_or_default();
        if event.kind == "error" || !chunk.is_object() || !chunk["error"].is_null() || chunk["object"] == "error" {
            let own = serde_json::from_value(chunk["error"].clone());
            return Err(own.unwrap_or_else(|_| engine_error("the answer broke off", &event.data)));
        }
        let choice = &chunk["choices"][0];
        let text = |field: &str| choice["delta"][field].as_str().map(String::from);
        let delta = Delta {
            content: text("content").unwrap_or_default(),
            reasoning: text("reasoning_content").or_else(|| text("reasoning")).unwrap_or_default(),
        };
        self.answer.content += &delta.content;
        self.answer.reasoning += &delta.reasoning;
        if let Some(reason) = choice["finish_reason"].as_str() {
            self.answer.finish_reason = Some(reason.into());
        }
        if !chunk["usage"].is_null() {
            self.answer.usage = chunk["usage"].clone();
        }
        Ok(Some(delta))
    }
}

/// Each engine has its own form for errors.
fn engine_error(what: &str, body: &str) -> Failure {
    let parsed: Value = serde_json::from_str(body).unwrap_or_default();
    let places = [&parsed["error"]["message"], &parsed["error"], &parsed["message"], &parsed["detail"]];
    let said = places.into_iter().find_map(Value::as_str).unwrap_or(body);
    let said: String = said.trim().chars().take(MAX_QUOTE_CHARS).collect();
    let hint =
        "check that the model is one for chat and that the prompt fits it; `weightlift logs` has its engine's log";
    Failure::new(ErrorCode::EngineFailed, format!("{what}: {said}"), hint)
}
