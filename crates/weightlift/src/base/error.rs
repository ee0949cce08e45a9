//! The error and warning records.

use std::fmt;
use std::time::Duration;

use crate::base::text::printable_lines;

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// The stable cause of an [`Error`].
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorCode {
            $($(#[$doc])* $variant,)*
        }

        impl ErrorCode {
            /// The name that the command and Python show, such as `not_found`.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant,)*];
        }
    };
}

codes! {
    /// The source is absent.
    NotFound = "not_found",
    /// The source refuses the caller.
    AccessDenied = "access_denied",
    /// The source stayed unreachable, throttled or stalled after retries, or an upload to it is unfinished.
    Unavailable = "unavailable",
    /// The source holds no weights of the kind asked for.
    NoWeights = "no_weights",
    /// The source holds several sets of weights, and nothing says which to load.
    Ambiguous = "ambiguous",
    /// Some files of the chosen set are absent.
    MissingShards = "missing_shards",
    /// An index cannot be read, or disagrees with its shards.
    BadIndex = "bad_index",
    /// Two files hold a tensor of the same name.
    DuplicateTensor = "duplicate_tensor",
    /// A file is a Git LFS pointer.
    LfsPointer = "lfs_pointer",
    /// A file is something other than its name says.
    NotACheckpoint = "not_a_checkpoint",
    /// A file is shorter than its header says.
    Truncated = "truncated",
    /// A file contradicts itself or its hash.
    Corrupt = "corrupt",
    /// A file or a call needs something that this version lacks.
    Unsupported = "unsupported",
    /// A pickle asks to run code.
    UnsafePickle = "unsafe_pickle",
    /// A file was replaced after it was opened.
    Changed = "changed",
    /// The destination's tensors differ from the checkpoint's.
    Mismatch = "mismatch",
    /// The tensors do not fit in memory.
    OutOfMemory = "out_of_memory",
    /// The input is past a stated limit.
    TooLarge = "too_large",
    /// The call is wrong.
    InvalidArgument = "invalid_argument",
    /// Any other failure of the operating system or a server.
    Io = "io",
    /// The work was stopped before it ended.
    Cancelled = "cancelled",
    /// The model manager's configuration is wrong.
    BadConfig = "bad_config",
    /// An inference engine is not installed.
    EngineMissing = "engine_missing",
    /// An inference engine did not start, or stopped by itself.
    EngineFailed = "engine_failed",
    /// A GPU or its driver is absent, or has failed.
    Device = "device",
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The kind of a retryable failure, which another attempt at the same request may avoid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    /// No connection could be made.
    Unreachable,
    /// The connection broke, or the server failed.
    Transient,
    /// The server asked for fewer requests, perhaps saying how long to wait.
    Throttled(Option<Duration>),
    /// The caller has used up a quota, which is renewed after this long.
    RateLimited(Duration),
}

/// What went wrong, and what to do about it.
#[derive(Debug, Clone)]
pub struct Error {
    code: ErrorCode,
    message: String,
    hint: String,
    fault: Option<Fault>,
}

impl Error {
    #[doc(hidden)]
    pub fn new(code: ErrorCode, message: impl AsRef<str>, hint: impl AsRef<str>) -> Self {
        Self { code, message: printable_lines(message.as_ref()), hint: printable_lines(hint.as_ref()), fault: None }
    }

    pub(crate) fn invalid(message: impl AsRef<str>, hint: impl AsRef<str>) -> Self {
        Self::new(ErrorCode::InvalidArgument, message, hint)
    }

    /// Makes an error that `fetch::transfer` will retry.
    pub(crate) fn from_fault(fault: Fault, message: impl AsRef<str>) -> Self {
        let hint = match fault {
            Fault::Unreachable => "check the address, the network and any proxy settings",
            Fault::Transient => "try again, or raise `timeout` to wait longer for the source",
            Fault::Throttled(_) => "try again later, lower `concurrency`, or raise `timeout` to wait longer",
            Fault::RateLimited(_) => "try again later, or raise `timeout` to wait longer",
        };
        Self { fault: Some(fault), ..Self::new(ErrorCode::Unavailable, message, hint) }
    }

    #[doc(hidden)]
    pub fn bug(message: impl AsRef<str>) -> Self {
        Self::new(ErrorCode::Io, message, "this is a bug in weightlift; please report it")
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorCode::Cancelled, "the load was stopped", "start it again")
    }

    pub(crate) fn changed(file: impl fmt::Display) -> Self {
        Self::new(
            ErrorCode::Changed,
            format!("{file} was replaced or removed after the checkpoint was opened"),
            "wait until whatever writes the model has finished, then load it again",
        )
    }

    /// The stable cause.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// What happened, to which file, with the numbers. It holds no secret and no control code but newlines.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What to do about it.
    pub fn hint(&self) -> &str {
        &self.hint
    }

    /// Whether the same call may succeed later with nothing changed by the caller.
    pub fn retryable(&self) -> bool {
        matches!(self.code, ErrorCode::Unavailable | ErrorCode::Changed)
    }

    /// The kind of retryable failure, or `None` if the request should not be retried.
    pub(crate) fn fault(&self) -> Option<Fault> {
        self.fault
    }

    pub(crate) fn map_message(self, edit: impl FnOnce(&str) -> String) -> Self {
        Self { message: printable_lines(&edit(&self.message)), ..self }
    }

    pub(crate) fn with_hint(self, hint: impl AsRef<str>) -> Self {
        Self { hint: printable_lines(hint.as_ref()), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\nhint: {}", self.message, self.hint)
    }
}

impl std::error::Error for Error {}

/// Something odd that did not stop the load.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Warning {
    code: &'static str,
    message: String,
}

impl Warning {
    pub(crate) fn new(code: &'static str, message: impl AsRef<str>) -> Self {
        Self { code, message: printable_lines(message.as_ref()) }
    }

    /// Turns an error that does not stop the load into a warning, keeping its message and hint.
    pub(crate) fn of(code: &'static str, error: &Error) -> Self {
        Self::new(code, format!("{}; {}", error.message, error.hint))
    }

    /// The stable cause, such as `stale_index`.
    pub fn code(&self) -> &str {
        self.code
    }

    /// What was found, and what was done about it.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
