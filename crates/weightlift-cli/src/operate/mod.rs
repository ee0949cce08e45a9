//! The commands that operate a running manager through its HTTP API.

mod answer;
mod chat;
mod client;
mod events;
mod failure;
mod logs;
mod progress;
mod ps;
mod reload;
mod sse;
mod start;
mod stop;
mod terminal;
mod view;

use std::io;

use clap::Subcommand;
use failure::{Failure, Result};
use weightlift::ErrorCode;

use crate::output;

#[derive(Subcommand)]
pub(crate) enum OperateCommand {
    /// Show the models of a running manager: state, version, memory, requests, and why one has stopped or failed
    Ps(ps::PsArgs),
    /// Print a model's log, with its engine's output
    Logs(logs::LogsArgs),
    /// Start a model, even one that has failed or was disabled, and show its progress
    Start(start::StartArgs),
    /// Stop a model once its requests have ended
    Stop(stop::StopArgs),
    /// Read the manager's config and its models' files again, and report each rollout
    Reload(reload::ReloadArgs),
    /// Send a model one prompt, or talk to it at a terminal
    Chat(chat::ChatArgs),
}

/// Why a command ends early.
enum Exit {
    Failed(Failure),
    /// It has failed, and has printed why.
    Reported,
    /// Whatever read its output has gone, which is not an error.
    OutputClosed,
}

impl<T: Into<Failure>> From<T> for Exit {
    fn from(failure: T) -> Self {
        Self::Failed(failure.into())
    }
}

/// Runs the command, and returns the exit status.
pub(crate) fn run(command: &OperateCommand, json: bool) -> u8 {
    let work = async {
        match command {
            OperateCommand::Ps(args) => ps::run(args, json).await,
            OperateCommand::Logs(args) => logs::run(args, json).await,
            OperateCommand::Start(args) => start::run(args, json).await,
            OperateCommand::Stop(args) => stop::run(args, json).await,
            OperateCommand::Reload(args) => reload::run(args, json).await,
            OperateCommand::Chat(args) => chat::run(args, json).await,
        }
    };
    match block_on(work) {
        Ok(()) | Err(Exit::OutputClosed) => 0,
        Err(Exit::Reported) => 1,
        Err(Exit::Failed(failure)) => {
            failure.report(json);
            if failure.is(ErrorCode::InvalidArgument) { 2 } else { 1 }
        }
    }
}

fn block_on(work: impl Future<Output = Result<(), Exit>>) -> Result<(), Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Failure::new(ErrorCode::Io, format!("{error}"), "raise `ulimit -n`"))?;
    let outcome = runtime.block_on(work);
    // Dropping the runtime would wait for a name lookup that has timed out.
    runtime.shutdown_background();
    outcome
}

/// Writes to standard output at once.
fn print(text: &str) -> Result<(), Exit> {
    output::print(text).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Exit::OutputClosed,
        _ => Failure::new(ErrorCode::Io, format!("cannot write the result: {error}"), "check where the output goes")
            .into(),
    })
}
