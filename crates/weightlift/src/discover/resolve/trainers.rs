//! Recognises checkpoints that a trainer saved in parts, one for each rank. No single file of them holds the model.

use super::names::{self, FileRole, Kind, ParsedName};
use super::survey::FolderSurvey;
use super::{Folder, FolderListing, Resolved};
use crate::base::text::decode_text;
use crate::store;

/// The framework or convention by which a checkpoint was saved in parts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TrainerLayout {
    Dcp,
    DeepSpeed,
    Megatron,
    Meta,
    Fsdp,
    DeepSpeedMoe,
    DeepSeek,
    TensorRtLlm,
    /// Files that are named by rank, from an unknown program.
    Ranks,
}

impl TrainerLayout {
    /// A noun phrase for the layout, to follow "belongs to" in a message.
    pub(super) fn description(self) -> &'static str {
        match self {
            Self::Dcp => "a torch.distributed.checkpoint (DCP), saved in parts",
            Self::DeepSpeed => "a DeepSpeed checkpoint, saved in parts by ZeRO or for each model-parallel rank",
            Self::Megatron => "a Megatron checkpoint, saved in parts for each model-parallel rank",
            Self::Meta => "a checkpoint in Meta's layout, saved in parts for each model-parallel rank",
            Self::Fsdp => "an FSDP checkpoint, saved in parts for each rank",
            Self::DeepSpeedMoe => "a DeepSpeed MoE checkpoint, saved in parts for each expert",
            Self::DeepSeek => "a checkpoint in DeepSeek's layout, saved in parts for each model-parallel rank",
            Self::TensorRtLlm => "a TensorRT-LLM checkpoint, saved in parts for each rank",
            Self::Ranks => "a checkpoint that was saved in parts for each rank",
        }
    }

    /// Tells the user how to get a checkpoint that can be loaded.
    pub(super) fn hint(self) -> String {
        let convert_again =
            |tool| format!("load the model that it was converted from, or convert that again with {tool}");
        let tool = match self {
            Self::Dcp => "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`",
            Self::DeepSpeed => "DeepSpeed's zero_to_fp32.py, which it saves beside the checkpoint",
            Self::Megatron => "Megatron-LM's tools/checkpoint/convert.py, or Megatron Bridge",
            Self::Meta => "transformers' convert_llama_weights_to_hf.py",
            Self::Fsdp => "the trainer's own tool, such as `python -m verl.model_merger merge`",
            Self::DeepSpeedMoe => "the training code, by `load_checkpoint` with `ep_size=1` and then `torch.save`",
            Self::DeepSeek => return convert_again("DeepSeek's `inference/convert.py --model-parallel 1`"),
            Self::TensorRtLlm => {
                return convert_again("TensorRT-LLM's `convert_checkpoint.py --tp_size 1 --pp_size 1`");
            }
            Self::Ranks => "the program that saved it",
        };
        format!("convert it with {tool}, and load what that writes")
    }
}

/// The number that follows `prefix` in `name`.
fn number_after(name: &str, prefix: &str) -> Option<u32> {
    let rest = name.split_once(prefix)?.1;
    rest[..rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len())].parse().ok()
}

