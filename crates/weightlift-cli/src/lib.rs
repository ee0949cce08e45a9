//! The `weightlift` command, as a function that both the program and the Python wheel call. Internal.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod args;
mod cache;
mod check;
mod doctor;
mod hints;
mod inspect;
mod interrupt;
mod load;
mod operate;
mod output;
mod pull;
mod push;
mod report;
mod runpod;
mod serve;
mod verbose;

use std::ffi::OsString;

use args::{CacheCommand, Cli, Command};
use clap::{CommandFactory, Parser};
pub use verbose::own_events;

/// Runs the command. The first of `args` is the name of the program.
///
/// Returns the exit status: 0 for success, 1 for a failure, or 2 for invalid arguments.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    if cli.verbose {
        verbose::print_events();
    } else {
        verbose::print_warnings(cli.json);
    }
    match cli.command {
        Command::Load(args) => output::finish_with_flags(load::run(&args), cli.json),
        Command::Inspect(args) => output::finish_with_flags(inspect::run(&args), cli.json),
        Command::Check(args) => output::finish_with_flags(check::run(&args), cli.json),
        Command::Pull(args) => output::finish_with_flags(pull::run(&args), cli.json),
        Command::Push(args) => output::finish_with_flags(push::run(&args), cli.json),
        Command::Cache(CacheCommand::List(args)) => output::finish_with_flags(cache::list(&args), cli.json),
        Command::Cache(CacheCommand::Prune(args)) => output::finish_with_flags(cache::prune(&args), cli.json),
        Command::Cache(CacheCommand::Fill(args)) => output::finish_with_flags(cache::fill(&args), cli.json),
        Command::Serve(args) => serve::run(args, cli.json),
        Command::Operate(command) => operate::run(&command, cli.json),
        Command::Ovms(flags) => output::finish_server(weightlift_serve::ovms(*flags, cli.json), cli.json),
        Command::Runpod(args) => runpod::run(args, cli.json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "weightlift", &mut script);
            output::finish(Ok(String::from_utf8_lossy(&script)), cli.json)
        }
        Command::Doctor(args) => {
            let diagnosis = doctor::run(&args);
            let failed = diagnosis.as_ref().is_ok_and(doctor::Diagnosis::has_errors);
            output::finish_with_flags(diagnosis, cli.json).max(failed.into())
        }
    }
}
