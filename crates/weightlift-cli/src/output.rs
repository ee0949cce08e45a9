//! Prints results on standard output, and warnings and errors on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::json;
use weightlift::internal::printable;
use weightlift::{Checkpoint, ErrorCode, Result, Warning};

use crate::hints;

pub(crate) fn warn(warning: &Warning) {
    note(format!("warning[{}]: {}", warning.code(), hints::reword_warning(warning)));
}

/// The warnings from opening the checkpoint, as JSON records.
pub(crate) fn warnings(checkpoint: &Checkpoint) -> Vec<serde_json::Value> {
    checkpoint.warnings().iter().map(warning_record).collect()
}

pub(crate) fn warning_record(warning: &Warning) -> serde_json::Value {
    json!({"code": warning.code(), "message": hints::reword_warning(warning)})
}

/// Prints the outcome, and returns the exit status.
pub(crate) fn finish(outcome: Result<impl Display + Serialize>, as_json: bool) -> u8 {
    let (text, status) = match outcome {
        Ok(result) => (if as_json { to_json(&result) } else { result.to_string() }, 0),
        Err(error) => {
            note(format!("error[{}]: {error}", error.code()));
            let record = json!({"error": {
                "code": error.code().as_str(),
                "message": error.message(),
                "hint": error.hint(),
                "retryable": error.retryable(),
            }});
            let text = if as_json { to_json(&record) } else { String::new() };
            let status = if error.code() == ErrorCode::InvalidArgument { 2 } else { 1 };
            (text, status)
        }
    };
    match print(&text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            note(format!("error[io]: cannot write the result: {error}\nhint: check where the output goes"));
            1
        }
        _ => status,
    }
}

/// Like [`finish`], for a command whose flags are the library's options.
pub(crate) fn finish_with_flags(outcome: Result<impl Display + Serialize>, as_json: bool) -> u8 {
    finish(outcome.map_err(hints::reword_error), as_json)
}

/// Like [`finish`], for a server, which prints nothing if it ends without an error.
pub(crate) fn finish_server(outcome: Result<()>, as_json: bool) -> u8 {
    outcome.map_or_else(|error| finish(Err::<String, _>(error), as_json), |()| 0)
}

/// Writes to standard output at once.
pub(crate) fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// Writes a line to standard error, if that is open.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Escapes what a terminal would act on, but for newlines and tabs.
pub(crate) fn printable_text(text: &str) -> String {
    let escape = |piece: &str| match piece.strip_suffix(['\n', '\t']) {
        Some(body) => printable(body) + &piece[body.len()..],
        None => printable(piece),
    };
    text.split_inclusive(['\n', '\t']).map(escape).collect()
}

/// So many seconds in the largest unit that fits, as in "5 min".
pub(crate) fn age(seconds: u64) -> String {
    let units = [(86_400, "d"), (3600, "h"), (60, "min")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, "s"));
    format!("{} {unit}", seconds / length)
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    escape_json(serde_json::to_string_pretty(value))
}

pub(crate) fn to_json_line(value: &impl Serialize) -> String {
    escape_json(serde_json::to_string(value))
}

/// JSON allows some control characters that a terminal would act on, so those are escaped too.
fn escape_json(json: serde_json::Result<String>) -> String {
    let mut out = String::new();
    for c in json.expect("reports have only text keys").chars() {
        if c < '\x7f' || printable(c.encode_utf8(&mut [0; 4])).starts_with(c) {
            out.push(c);
        } else {
            out.push_str(&format!("\\u{:04x}", c as u32));
        }
    }
    out + "\n"
}
