//! What a model will need, from its headers and its config, before it has ever run.

use weightlift::ErrorCode;
use weightlift::internal::{Size, count};

use super::{Amount, Claim, Need, Pool, Rooms, gpus_with_room};
use crate::engines::{Args, Install, Model, ranks};
use crate::failure::{Failure, Result};
use crate::spec::{Engine, Launch};

const GIB: u64 = 1 << 30;
/// What vLLM takes of a GPU when it is left to itself.
pub(crate) const USUAL_SHARE: f64 = 0.92;

pub(crate) struct Estimate {
    pub(crate) need: Need,
    pub(crate) kv_cache: u64,
    /// What it keeps reserved even when it is measured at less, as it is before its KV cache has been used.
    pub(crate) floor: Claim,
}

/// What the engine takes of the host and of a GPU, besides the weights and the KV cache.
fn overhead(engine: Engine) -> u64 {
    match engine {
        Engine::Vllm => 2 * GIB,
        Engine::Transformers | Engine::OpenVino => GIB,
        Engine::LlamaCpp => GIB / 4,
    }
}

/// What vLLM needs of each GPU beside its share, which it compares with what is free once it has made its CUDA
/// context and NCCL has its buffers.
pub(crate) fn outside_share(launch: &Launch) -> u64 {
    const CONTEXT: u64 = 768 << 20;
    const NCCL: u64 = GIB;
    if ranks(launch) > 1 { CONTEXT + NCCL } else { CONTEXT }
}

/// The GPUs that it may be given, with their sizes.
fn candidates(install: &Install, launch: &Launch, rooms: &Rooms) -> Result<Vec<(u32, u64)>> {
    let all = gpus_with_room(rooms);
    let Some(devices) = &launch.devices else { return Ok(if install.uses_gpus() { all } else { Vec::new() }) };
    if let Some(device) = devices.iter().find(|device| !rooms.contains_key(&Pool::Gpu(**device))) {
        let message =
            format!("`devices` names GPU {device}, and NVIDIA's driver shows {}", count(rooms.len() - 1, "GPU"));
        let hint = "number them from 0 among the visible ones, or remove `devices`";
        return Err(Failure::new(ErrorCode::BadConfig, message, hint));
    }
    Ok(all.into_iter().filter(|(number, _)| devices.contains(number)).collect())
}

fn too_large(what: &str, bytes: u64, place: &str, total: u64) -> Failure {
    let message = format!("{what} {}, and {place} has {} for engines", Size(bytes), Size(total));
    Failure::new(ErrorCode::OutOfMemory, message, "choose a smaller or quantised model, or give it more memory")
}

/// Refuses weights that fit nowhere, before any of them is fetched. The model's own `memory` overrides this.
pub(crate) fn check_weights(install: &Install, launch: &Launch, weights: u64, rooms: &Rooms) -> Result<()> {
    let on_gpus: u64 = candidates(install, launch, rooms)?.iter().map(|(_, total)| total).sum();
    let total = rooms[&Pool::Host].total.saturating_add(on_gpus);
    if weights > total && launch.memory.is_none() {
        return Err(too_large("the weights take", weights, "this machine", total));
    }
    Ok(())
}

fn kv_cache(model: &Model, launch: &Launch) -> u64 {
    let (shape, engine) = (&model.shape, model.install.engine);
    let in_variable = launch.variable("VLLM_CPU_KVCACHE_SPACE").and_then(|gib| gib.parse::<u16>().ok());
    let given = in_variable.map(|gib| u64::from(gib) * GIB).or(Args(&launch.args).number(&["--kv-cache-memory-bytes"]));
    match engine {
        // vLLM refuses to start unless one whole context fits, and is of little use unless a few short ones do.
        Engine::Vllm => given.map(|bytes| bytes.min(1 << 56)).unwrap_or_else(|| match shape.kv_per_token {
            0 => 4 * GIB,
            bytes => bytes * (shape.context + 1024).max((8 * shape.context).min(32_768)),
        }),
        _ if shape.embeds => 0,
        Engine::LlamaCpp => shape.kv_per_token * shape.context,
        // Theirs grow as they are used.
        Engine::Transformers | Engine::OpenVino => shape.kv_per_token * shape.context.min(8192),
    }
}

