//! The manager's error record, in which these commands also report their own errors.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::json;
use weightlift::ErrorCode;
use weightlift::internal::printable;

use crate::output;

pub(super) type Result<T, E = Failure> = std::result::Result<T, E>;

/// Its text may be a stranger's, so it is escaped when it is displayed. The code may be one of a newer manager.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Failure {
    pub(super) code: Box<str>,
    pub(super) message: String,
    pub(super) hint: String,
    pub(super) retryable: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    phase: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    evidence: Vec<String>,
}

impl Failure {
    pub(super) fn new(code: ErrorCode, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self {
            code: code.as_str().into(),
            message: message.into(),
            hint: hint.into(),
            retryable: code == ErrorCode::Unavailable,
            phase: None,
            evidence: Vec::new(),
        }
    }

    pub(super) fn is(&self, code: ErrorCode) -> bool {
        *self.code == *code.as_str()
    }

    /// Prints it on standard error, and with `json` also as one line on standard output, where it may follow others.
    pub(super) fn report(&self, json: bool) {
        output::note(self);
        if json {
            let _ = output::print(&output::to_json_line(&json!({"error": self})));
        }
    }
}

impl From<weightlift::Error> for Failure {
    fn from(error: weightlift::Error) -> Self {
        Self::new(error.code(), error.message(), error.hint())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error[{}]: {}", printable(&self.code), output::printable_text(&self.message))?;
        if let Some(phase) = &self.phase {
            write!(f, "\nphase: {}", printable(phase))?;
        }
        self.evidence.iter().try_for_each(|line| write!(f, "\n  | {}", printable(line)))?;
        write!(f, "\nhint: {}", output::printable_text(&self.hint))
    }
}
