//! Why a request is not served: a failure, with the HTTP status to reply with.

use std::time::Duration;

use axum::http::StatusCode;
use weightlift::ErrorCode;

use crate::failure::Failure;

#[derive(Clone)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) failure: Failure,
    /// How long the client should wait before it tries again. It is told so only if the failure is retryable.
    pub(crate) retry_after: Duration,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, failure: Failure) -> Self {
        Self { status, failure, retry_after: Duration::from_secs(1) }
    }

    /// Returns the refusal for a request that comes during a shutdown.
    pub(crate) fn closing() -> Self {
        let hint = "send the request to another server, or again after the restart";
        Failure::new(ErrorCode::Unavailable, "the server is shutting down", hint).into()
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, failure)
    }
}