/// `is_only` says that the server has no other model, and `peak` is what its last run was measured at.
pub(crate) fn estimate(model: &Model, launch: &Launch, rooms: &Rooms, is_only: bool, peak: &Claim) -> Result<Estimate> {
    let (engine, weights, args) = (model.install.engine, model.shape.weights, Args(&launch.args));
    let (overhead, mut kv_cache) = (overhead(engine), kv_cache(model, launch));
    let mut floor = Claim::new();
    // Given, or else measured, or else guessed.
    let mut amount = |pool: Pool, least: u64, certain: u64| {
        let guess = peak.get(&pool).map_or(certain + overhead, |peak| certain.max(*peak));
        floor.insert(pool, launch.memory.unwrap_or(certain));
        let wanted = launch.memory.map_or(guess, |given| given.max(peak.get(&pool).copied().unwrap_or(0)));
        Amount { least: launch.memory.unwrap_or(least), wanted }
    };
    let what = if launch.memory.is_some() { "the model's `memory` is" } else { "the weights take" };
    let candidates = candidates(&model.install, launch, rooms)?;
    let Some(largest) = candidates.iter().map(|(_, total)| *total).max() else {
        let host = amount(Pool::Host, weights, weights + kv_cache);
        if host.least > rooms[&Pool::Host].total {
            return Err(too_large(what, host.least, "the host", rooms[&Pool::Host].total));
        }
        if let Some(given) = launch.memory {
            kv_cache = kv_cache.max(given.saturating_sub(weights + overhead));
        }
        return Ok(Estimate { need: Need { host, gpus: Default::default(), count: 0 }, kv_cache, floor });
    };

    let gpus = match (engine, &launch.devices) {
        (Engine::Vllm, _) => ranks(launch),
        (_, Some(devices)) => devices.len(),
        (_, None) => ((weights + overhead).div_ceil(largest.max(1)) as usize).min(candidates.len()),
    };
    // Ranks past these are on other machines.
    let gpus = gpus.min(candidates.len());
    let parts = if engine == Engine::Vllm { ranks(launch) } else { gpus } as u64;
    // The other engines put on the host what a GPU cannot hold.
    let can_spill = engine != Engine::Vllm || args.has(&["--cpu-offload-gb", "--quantization", "-q"]);
    let least = if can_spill { 0 } else { weights / parts };
    let share = args.value(&["--gpu-memory-utilization"]).and_then(|share| share.parse::<f64>().ok());
    let on_gpu = |&(number, total): &(u32, u64)| {
        let mut amount = amount(Pool::Gpu(number), least, (weights + kv_cache) / parts);
        // vLLM takes what it is told to, so its last peak says nothing new.
        if engine == Engine::Vllm {
            // Its activations and CUDA graphs come out of its share too: 2 to 5 GiB in published logs.
            let guess = (weights + kv_cache) / parts + overhead + (total / 16).max(2 * GIB);
            let usual = (total as f64 * USUAL_SHARE) as u64;
            let fixed = share.map(|share| (total as f64 * share.min(1.0)) as u64).or(launch.memory);
            let wanted = if is_only { usual } else { guess.min(usual) };
            amount = fixed.map_or(Amount { least, wanted }, |bytes| Amount { least: bytes, wanted: bytes });
        }
        (number, amount, total)
    };
    let (fit, unfit): (Vec<_>, Vec<_>) =
        candidates.iter().map(on_gpu).partition(|(_, need, total)| need.least <= *total);
    if let Some((number, need, total)) = unfit.first().filter(|_| fit.len() < gpus) {
        let what = format!("on each of {}, {what}", count(gpus, "GPU"));
        let mut failure = too_large(&what, need.least, &format!("GPU {number}"), *total);
        failure.hint = "spread it over more GPUs with `devices`, or choose a smaller or quantised model".into();
        return Err(failure);
    }
    let spilt = if can_spill { weights.saturating_sub(largest * parts) } else { 0 };
    let host = Amount { least: 0, wanted: peak.get(&Pool::Host).copied().unwrap_or(spilt + overhead * gpus as u64) };
    let need = Need { host, gpus: fit.into_iter().map(|(number, amount, _)| (number, amount)).collect(), count: gpus };
    Ok(Estimate { need, kv_cache, floor })
}
