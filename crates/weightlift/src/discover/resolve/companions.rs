//! The files that usually lie beside a model's weights.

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
