//! Reads a request's body, and the model that it names.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use serde_json::value::RawValue;
use weightlift::ErrorCode;
use weightlift::internal::Size;

use super::refuse;
use crate::scheduler::Refusal;

/// A client does not read the reply until it has sent its whole body. So that it sees the error, this much of a body
/// past the limit is read and dropped.
const MAX_DISCARDED_BYTES: u64 = 64 << 20;

fn bad_request(message: impl AsRef<str>, hint: &str) -> Refusal {
    refuse(StatusCode::BAD_REQUEST, ErrorCode::InvalidArgument, message, hint)
}

/// Reads a whole body of at most `limit` bytes.
pub(crate) async fn read(mut body: Body, limit: u64) -> Result<Bytes, Refusal> {
    let mut bytes = BytesMut::new();
    let mut size = 0;
    while size <= limit.saturating_add(MAX_DISCARDED_BYTES)
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|_| bad_request("the request's body was cut short", "send it again"))?;
        let data = frame.into_data().unwrap_or_default();
        size += data.len() as u64;
        if size <= limit {
            bytes.extend_from_slice(&data);
        }
    }
    if size > limit {
        let message = format!("the request's body is larger than {}", Size(limit));
        return Err(refuse(
            StatusCode::PAYLOAD_TOO_LARGE,
            ErrorCode::TooLarge,
            message,
            "send less, or raise `max_body`",
        ));
    }
    // Files that Windows programs save often start with a byte-order mark.
    let marker = if bytes.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 };
    Ok(bytes.freeze().slice(marker..))
}

pub(super) fn is_form(headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    kind.is_some_and(|kind| kind.to_ascii_lowercase().starts_with("multipart/form-data"))
}

/// The top-level fields of a JSON object, with their values unparsed.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub(crate) fn fields(body: &[u8]) -> Result<Fields<'_>, Refusal> {
    serde_json::from_slice(body).map_err(|error| {
        let message = format!("the body is not a JSON object: see line {}, column {}", error.line(), error.column());
        bad_request(message, "send one such as {\"model\": \"chat\", \"messages\": []}")
    })
}

/// The `model` field of a JSON body, or of a multipart form if `is_form` is set.
pub(crate) fn model(body: &[u8], is_form: bool) -> Result<Option<String>, Refusal> {
    if is_form {
        let after =
            |bytes: &[u8], marker: &[u8]| Some(bytes.windows(marker.len()).position(|it| it == marker)? + marker.len());
        let value = after(body, b"; name=\"model\"").and_then(|part| {
            let value = &body[part + after(&body[part..], b"\r\n\r\n")?..];
            Some(String::from_utf8_lossy(&value[..after(value, b"\r\n")? - 2]).into())
        });
        return Ok(value);
    }
    let model = fields(body)?.get("model").map_or(Ok(None), |model| serde_json::from_str(model.get()));
    model.map_err(|_| bad_request("`model` is not a string", "give a name that GET /v1/models lists"))
}

/// The JSON body, with `key` set to the JSON text `value`.
pub(super) fn with_field(body: &[u8], key: &str, value: &str) -> Result<Bytes, Refusal> {
    let mut fields = fields(body)?;
    let added = serde_json::from_str(value);
    fields.extend(added.map(|value| (key.into(), value)));
    Ok(serde_json::to_vec(&fields).unwrap_or_default().into())
}
