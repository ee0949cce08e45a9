//! The usual names of a model's files, by which `pull` and `push` tell what belongs to a model that they replace.

/// How libraries start the names of a model's weights, their shards and their index.
pub(crate) const USUAL_STEMS: [&str; 5] =
    ["model", "pytorch_model", "consolidated", "adapter_model", "diffusion_pytorch_model"];

/// Whether the name is that of a model in itself. Several of those may share a folder.
pub(crate) fn is_self_contained(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".tensors")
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
