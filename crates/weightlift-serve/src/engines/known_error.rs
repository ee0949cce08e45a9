//! Patterns for errors in an engine's log, with the cause and the fix that each points to.

use weightlift::ErrorCode;

/// Why an engine failed, and what the user can do about it.
pub(crate) struct Cause {
    pub(crate) code: ErrorCode,
    /// The message is the engine's name followed by this, as in "vllm ran out of memory".
    pub(crate) summary: &'static str,
    pub(crate) hint: &'static str,
}

pub(crate) struct KnownError {
    /// A regular expression, which is matched without regard to case.
    pub(crate) pattern: &'static str,
    pub(crate) cause: Cause,
}

/// The causes that several engines report, each in its own words.
impl Cause {
    pub(crate) const UNKNOWN_ARGUMENT: Self = Self {
        code: ErrorCode::BadConfig,
        summary: "does not know an argument",
        hint: "correct it in the model's `args`; the engine's --help lists its flags",
    };
    pub(crate) const BAD_ARGUMENT_VALUE: Self = Self {
        code: ErrorCode::BadConfig,
        summary: "refuses the value of an argument",
        hint: "correct it in the model's `args`; the engine's --help says what it takes",
    };
    pub(crate) const UNSUPPORTED_ARCHITECTURE: Self = Self {
        code: ErrorCode::Unsupported,
        summary: "does not support the model's architecture",
        hint: "upgrade the engine, or set `engine` to one that knows this architecture",
    };
    pub(crate) const OUT_OF_MEMORY: Self = Self {
        code: ErrorCode::OutOfMemory,
        summary: "ran out of memory",
        hint: "shorten the context, choose a smaller model, or set the model's `memory` so that others make way",
    };
}
