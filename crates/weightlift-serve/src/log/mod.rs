//! The log, on standard error. A thread of its own writes it, so that a slow reader never holds a request up.

mod recent;

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, SystemTime};

pub(crate) use recent::{Line, LineReader, forget};
use serde_json::{Value, json};
use weightlift::internal::printable;
use weightlift::{Error, ErrorCode};

use crate::failure::Failure;

enum LogCommand {
    Line(String),
    Flush(SyncSender<()>),
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Level {
    Info,
    Warning,
    Error,
}

struct Log {
    queue: SyncSender<LogCommand>,
    json: bool,
    min_level: Level,
}

static LOG: OnceLock<Log> = OnceLock::new();

/// Starts the log, with one JSON object on each line if `json` is set. Lines are also appended to `file`, if given.
pub(crate) fn start(json: bool, min_level: Level, file: Option<&Path>) -> weightlift::Result<()> {
    let open = |path: &Path| {
        File::options().append(true).create(true).open(path).map_err(|error| {
            Error::new(
                ErrorCode::Io,
                format!("cannot write {}: {error}", path.display()),
                "give another path for the log",
            )
        })
    };
    let mut file = file.map(open).transpose()?;
    LOG.get_or_init(|| {
        let (queue, queued) = mpsc::sync_channel(8192);
        std::thread::spawn(move || {
            for item in queued {
                match item {
                    LogCommand::Line(line) => {
                        let _ = std::io::stderr().write_all(line.as_bytes());
                        file.iter_mut().for_each(|file| _ = file.write_all(line.as_bytes()));
                    }
                    LogCommand::Flush(done) => drop(done.send(())),
                }
            }
        });
        Log { queue, json, min_level }
    });
    Ok(())
}

/// Waits up to a second for the lines so far to be written.
pub(crate) fn flush() {
    let (done, flushed) = mpsc::sync_channel(1);
    if LOG.get().is_some_and(|log| log.queue.try_send(LogCommand::Flush(done)).is_ok()) {
        let _ = flushed.recv_timeout(Duration::from_secs(1));
    }
}

/// Seconds since 1970.
pub(crate) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_millis() as f64 / 1000.0)
}

/// Logs `text`, or `record` if the log is JSON. Here and below, `model` is empty for a line about the whole server.
fn write(level: Level, model: &str, text: &str, mut record: Value) {
    let Some(log) = LOG.get().filter(|log| level >= log.min_level) else { return };
    let model = printable(model);
    let line = match (log.json, model.is_empty()) {
        (true, is_about_server) => {
            record["time"] = now().into();
            if !is_about_server {
                record["model"] = model.into();
            }
            format!("{record}\n")
        }
        (false, true) => format!("{text}\n"),
        (false, false) => format!("[{model}] {text}\n"),
    };
    // If the log's reader is so slow that the queue is full, the line is dropped.
    let _ = log.queue.try_send(LogCommand::Line(line));
}

/// `kind` is the line's `level` in JSON, and `prefix` goes before the message in plain text.
fn write_message(level: Level, kind: &'static str, prefix: &str, model: &str, message: &str) {
    let message = printable(message);
    recent::keep(model, now(), kind, &message);
    write(level, model, &format!("{prefix}{message}"), json!({"level": kind, "message": message}));
}

pub(crate) fn info(model: &str, message: impl AsRef<str>) {
    write_message(Level::Info, "info", "", model, message.as_ref());
}

pub(crate) fn warn(model: &str, message: impl AsRef<str>) {
    write_message(Level::Warning, "warning", "warning: ", model, message.as_ref());
}

/// Logs a line of an engine's own output.
pub(crate) fn engine(model: &str, line: &str) {
    write_message(Level::Info, "engine", "| ", model, line);
}

pub(crate) fn failure(model: &str, failure: &Failure) {
    // The evidence is left out, since the engine's lines are kept just before this one.
    recent::keep(model, now(), "error", &format!("{}: {}\nhint: {}", failure.code, failure.message, failure.hint));
    write(
        Level::Error,
        model,
        &failure.to_string(),
        json!({"level": "error", "message": failure.message, "error": failure}),
    );
}

/// Logs a request that has ended. `fields` are what the JSON log has in addition to `text`.
pub(crate) fn access(model: &str, text: &str, fields: impl FnOnce() -> Value) {
    let text = printable(text);
    let mut record = Value::Null;
    // Making the fields would be most of the cost of a plain line.
    if LOG.get().is_some_and(|log| log.json) {
        record = fields();
        record["level"] = "access".into();
        record["message"] = text.as_str().into();
    }
    write(Level::Info, model, &text, record);
}
