//! `weightlift runpod`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use crate::output;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct RunpodArgs {
    #[command(subcommand)]
    command: Option<Command>,
    /// Show the engine's command line, where each value came from and what is ignored, and start nothing
    #[arg(long)]
    print_config: bool,
    /// The address to listen on behind a load balancer
    #[arg(long, default_value = "0.0.0.0")]
    host: String,
    /// Passed to RunPod's SDK, such as --rp_serve_api
    #[arg(last = true)]
    sdk_args: Vec<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Copy the model that MODEL_NAME names into an image, and note where it is
    Bake {
        /// Where it goes; not under the network volume's path, which would hide it
        #[arg(long, default_value = "/models")]
        dir: PathBuf,
    },
    /// Start the model once, store what vLLM compiles for it, and exit
    Compile,
}

/// Runs the command, and returns the exit status.
pub(crate) fn run(RunpodArgs { command, print_config, host, sdk_args }: RunpodArgs, json: bool) -> u8 {
    match command {
        Some(Command::Bake { dir }) => output::finish(weightlift_serve::runpod_bake(&dir), json),
        Some(Command::Compile) => crate::serve::finish_compile(weightlift_serve::runpod_compile(json), json),
        None if print_config => output::finish(weightlift_serve::runpod_config(!sdk_args.is_empty()), json),
        None => output::finish_server(weightlift_serve::runpod(host, sdk_args, json), json),
    }
}
