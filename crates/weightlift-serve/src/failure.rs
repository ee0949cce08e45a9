//! The manager's error type, which is the same in the API, the log and the page.
//!
//! It has the fields of the library's errors, and adds the phase that failed and lines from the engine's log.

use std::path::Path;
use std::{fmt, io};

use serde::Serialize;
use weightlift::{Error, ErrorCode};

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// The steps of a model's start, which may overlap, and then its time in service.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub(crate) enum Phase {
    Open,
    Fetch,
    Memory,
    Imports,
    Load,
    /// This and the next two are parts of `Load`, for an engine that reports them.
    Weights,
    Compile,
    WarmUp,
    FirstToken,
    Serving,
}

impl From<Phase> for &str {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Open => "open",
            Phase::Fetch => "fetch",
            Phase::Memory => "memory",
            Phase::Imports => "imports",
            Phase::Load => "load",
            Phase::Weights => "weights",
            Phase::Compile => "compile",
            Phase::WarmUp => "warm_up",
            Phase::FirstToken => "first_token",
            Phase::Serving => "serving",
        }
    }
}

/// An error. Its fields are boxed, to keep every `Result` that may hold one small.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Failure(Box<FailureDetails>);

#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct FailureDetails {
    pub(crate) code: String,
    pub(crate) message: String,
    pub(crate) hint: String,
    /// Whether another attempt might succeed with the same config and files.
    pub(crate) retryable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) phase: Option<Phase>,
    /// Lines of the engine's log.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) evidence: Vec<String>,
}

impl Failure {
    pub(crate) fn new(code: ErrorCode, message: impl AsRef<str>, hint: impl AsRef<str>) -> Self {
        Error::new(code, message, hint).into()
    }

    pub(crate) fn bug(message: impl AsRef<str>) -> Self {
        Error::bug(message).into()
    }

    /// Marks it as retryable.
    pub(crate) fn retryable(mut self) -> Self {
        self.retryable = true;
        self
    }

    /// Records the phase that failed, unless one is recorded already.
    pub(crate) fn during(mut self, phase: Phase) -> Self {
        self.phase.get_or_insert(phase);
        self
    }

    pub(crate) fn is(&self, code: ErrorCode) -> bool {
        self.code == code.as_str()
    }
}

impl std::ops::Deref for Failure {
    type Target = FailureDetails;

    fn deref(&self) -> &FailureDetails {
        &self.0
    }
}

impl std::ops::DerefMut for Failure {
    fn deref_mut(&mut self) -> &mut FailureDetails {
        &mut self.0
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(Box::new(FailureDetails {
            code: error.code().as_str().into(),
            message: error.message().into(),
            hint: crate::hints::reword(error.hint()),
            retryable: error.retryable(),
            phase: None,
            evidence: Vec::new(),
        }))
    }
}

/// Drops the phase and the evidence, for a failure that ends the command.
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let code = ErrorCode::ALL.iter().copied().find(|&code| failure.is(code));
        Self::new(code.unwrap_or(ErrorCode::EngineFailed), &failure.message, &failure.hint)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error[{}]: {}", self.code, self.message)?;
        if let Some(phase) = self.phase {
            write!(f, "\nphase: {}", <&str>::from(phase))?;
        }
        self.evidence.iter().try_for_each(|line| write!(f, "\n  | {line}"))?;
        write!(f, "\nhint: {}", self.hint)
    }
}

/// The failure to write in `folder`, which is inside the cache.
pub(crate) fn disk_failure(folder: &Path, error: &io::Error) -> Failure {
    let message = format!("cannot write in {}: {error}", folder.display());
    Failure::new(ErrorCode::Io, message, "free some space there, or set `cache_dir` to a folder on another disk")
}

/// The candidate that is spelt most like `word`, if any is close.
pub(crate) fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(200).flat_map(char::to_lowercase).collect();
    let scored = candidates.into_iter().map(|known| (strsim::jaro_winkler(&word, &known.to_lowercase()), known));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}
