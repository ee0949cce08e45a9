//! Refuses a request with a field that its engine would ignore.

use axum::http::{HeaderValue, StatusCode};
use weightlift::ErrorCode;

use super::{form, json, refuse};
use crate::engines::Engine;
use crate::scheduler::Refusal;

/// `form_type` is the content type of a body that is a multipart form. Any other is JSON.
pub(super) fn check(engine: Engine, route: &str, body: &[u8], form_type: Option<&HeaderValue>) -> Result<(), Refusal> {
    let fields = engine.driver().ignored_fields(route);
    if fields.is_empty() {
        return Ok(());
    }
    let names: Vec<_> = fields.iter().map(|field| field.name).collect();
    let values = match form_type {
        Some(kind) => names.iter().map(|name| form::find(body, kind, name)).collect::<Result<_, _>>()?,
        None => json::find_each(body, &names)?,
    };
    let mut given = fields.iter().zip(values).filter_map(|(field, range)| Some((field, &body[range?])));
    let Some((field, _)) = given.find(|(field, value)| !field.is_harmless(value)) else { return Ok(()) };
    let hint = match field.harmless.join(" or ") {
        harmless if harmless.is_empty() => "leave it out, or serve the model with another engine".into(),
        harmless => format!("leave it out, give {harmless}, or serve the model with another engine"),
    };
    let message = format!("the {engine} engine cannot honour `{}`", field.name);
    Err(refuse(StatusCode::BAD_REQUEST, ErrorCode::Unsupported, message, hint))
}
