//! Keeps each model's latest log lines in memory for the API. They outlive the model's engines.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde::Serialize;
use tokio::sync::watch;

use crate::support::lock;

const MAX_LINES: usize = 2000;
/// The limit on the text of one model's lines together.
const MAX_BYTES: usize = 1 << 20;

/// Dropping a sender ends the streams that follow its lines.
static RINGS: Mutex<BTreeMap<String, watch::Sender<Ring>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Serialize)]
pub(crate) struct Line {
    /// One more than that of the model's line before.
    seq: u64,
    /// In seconds since 1970.
    time: f64,
    level: &'static str,
    text: Arc<str>,
}

struct Ring {
    lines: VecDeque<Line>,
    bytes: usize,
    next_seq: u64,
}

impl Ring {
    /// The numbers begin at the time in microseconds, so that a reader's place is still valid after a restart.
    fn new() -> Self {
        let next_seq = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64) + 1;
        Self { lines: VecDeque::new(), bytes: 0, next_seq }
    }

    fn push(&mut self, time: f64, level: &'static str, text: &str) {
        let text = &text[..text.floor_char_boundary(MAX_BYTES)];
        self.lines.push_back(Line { seq: self.next_seq, time, level, text: text.into() });
        self.next_seq += 1;
        self.bytes += text.len();
        while (self.lines.len() > MAX_LINES || self.bytes > MAX_BYTES)
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= oldest.text.len();
        }
    }
}

fn with_ring<T>(model: &str, act: impl FnOnce(&watch::Sender<Ring>) -> T) -> T {
    act(lock(&RINGS).entry(model.into()).or_insert_with(|| watch::Sender::new(Ring::new())))
}

/// Keeps a line, unless it is about the whole server.
pub(super) fn keep(model: &str, time: f64, level: &'static str, text: &str) {
    if !model.is_empty() {
        with_ring(model, |ring| ring.send_modify(|ring| ring.push(time, level, text)));
    }
}

/// Drops the lines that are kept of a model that has left the config.
pub(crate) fn forget(model: &str) {
    lock(&RINGS).remove(model);
}

/// A place in one model's lines. A reader that falls behind misses lines, and never holds the writer up.
pub(crate) struct LineReader {
    ring: watch::Receiver<Ring>,
    after: u64,
}

impl LineReader {
    /// Begins after the line whose `seq` is `after`.
    pub(crate) fn new(model: &str, after: u64) -> Self {
        Self { ring: with_ring(model, watch::Sender::subscribe), after }
    }

    /// Returns the last `limit` of the unread lines, the oldest first, and moves past all of them.
    pub(crate) fn read(&mut self, limit: usize) -> Vec<Line> {
        let ring = self.ring.borrow_and_update();
        let first_unread = ring.lines.partition_point(|line| line.seq <= self.after);
        self.after = ring.next_seq - 1;
        ring.lines.range(first_unread.max(ring.lines.len().saturating_sub(limit))..).cloned().collect()
    }

    /// Waits for new lines. Returns `None` once the model has been forgotten.
    pub(crate) async fn next(&mut self) -> Option<Vec<Line>> {
        self.ring.changed().await.ok()?;
        Some(self.read(usize::MAX))
    }
}
