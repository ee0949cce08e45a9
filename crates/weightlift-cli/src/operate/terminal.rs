//! The user's side of a conversation at a terminal: messages, commands and Ctrl-C. Prompts go to standard error.

use std::io::{self, BufRead, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use signal_hook::consts::SIGINT;
use signal_hook::flag;
use weightlift::ErrorCode;

use super::failure::{Failure, Result};
use crate::output;

const HELP: &str = "\"\"\" begins and ends a message of several lines. /clear forgets the conversation, \
                    Ctrl-C stops an answer, and Ctrl-D or /bye leaves.";
const FENCE: &str = "\"\"\"";
const INTERRUPT_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) enum Input {
    Message(String),
    Clear,
    End,
}

pub(super) struct Terminal {
    /// While this is set, Ctrl-C ends the process as usual.
    is_idle: Arc<AtomicBool>,
    is_interrupted: Arc<AtomicBool>,
}

fn terminal_failure(error: io::Error) -> Failure {
    Failure::new(ErrorCode::Io, format!("cannot use the terminal: {error}"), "give the prompt as an argument")
}

impl Terminal {
    pub(super) fn open() -> Result<Self> {
        let terminal = Self { is_idle: Arc::new(true.into()), is_interrupted: Arc::default() };
        flag::register_conditional_default(SIGINT, Arc::clone(&terminal.is_idle)).map_err(terminal_failure)?;
        flag::register(SIGINT, Arc::clone(&terminal.is_interrupted)).map_err(terminal_failure)?;
        output::note(HELP);
        Ok(terminal)
    }

    /// Reads on another thread, since the runtime's may still have to close the connection of an interrupted answer.
    pub(super) async fn read(&self) -> Result<Input> {
        tokio::task::spawn_blocking(read_input).await.map_err(|error| terminal_failure(error.into()))?
    }

    /// Returns `None` if the user presses Ctrl-C before `work` ends.
    pub(super) async fn until_interrupted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.is_idle.store(false, SeqCst);
        let interrupted = async {
            while !self.is_interrupted.load(SeqCst) {
                tokio::time::sleep(INTERRUPT_POLL_INTERVAL).await;
            }
        };
        let outcome = tokio::select! {
            outcome = work => Some(outcome),
            () = interrupted => None,
        };
        self.is_idle.store(true, SeqCst);
        self.is_interrupted.store(false, SeqCst);
        outcome
    }
}

/// Blocks until the user has entered something.
fn read_input() -> Result<Input> {
    while let Some(line) = read_line(">>> ")? {
        let text = match line.trim() {
            "/bye" | "/exit" | "/quit" => break,
            "/clear" => return Ok(Input::Clear),
            word if word.strip_prefix('/').is_some_and(|rest| rest.chars().all(|c| c.is_alphabetic() || c == '?')) => {
                output::note(HELP);
                continue;
            }
            text if text.starts_with(FENCE) => match read_fenced(&text[FENCE.len()..])? {
                Some(text) => text,
                None => break,
            },
            text => text.into(),
        };
        if !text.is_empty() {
            return Ok(Input::Message(text));
        }
    }
    Ok(Input::End)
}

/// Returns `None` at Ctrl-D.
fn read_line(prompt: &str) -> Result<Option<String>> {
    let _ = io::stderr().write_all(prompt.as_bytes());
    let mut line = Vec::new();
    if io::stdin().lock().read_until(b'\n', &mut line).map_err(terminal_failure)? == 0 {
        output::note("");
        return Ok(None);
    }
    Ok(Some(String::from_utf8_lossy(&line).trim_end().into()))
}

/// Reads up to the closing fence. `first` is what follows the opening one on its line.
fn read_fenced(first: &str) -> Result<Option<String>> {
    let mut text = first.to_owned();
    loop {
        if let Some(whole) = text.strip_suffix(FENCE) {
            return Ok(Some(whole.trim_matches('\n').into()));
        }
        let Some(line) = read_line("... ")? else { return Ok(None) };
        text.extend(["\n", &line]);
    }
}
