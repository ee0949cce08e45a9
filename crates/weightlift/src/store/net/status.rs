//! Converts HTTP error statuses to our errors.

use std::time::{Duration, SystemTime};

use reqwest::Response;

use super::header;
use crate::base::error::{Error, ErrorCode, Fault};
use crate::base::text::shown;

/// The error for an unsuccessful reply to a request for `what`.
///
/// `detail` is the server's own code or message for the cause. `denied_hint` says how to give this store credentials.
pub(crate) fn status_error(response: &Response, what: &str, detail: Option<&str>, denied_hint: &str) -> Error {
    let status = response.status();
    let reason = detail.map_or_else(|| status.canonical_reason().unwrap_or("").into(), shown);
    let status_text = format!("HTTP {} {reason}", status.as_u16());
    match status.as_u16() {
        404 | 410 => {
            Error::new(ErrorCode::NotFound, format!("{what} does not exist ({status_text})"), "check its spelling")
        }
        401 | 403 | 451 => {
            Error::new(ErrorCode::AccessDenied, format!("access to {what} is denied ({status_text})"), denied_hint)
        }
        407 => Error::new(
            ErrorCode::AccessDenied,
            format!("the proxy refused {what} ({status_text})"),
            "put its password in the proxy's URL",
        ),
        300..=399 if response.headers().contains_key("location") => {
            let target = super::redirect::target_of(response);
            let target = target.map_or("nowhere".into(), |target| target.origin().ascii_serialization());
            Error::new(
                ErrorCode::Io,
                format!("the server redirects the request for {what} to {target} ({status_text})"),
                "credentials follow no redirect, so give an endpoint that answers the request itself",
            )
        }
        412 | 416 => Error::changed(what),
        429 | 503 => {
            let wait = retry_after(response);
            let wait_text =
                wait.map(|wait| format!(", and asks for a wait of {} s", wait.as_secs())).unwrap_or_default();
            Error::from_fault(
                Fault::Throttled(wait),
                format!("the server of {what} is busy ({status_text}){wait_text}"),
            )
        }
        408 | 500 | 502 | 504 | 507 | 509 | 520..=599 => {
            Error::from_fault(Fault::Transient, format!("the server of {what} failed ({status_text})"))
        }
        _ => Error::new(
            ErrorCode::Io,
            format!("the server refused the request for {what} ({status_text})"),
            "check the address and the endpoint; the server's log may say more",
        ),
    }
}

/// The wait that the server asks for: `Retry-After` as seconds or a date, or the Hub's `RateLimit: "api";r=0;t=55`.
pub(crate) fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse::<u32>().ok().map(|seconds| Duration::from_secs(seconds.into()));
    if let Some(text) = header(response, "retry-after") {
        return seconds(text).or_else(|| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok());
    }
    let fields: Vec<_> =
        header(response, "ratelimit")?.split([';', ',']).filter_map(|field| field.split_once('=')).collect();
    let field = |name| fields.iter().find(|(key, _)| key.trim() == name).and_then(|(_, value)| seconds(value));
    field("t").filter(|_| field("r").is_some_and(|remaining| remaining.is_zero()))
}