/// The layout that a file or folder of this name belongs to. `None` also for the only part of an unsharded save.
pub(super) fn layout_of(name: &str) -> Option<TrainerLayout> {
    let has_nonzero_rank = |prefix| number_after(name, prefix).is_some_and(|rank| rank > 0);
    if name.ends_with(".distcp") {
        Some(TrainerLayout::Dcp)
    } else if name.ends_with("_model_states.pt") && number_after(name, "expert_").is_some() {
        Some(TrainerLayout::DeepSpeedMoe)
    } else if name.ends_with(".safetensors")
        && number_after(name, "model").is_some()
        && number_after(name, "-mp").is_some_and(|ranks| ranks > 1)
    {
        Some(TrainerLayout::DeepSeek)
    } else if number_after(name, "rank").is_some_and(|n| n > 0 && name == format!("rank{n}.safetensors")) {
        Some(TrainerLayout::TensorRtLlm)
    } else if name.ends_with("_states.pt") && (name.contains("zero_pp_rank_") || has_nonzero_rank("mp_rank_"))
        || name.starts_with("layer_") && name.ends_with("-model_states.pt")
    {
        // An optimizer's partition alone proves nothing. `layout_among` counts it if the model's states lie beside it.
        Some(TrainerLayout::DeepSpeed).filter(|_| !name.ends_with("_optim_states.pt"))
    } else if name.starts_with("mp_rank_") && !name.contains('.') {
        // `mp_rank_00` may be the only part. Other names have a higher rank, or a second number for pipeline stages or
        // experts.
        Some(TrainerLayout::Megatron).filter(|_| name != "mp_rank_00")
    } else if name.starts_with("consolidated.") && has_nonzero_rank("consolidated.") {
        Some(TrainerLayout::Meta)
    } else {
        Some(TrainerLayout::Fsdp).filter(|_| number_after(name, "_world_size_").is_some_and(|ranks| ranks > 1))
    }
}

/// The layout that the names in one folder indicate, taken together.
pub(super) fn layout_among<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Option<TrainerLayout> {
    let has = |end: &str| names.clone().any(|name| name.ends_with(end));
    let is_deepspeed_zero = has("_optim_states.pt") && has("_model_states.pt");
    // A LoRA's name may hold a rank too, but never rank 0.
    let is_ranked = [0, 1].iter().all(|&rank| names.clone().any(|name| rank_of(name) == Some(rank)));
    names
        .clone()
        .find_map(layout_of)
        .or(is_deepspeed_zero.then_some(TrainerLayout::DeepSpeed))
        .or(is_ranked.then_some(TrainerLayout::Ranks))
}

/// The rank in a weight file's name. `None` for numbered shards, and for the names that the option `shard` can load.
fn rank_of(name: &str) -> Option<u32> {
    let rank = ["rank", "rank_", "rank-"].iter().find_map(|prefix| number_after(name, prefix))?;
    matches!(names::classify(name), Kind::Weights(ParsedName { role: FileRole::Whole, .. })).then_some(rank)
}

/// The layout that the names in a listed folder indicate.
pub(super) fn layout_in(folder: &Folder) -> Option<TrainerLayout> {
    let Folder::Listed(FolderListing { files, folders }) = folder else { return None };
    layout_among(files.keys().chain(folders).map(|path| store::split(path).1))
}

/// The layout of the surveyed folder, or of the checkpoint that the folder is one rank's part of.
pub(super) fn layout_around(survey: &FolderSurvey<'_>) -> Resolved<Option<TrainerLayout>> {
    let url = survey.url("");
    let path = survey.path_of("");
    let own_name = store::split(url.trim_end_matches('/')).1;
    if let Some(layout) = layout_in(survey.known.folder(&path)?).or_else(|| layout_of(own_name)) {
        return Ok(Some(layout));
    }
    if own_name == "mp_rank_00" {
        let parent = if path.is_empty() && survey.known.is_local() { ".." } else { store::split(&path).0 };
        return Ok(layout_in(survey.known.folder(parent)?));
    }
    if let (Some(_), Some(config)) = (survey.file("rank0.safetensors"), survey.file("config.json")) {
        let config = super::parse_config(survey.known.text(config)?).unwrap_or_default();
        return Ok((config["mapping"]["world_size"].as_u64() > Some(1)).then_some(TrainerLayout::TensorRtLlm));
    }
    // Meta's list of checksums still names the parts that were not copied.
    let Some(checklist) = survey.file("checklist.chk") else { return Ok(None) };
    let text = decode_text(survey.known.text(checklist)?).unwrap_or_default();
    Ok(layout_among(text.split_whitespace()))
}
