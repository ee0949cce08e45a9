//! What an HTTP status means for a load.

use std::time::{Duration, SystemTime};

use reqwest::Response;

use super::header;
use crate::base::error::{Error, ErrorCode, Fault};
use crate::base::text::shown;

/// The error for a reply to a request for `what` that did not succeed.
///
/// `detail` is the server's own word for the cause, and `denied_hint` says how this store takes credentials.
pub(crate) fn refusal(response: &Response, what: &str, detail: Option<&str>, denied_hint: &str) -> Error {
    let status = response.status();
    let reason = detail.map_or_else(|| status.canonical_reason().unwrap_or("").into(), shown);
    let said = format!("HTTP {} {reason}", status.as_u16());
    match status.as_u16() {
        404 | 410 => Error::new(ErrorCode::NotFound, format!("{what} does not exist ({said})"), "check its spelling"),
        401 | 403 | 451 => {
            Error::new(ErrorCode::AccessDenied, format!("access to {what} is denied ({said})"), denied_hint)
        }
        407 => Error::new(
            ErrorCode::AccessDenied,
            format!("the proxy refused {what} ({said})"),
            "put its password in the proxy's URL",
        ),
        412 | 416 => Error::changed(what),
        429 | 503 => {
            let wait = wait_asked(response);
            let asks = wait.map(|wait| format!(", and asks for a wait of {} s", wait.as_secs())).unwrap_or_default();
            Error::from_fault(Fault::Throttled(wait), format!("the server of {what} is busy ({said}){asks}"))
        }
        408 | 500 | 502 | 504 | 520..=529 => {
            Error::from_fault(Fault::Transient, format!("the server of {what} failed ({said})"))
        }
        _ => Error::new(
            ErrorCode::Io,
            format!("the server refused the request for {what} ({said})"),
            "check the address and the endpoint; the server's log may say more",
        ),
    }
}

/// Reads `Retry-After` in both its forms, or the Hub's `RateLimit: "api";r=0;t=55`.
fn wait_asked(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse::<u32>().ok().map(|seconds| Duration::from_secs(seconds.into()));
    if let Some(text) = header(response, "retry-after") {
        return seconds(text).or_else(|| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok());
    }
    let fields: Vec<_> =
        header(response, "ratelimit")?.split([';', ',']).filter_map(|field| field.split_once('=')).collect();
    let field = |name| fields.iter().find(|(key, _)| key.trim() == name).and_then(|(_, value)| seconds(value));
    field("t").filter(|_| field("r").is_some_and(|remaining| remaining.is_zero()))
}
