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

use crate::secrets::Secrets;
use crate::{lock, log};

const KEPT: usize = 2000;
const LONGEST: usize = 2000;
/// A longer line is cut here, so that a process that prints no newline cannot fill the memory.
const BUFFER: usize = 64 << 10;

static COLOUR: LazyLock<Regex> = LazyLock::new(|| crate::regex(r"\x1b\[[0-9;]*[A-Za-z]"));

type Lines = Mutex<VecDeque<(Instant, String)>>;

pub(crate) struct Output {
    lines: Arc<Lines>,
    pulse: Pulse,
    reader: Option<AbortOnDropHandle<()>>,
}

/// Tells when the process last printed anything. llama.cpp prints its progress as dots on one line.
#[derive(Clone, Default)]
pub(crate) struct Pulse(Arc<Mutex<Option<Instant>>>);

impl Pulse {
    pub(crate) fn last(&self) -> Option<Instant> {
        *lock(&self.0)
    }
}

impl Output {
    pub(super) fn new(name: &str, secrets: Arc<Secrets>) -> io::Result<(Self, io::PipeWriter)> {
        let ((reader, writer), lines, pulse) = (io::pipe()?, Arc::default(), Pulse::default());
        let reading =
            read(Receiver::from_owned_fd(reader.into())?, name.into(), secrets, Arc::clone(&lines), pulse.clone());
        Ok((Self { lines, pulse, reader: Some(AbortOnDropHandle::new(tokio::spawn(reading))) }, writer))
    }

    pub(crate) fn pulse(&self) -> Pulse {
        self.pulse.clone()
    }

    /// The lines from `from` on, free of secrets and control codes.
    pub(crate) fn since(&self, from: Instant) -> Vec<String> {
        lock(&self.lines).iter().filter(|(at, _)| *at >= from).map(|(_, line)| line.clone()).collect()
    }

    /// Reads what is left in the pipe. A process that left the group could hold that open for ever.
    pub(super) async fn finish(&mut self) {
        if let Some(reader) = self.reader.take() {
            let _ = tokio::time::timeout(Duration::from_millis(250), reader).await;
        }
    }
}

async fn read(mut pipe: Receiver, name: String, secrets: Arc<Secrets>, lines: Arc<Lines>, pulse: Pulse) {
    let keep = |line: &[u8]| {
        let line = String::from_utf8_lossy(line);
        let line = if line.contains('\x1b') { COLOUR.replace_all(&line, "") } else { line.as_ref().into() };
        let line = secrets.hide(line.trim_end());
        let line = printable(&line[..line.floor_char_boundary(LONGEST)].replace('\t', "    "));
        if !line.is_empty() {
            log::engine(&name, &line);
            let mut lines = lock(&lines);
            if lines.len() == KEPT {
                lines.pop_front();
            }
            lines.push_back((Instant::now(), line));
        }
    };
    let (mut line, mut piece) = (Vec::new(), vec![0; 16 << 10]);
    while let Ok(read @ 1..) = pipe.read(&mut piece).await {
        *lock(&pulse.0) = Some(Instant::now());
        for &byte in &piece[..read] {
            if byte == b'\n' || byte == b'\r' {
                keep(&line);
                line.clear();
            } else if line.len() < BUFFER {
                line.push(byte);
            }
        }
    }
    keep(&line);
}
