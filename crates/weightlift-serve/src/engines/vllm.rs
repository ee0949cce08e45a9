//! `vllm serve`, reading through our plugin.

use serde_json::{Map, Value, json};
use weightlift::ErrorCode;

use super::{Args, Context, Job, Model};
use crate::failure::{Failure, Result};
use crate::spec::Launch;

const LOAD_FORMAT: &str = "--load-format";
const EXTRA: &str = "--model-loader-extra-config";
const SIZES: [[&str; 2]; 4] = [
    ["--tensor-parallel-size", "-tp"],
    ["--pipeline-parallel-size", "-pp"],
    ["--data-parallel-size", "-dp"],
    ["--prefill-context-parallel-size", "-pcp"],
];
const LORA_RANKS: [u64; 8] = [8, 16, 32, 64, 128, 256, 320, 512];

/// The number of devices that it takes.
pub(crate) fn ranks(launch: &Launch) -> usize {
    let given = SIZES.iter().filter_map(|names| Args(&launch.args).number(names)).reduce(u64::saturating_mul);
    given.map_or_else(|| launch.devices.as_ref().map_or(1, Vec::len).max(1), |ranks| ranks as usize)
}

/// Whether nothing in its arguments has it talk to other machines.
pub(super) fn is_on_one_machine(launch: &Launch) -> bool {
    const REMOTE: [&str; 8] = [
        "--kv-transfer-config",
        "--ec-transfer-config",
        "--weight-transfer-config",
        "--master-addr",
        "--data-parallel-address",
        "-dpa",
        "--data-parallel-size-local",
        "-dpl",
    ];
    let args = Args(&launch.args);
    let uses_ray = [&["--distributed-executor-backend"][..], &["--data-parallel-backend", "-dpb"]]
        .iter()
        .any(|names| args.value(names) == Some("ray"));
    !uses_ray && !args.has(&REMOTE) && args.number(&["--nnodes", "-n"]).is_none_or(|nodes| nodes == 1)
}

/// With another load format, vLLM gets a copy of the files.
pub(super) fn uses_plugin(launch: &Launch) -> bool {
    Args(&launch.args).value(&[LOAD_FORMAT]).is_none_or(|format| format == "weightlift")
}

fn given_extra(launch: &Launch) -> Result<Map<String, Value>> {
    serde_json::from_str(Args(&launch.args).value(&[EXTRA]).unwrap_or("{}")).map_err(|error| {
        let hint = "write it like '{\"concurrency\": 32}'";
        Failure::new(ErrorCode::BadConfig, format!("the value of {EXTRA} is not a JSON object: {error}"), hint)
    })
}

pub(super) fn check(launch: &Launch, model: &Model) -> Result<()> {
    given_extra(launch)?;
    super::require(model, &["config.json", "params.json"], "copy the model's config and tokenizer beside its weights")
}

/// The arguments that follow from the config alone. `adapters` have their names and paths.
pub(crate) fn command(
    name: &str,
    launch: &Launch,
    model: &str,
    mut loader: Map<String, Value>,
    adapters: Vec<(String, String)>,
) -> Result<Vec<String>> {
    let args = Args(&launch.args);
    let mut job = Job { args: vec!["serve".into(), model.into()], folder: None };
    if uses_plugin(launch) {
        loader.extend(given_extra(launch)?);
        job.args.extend(Args(&args.without(EXTRA)).without(LOAD_FORMAT));
        job.add(LOAD_FORMAT, "weightlift");
        job.add(EXTRA, Value::Object(loader));
    } else {
        job.args.extend_from_slice(&launch.args);
    }
    job.add("--served-model-name", name);
    if ranks(launch) > 1 && !args.has(SIZES.as_flattened()) {
        job.add("--tensor-parallel-size", ranks(launch));
    }
    if !adapters.is_empty() {
        job.args.extend(["--enable-lora", "--lora-modules"].map(String::from));
        job.args.extend(adapters.iter().map(|(name, path)| json!({"name": name, "path": path}).to_string()));
    }
    Ok(job.args)
}

pub(super) fn job(
    Context { name, launch, model, cache, gpu_share, is_on_host, kv_cache, .. }: &Context<'_>,
) -> Result<Job> {
    let (args, loader) = (Args(&launch.args), model.source.loader_options(cache));
    let adapters = model.adapters.iter().map(|it| (it.name.clone(), it.folder.to_string_lossy().into())).collect();
    let mut job = Job { args: command(name, launch, &model.folder.to_string_lossy(), loader, adapters)?, folder: None };
    // Left alone, vLLM takes most of a device, or of the host.
    let sets_memory = args.has(&["--gpu-memory-utilization", "--kv-cache-memory-bytes"]);
    if let Some(share) = gpu_share.filter(|_| !args.has(&["--gpu-memory-utilization"])) {
        job.add("--gpu-memory-utilization", format!("{:.3}", (share * 1000.0 + 1e-6).floor().max(1.0) / 1000.0));
    }
    if !sets_memory && (!model.install.uses_gpus() || *is_on_host && gpu_share.is_some()) {
        job.add("--kv-cache-memory-bytes", kv_cache);
    }
    let rank = model.adapters.iter().filter_map(|adapter| adapter.rank).max();
    let rank = rank.and_then(|rank| LORA_RANKS.into_iter().find(|allowed| *allowed >= rank));
    if let Some(rank) = rank.filter(|_| !args.has(&["--max-lora-rank"])) {
        job.add("--max-lora-rank", rank);
    }
    Ok(job)
}
