//! Reads what an engine prints: logs it, and keeps the last of it for a diagnosis.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use regex_lite::Regex;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio_util::task::AbortOnDropHandle;
use weightlift::internal::printable;

use crate::log;
use crate::secrets::Secrets;
use crate::support::lock;

const MAX_KEPT_LINES: usize = 2000;
const MAX_KEPT_LINE_BYTES: usize = 2000;
/// A longer line is cut here, so that a process that prints no newline cannot fill the memory.
const MAX_BUFFERED_LINE_BYTES: usize = 64 << 10;

static COLOUR: LazyLock<Regex> = LazyLock::new(|| crate::support::regex(r"\x1b\[[0-9;]*[A-Za-z]"));

/// An engine's log of a request that only the manager sends. It is dropped, since it comes every few seconds.
static MONITORING: LazyLock<Regex> = LazyLock::new(|| crate::support::regex(r#"\bGET\b.{0,20}/(health|metrics)\b"#));
/// An engine's log of any request. During a start all requests are the manager's, so such a line is no progress.
static REQUEST: LazyLock<Regex> =
    LazyLock::new(|| crate::support::regex(r#"\b(GET|POST)\b.{0,20}/|\s/(health|metrics|v1/\w+)\b"#));

/// The latest lines, each with the time at which it was read.
type RecentLines = Mutex<VecDeque<(Instant, String)>>;

pub(crate) struct EngineOutput {
    name: Arc<Mutex<String>>,
    lines: Arc<RecentLines>,
    clock: OutputClock,
    reader: Option<AbortOnDropHandle<()>>,
}

/// Tells when the process last printed anything but a request. Part of a line counts, since some engines show progress
/// as dots.
#[derive(Clone, Default)]
pub(crate) struct OutputClock(Arc<Mutex<Option<Instant>>>);

impl OutputClock {
    pub(crate) fn last_output(&self) -> Option<Instant> {
        *lock(&self.0)
    }
}

impl EngineOutput {
    /// Starts reading a new pipe, whose lines are logged under `name`. Also returns the end that the engine prints to.
    pub(super) fn new(name: &str, secrets: Arc<Secrets>) -> io::Result<(Self, io::PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        let lines = Arc::default();
        let clock = OutputClock::default();
        let name = Arc::new(Mutex::new(name.into()));
        let pipe = Receiver::from_owned_fd(reader.into())?;
        let reading = read(pipe, Arc::clone(&name), secrets, Arc::clone(&lines), clock.clone());
        Ok((Self { name, lines, clock, reader: Some(AbortOnDropHandle::new(tokio::spawn(reading))) }, writer))
    }

    /// Logs the lines that follow under `name`.
    pub(crate) fn rename(&self, name: &str) {
        *lock(&self.name) = name.into();
    }

    pub(crate) fn clock(&self) -> OutputClock {
        self.clock.clone()
    }

    /// The lines from `from` on, free of secrets and control codes.
    pub(crate) fn since(&self, from: Instant) -> Vec<String> {
        lock(&self.lines).iter().filter(|(at, _)| *at >= from).map(|(_, line)| line.clone()).collect()
    }

    /// Reads what is left in the pipe. It waits only briefly, since a process outside the group may hold it open.
    pub(super) async fn finish(&mut self) {
        if let Some(reader) = self.reader.take() {
            let _ = tokio::time::timeout(Duration::from_millis(250), reader).await;
        }
    }
}

async fn read(
    mut pipe: Receiver,
    name: Arc<Mutex<String>>,
    secrets: Arc<Secrets>,
    lines: Arc<RecentLines>,
    clock: OutputClock,
) {
    let note_progress = |text: &str| {
        if !text.trim().is_empty() && !REQUEST.is_match(text) {
            *lock(&clock.0) = Some(Instant::now());
        }
    };
    let keep = |line: &[u8]| {
        let line = String::from_utf8_lossy(line);
        let line = if line.contains('\x1b') { COLOUR.replace_all(&line, "") } else { line.as_ref().into() };
        let line = secrets.hide(line.trim_end());
        let line = printable(&line[..line.floor_char_boundary(MAX_KEPT_LINE_BYTES)].replace('\t', "    "));
        note_progress(&line);
        if !line.is_empty() && !MONITORING.is_match(&line) {
            let name = lock(&name).clone();
            log::engine(&name, &line);
            let mut lines = lock(&lines);
            if lines.len() == MAX_KEPT_LINES {
                lines.pop_front();
            }
            lines.push_back((Instant::now(), line));
        }
    };
    let mut line = Vec::new();
    let mut buffer = vec![0; 16 << 10];
    while let Ok(read @ 1..) = pipe.read(&mut buffer).await {
        for &byte in &buffer[..read] {
            if byte == b'\n' || byte == b'\r' {
                keep(&line);
                line.clear();
            } else if line.len() < MAX_BUFFERED_LINE_BYTES {
                line.push(byte);
            }
        }
        // A line's first piece may be the beginning of a request's, so an unfinished line counts only once it grows.
        if read < line.len() {
            note_progress(&String::from_utf8_lossy(&line[line.len().saturating_sub(MAX_KEPT_LINE_BYTES)..]));
        }
    }
    keep(&line);
}
