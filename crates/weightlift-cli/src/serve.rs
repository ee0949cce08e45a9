//! `weightlift serve`.

use std::path::PathBuf;

use clap::Args;
use weightlift_serve::{Checked, Compiled, Models, Options, SingleModel, engine_names};

use crate::output;

#[derive(Args)]
#[command(override_usage = "weightlift serve [OPTIONS] <SOURCE> [-- <ENGINE_ARGS>...]\n       \
                            weightlift serve [OPTIONS] --config <FILE>")]
pub(crate) struct ServeArgs {
    /// One model to serve: a path, a URL such as s3://bucket/prefix or hf://org/name, or a Hub id
    #[arg(required_unless_present = "config")]
    source: Option<String>,
    /// A TOML file that lists the models; it is read again when it changes
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["source", "name", "variant", "engine", "engine_path", "engine_args"])]
    config: Option<PathBuf>,
    /// What requests call the model [default: its Hub id, or the last part of its path]
    #[arg(long)]
    name: Option<String>,
    /// A variant such as fp16, or a GGUF quant such as Q4_K_M
    #[arg(long)]
    variant: Option<String>,
    #[arg(long, help = format!("{} [default: follows from the files and what is installed]", engine_names()))]
    engine: Option<String>,
    /// The engine's own environment, interpreter or program
    #[arg(long, value_name = "PATH", requires = "engine")]
    engine_path: Option<PathBuf>,
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 takes a free one [default: 8000]
    #[arg(long)]
    port: Option<u16>,
    /// A bucket prefix or a shared folder, through which several machines share what they fetch and compile
    #[arg(long, value_name = "PLACE")]
    shared_cache: Option<String>,
    /// Check the config, the files, the engines, their arguments and the memory, and load nothing
    #[arg(long)]
    check: bool,
    /// Start each model once, store what its engine compiles, and exit
    #[arg(long, conflicts_with = "check")]
    compile: bool,
    /// Passed to the engine
    #[arg(last = true)]
    engine_args: Vec<String>,
}

/// Runs the command, and returns the exit status.
pub(crate) fn run(args: ServeArgs, json: bool) -> u8 {
    let ServeArgs {
        source,
        config,
        name,
        variant,
        engine,
        engine_path,
        host,
        port,
        shared_cache,
        check,
        compile,
        engine_args: args,
    } = args;
    let single = SingleModel { source: source.unwrap_or_default(), name, variant, engine, engine_path, args };
    let options =
        Options { models: config.map_or(Models::Single(single), Models::File), host, port, shared_cache, json };
    if check {
        let checked = weightlift_serve::check(options);
        let failed = checked.as_ref().is_ok_and(Checked::has_errors);
        return output::finish(checked, json).max(failed.into());
    }
    if compile {
        return finish_compile(weightlift_serve::compile(options), json);
    }
    output::finish_server(weightlift_serve::serve(options), json)
}

/// Prints how each model's start went, and returns the exit status.
pub(crate) fn finish_compile(compiled: weightlift::Result<Compiled>, json: bool) -> u8 {
    let failed = compiled.as_ref().is_ok_and(Compiled::has_errors);
    output::finish(compiled, json).max(failed.into())
}
