//! The usual names of a model's files, by which `pull` and `push` tell what belongs to a model that they replace.

use crate::format::{Format, split_extension};

/// How libraries start the names of a model's weights, their shards and their index.
pub(crate) const USUAL_STEMS: [&str; 5] =
    ["model", "pytorch_model", "consolidated", "adapter_model", "diffusion_pytorch_model"];

/// The stems by which Mistral's loader, PEFT and diffusers find weights, in place of transformers' names and index.
pub(crate) const OTHER_LIBRARIES_STEMS: [&str; 3] = ["consolidated", "adapter_model", "diffusion_pytorch_model"];

/// Whether the name is that of an index of weights, rather than of any file that ends with `.index.json`.
pub(crate) fn is_index(name: &str) -> bool {
    name.ends_with(".json") && [".safetensors.index.", ".bin.index."].iter().any(|part| name.contains(part))
}

/// Whether it is named as libraries name a model's weights, their shards, their variants or their index.
pub(crate) fn has_standard_stem(name: &str) -> bool {
    let is_shard = |rest: &str| rest.starts_with('-') && (rest.contains("-of-") || rest.starts_with("-rank-"));
    USUAL_STEMS.iter().filter_map(|stem| name.strip_prefix(stem)).any(|rest| rest.starts_with('.') || is_shard(rest))
}

/// Whether an engine that is given the folder could load this file without being told to.
pub(crate) fn is_loaded_by_default(name: &str) -> bool {
    let is_pytorch = name.ends_with(".bin") && has_standard_stem(name);
    (name.ends_with(".safetensors") || is_index(name) || is_pytorch) && !name.starts_with('.') && !name.contains('/')
}

/// Whether the name is that of a model in itself. Several of those may share a folder.
pub(crate) fn is_self_contained(name: &str) -> bool {
    matches!(split_extension(name), Some((Format::Gguf | Format::Tensorizer, _)))
}

/// The usual names of a model's config, tokenizer and chat template.
pub(crate) const USUAL_COMPANIONS: [&str; 25] = [
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "hf_quant_config.json",
    "mask_embedding.pt", // vLLM reads it for a DFlash draft.
    "merges.txt",
    "modules.json",
    "params.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "sentence_bert_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];
