//! Turns an error from an engine's log into a failure with a code and a fix, where its cause is known.

use std::sync::LazyLock;

use regex_lite::Regex;
use weightlift::ErrorCode::{self, *};

use super::errors::LoggedError;
use crate::engines::{Cause, Engine, KnownError};
use crate::failure::Failure;

/// The most bytes of a line of the log that a message quotes.
const MAX_QUOTE: usize = 300;

/// Errors of the system and of widely used libraries, which any engine may print. Each driver lists its engine's own.
const COMMON_ERRORS: &[KnownError] = &[
    KnownError {
        pattern: "No space left on device|Disk quota exceeded",
        cause: Cause {
            code: Io,
            summary: "found a disk full",
            hint: "free some space in the cache folder, /tmp and /dev/shm, or set `cache_dir` to another disk",
        },
    },
    // These two are from Python's argparse.
    KnownError { pattern: "unrecognized arguments", cause: Cause::UNKNOWN_ARGUMENT },
    KnownError { pattern: "error: argument -", cause: Cause::BAD_ARGUMENT_VALUE },
    // These two are from the transformers library, with which most Python engines read a model's config.
    KnownError {
        pattern: "trust_remote_code=True",
        cause: Cause {
            code: Unsupported,
            summary: "would have to run code that comes with the model",
            hint: "if you trust that code, add \"--trust-remote-code\" to the model's `args`",
        },
    },
    KnownError {
        pattern: "does not recognize this architecture|Unrecognized (model|configuration class)|\
                  module '?transformers'? has no attribute",
        cause: Cause::UNSUPPORTED_ARCHITECTURE,
    },
    KnownError {
        pattern: "out of memory|MemoryError|bad_alloc|(can't|cannot|failed to|unable to) allocate",
        cause: Cause::OUT_OF_MEMORY,
    },
    KnownError {
        pattern: "^(ModuleNotFoundError|ImportError)",
        cause: Cause {
            code: EngineMissing,
            summary: "is not completely installed",
            hint: "install the missing package in the engine's environment, then load the model again",
        },
    },
    KnownError {
        pattern: "error while loading shared libraries",
        cause: Cause {
            code: EngineMissing,
            summary: "lacks a library",
            hint: "install the engine again, or set LD_LIBRARY_PATH in the model's `env`",
        },
    },
];

/// An error from weightlift's loader inside the engine, as the launcher prints it or as it ends a traceback.
static LOADER_ERROR: LazyLock<Regex> = LazyLock::new(|| {
    let kind = r"(?:error\[(?<code>\w+)\]|weightlift\.[\w.]*?(?<class>\w*)Error)";
    crate::support::regex(&format!(r"(?s)^{kind}: (?<message>.*?)(?:\nhint: (?<hint>.*))?$"))
});

/// Recognises the errors that one engine may print.
pub(super) struct Classifier {
    engine: Engine,
    /// The engine's own errors come first, since they are the more specific.
    patterns: Vec<(Regex, &'static Cause)>,
}

impl Classifier {
    pub(super) fn new(engine: Engine) -> Self {
        let known = engine.driver().known_errors().iter().chain(COMMON_ERRORS);
        let patterns = known.map(|known| (crate::support::regex(&format!("(?i){}", known.pattern)), &known.cause));
        Self { engine, patterns: patterns.collect() }
    }

    /// Returns `None` if the error's cause is not known.
    pub(super) fn classify(&self, error: &LoggedError) -> Option<Failure> {
        if let Some(failure) = parse_loader_error(&error.text) {
            return Some(failure);
        }
        let (pattern, cause) = self.patterns.iter().find(|(pattern, _)| pattern.is_match(&error.text))?;
        let line = error.text.lines().find(|line| pattern.is_match(line)).unwrap_or(&error.text).trim();
        let (quote, rest) = line.split_at(line.floor_char_boundary(MAX_QUOTE));
        let message = format!("{} {}: {quote}{}", self.engine, cause.summary, if rest.is_empty() { "" } else { "..." });
        let mut failure = Failure::new(cause.code, message, cause.hint);
        // A permanent failure is retried only when the config or the model's files change. These are fixed elsewhere.
        failure.retryable |= matches!(cause.code, Io | OutOfMemory | EngineMissing);
        Some(failure)
    }
}

fn parse_loader_error(text: &str) -> Option<Failure> {
    let parts = LOADER_ERROR.captures(text)?;
    // Each Python exception class is named after its code: `AccessDeniedError` has `access_denied`.
    let class = parts.name("class").map_or("", |class| class.as_str());
    let code = ErrorCode::ALL.iter().find(|code| code.as_str().replace('_', "").eq_ignore_ascii_case(class));
    let hint = parts.name("hint").map_or("run `weightlift check` on the source", |hint| hint.as_str());
    let mut failure = Failure::new(*code.unwrap_or(&EngineFailed), &parts["message"], hint);
    if let Some(code) = parts.name("code") {
        failure.code = code.as_str().into();
    }
    failure.retryable = [Unavailable, Changed, AccessDenied, Io].into_iter().any(|code| failure.is(code));
    Some(failure)
}
