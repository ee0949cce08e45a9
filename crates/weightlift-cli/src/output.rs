//! Prints results on standard output, and warnings and errors on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::json;
use weightlift::internal::printable;
use weightlift::{Checkpoint, ErrorCode, Result, Warning};

pub(crate) fn warn(warning: &Warning) {
    let _ = writeln!(io::stderr(), "warning[{}]: {warning}", warning.code());
}

/// The warnings from opening the checkpoint, as JSON records.
pub(crate) fn warnings(checkpoint: &Checkpoint) -> Vec<serde_json::Value> {
    checkpoint.warnings().iter().map(warning_record).collect()
}

pub(crate) fn warning_record(warning: &Warning) -> serde_json::Value {
    json!({"code": warning.code(), "message": warning.message()})
}

/// Prints the outcome, and returns the exit status.
pub(crate) fn finish(outcome: Result<impl Display + Serialize>, as_json: bool) -> u8 {
    let (text, status) = match outcome {
        Ok(result) => (if as_json { to_json(&result) } else { result.to_string() }, 0),
        Err(error) => {
            let _ = writeln!(io::stderr(), "error[{}]: {error}", error.code());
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
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            let _ = writeln!(
                io::stderr(),
                "error[io]: cannot write the result: {error}\nhint: check where the output goes"
            );
            1
        }
        _ => status,
    }
}

/// Like [`finish`], for a server, which prints nothing if it ends without an error.
pub(crate) fn finish_server(outcome: Result<()>, as_json: bool) -> u8 {
    outcome.map_or_else(|error| finish(Err::<String, _>(error), as_json), |()| 0)
}

/// Serialises `value`. JSON allows some control characters that a terminal would act on, so those are escaped too.
fn to_json(value: &impl Serialize) -> String {
    let mut out = String::new();
    for c in serde_json::to_string_pretty(value).expect("reports have only text keys").chars() {
        if c < '\x7f' || printable(c.encode_utf8(&mut [0; 4])).starts_with(c) {
            out.push(c);
        } else {
            out.push_str(&format!("\\u{:04x}", c as u32));
        }
    }
    out + "\n"
}
