//! The variables that any generation of the worker reads. Most are a flag of `vllm serve` in upper case.
//!
//! tests/engines/test_runpod.py compares the flags with those of a real vLLM.

use VariableKind::*;
use serde_json::Value;
use weightlift::Result;

use super::variables::Setting;

/// What a variable holds, which decides how it is checked and passed to vLLM.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum VariableKind {
    /// A boolean whose flag has a `--no-` form.
    Switch,
    /// A boolean whose flag has no `--no-` form, so false is passed as nothing.
    SwitchWithoutNegation,
    Integer,
    /// A whole number, perhaps with a unit as in `8k`, or `auto`.
    Length,
    Number,
    Json,
    /// One of some names in lower case.
    Word,
    List,
    Text,
    /// weightlift reads it, and vLLM does not get it as it is.
    Internal,
    /// It is ignored, for this reason.
    Unused(&'static str),
}

/// Each kind, with the names of the variables of that kind, divided by spaces.
const VARIABLES: &[(VariableKind, &str)] = &[
    (
        Switch,
        "ALLOW_CREDENTIALS ALLOW_DEPRECATED_QUANTIZATION ASYNC_SCHEDULING DATA_PARALLEL_HYBRID_LB DISABLE_CASCADE_ATTN \
         DISABLE_CHUNKED_MM_INPUT DISABLE_CUSTOM_ALL_REDUCE DISABLE_FASTAPI_DOCS DISABLE_HYBRID_KV_CACHE_MANAGER \
         DISABLE_SLIDING_WINDOW DISABLE_UVICORN_ACCESS_LOG ENABLE_AUTO_TOOL_CHOICE ENABLE_CHUNKED_PREFILL ENABLE_DBO \
         ENABLE_EPLB ENABLE_EP_WEIGHT_FILTER ENABLE_EXPERT_PARALLEL ENABLE_FORCE_INCLUDE_USAGE ENABLE_LOG_OUTPUTS \
         ENABLE_LOG_REQUESTS ENABLE_LORA ENABLE_MM_EMBEDS ENABLE_PREFIX_CACHING ENABLE_PROMPT_EMBEDS \
         ENABLE_PROMPT_TOKENS_DETAILS ENABLE_REQUEST_ID_HEADERS ENABLE_SERVER_LOAD_TRACKING ENABLE_SLEEP_MODE \
         ENABLE_TOKENIZER_INFO_ENDPOINT ENFORCE_EAGER EXCLUDE_TOOLS_WHEN_TOOL_CHOICE_NONE FULLY_SHARDED_LORAS \
         INTERLEAVE_MM_STRINGS KV_SHARING_FAST_PREFILL LANGUAGE_MODEL_ONLY LOG_ERROR_STACK RAY_WORKERS_USE_NSIGHT \
         RETURN_TOKENS_AS_TOKEN_IDS SKIP_MM_PROFILING SKIP_TOKENIZER_INIT TRUST_REMOTE_CODE \
         TRUST_REQUEST_CHAT_TEMPLATE USE_TQDM_ON_LOAD",
    ),
    (SwitchWithoutNegation, "DISABLE_LOG_STATS"),
    (
        Integer,
        "API_SERVER_COUNT BLOCK_SIZE DATA_PARALLEL_RANK DATA_PARALLEL_RPC_PORT DATA_PARALLEL_SIZE \
         DATA_PARALLEL_SIZE_LOCAL DATA_PARALLEL_START_RANK DBO_DECODE_TOKEN_THRESHOLD DBO_PREFILL_TOKEN_THRESHOLD \
         DECODE_CONTEXT_PARALLEL_SIZE H11_MAX_HEADER_COUNT H11_MAX_INCOMPLETE_EVENT_SIZE LONG_PREFILL_TOKEN_THRESHOLD \
         MAX_CPU_LORAS MAX_CUDAGRAPH_CAPTURE_SIZE MAX_LOGPROBS MAX_LOG_LEN MAX_LORAS MAX_LORA_RANK MAX_NUM_SEQS \
         MAX_PARALLEL_LOADING_WORKERS MM_SHM_CACHE_MAX_OBJECT_SIZE_MB NUM_GPU_BLOCKS_OVERRIDE PIPELINE_PARALLEL_SIZE \
         SEED STREAM_INTERVAL TENSOR_PARALLEL_SIZE",
    ),
    (Length, "KV_CACHE_MEMORY_BYTES MAX_MODEL_LEN MAX_NUM_BATCHED_TOKENS"),
    (Number, "CPU_OFFLOAD_GB GPU_MEMORY_UTILIZATION KV_OFFLOADING_SIZE MM_PROCESSOR_CACHE_GB VIDEO_PRUNING_RATE"),
    (
        Json,
        "ADDITIONAL_CONFIG ALLOWED_HEADERS ALLOWED_METHODS ALLOWED_ORIGINS ATTENTION_CONFIG COMPILATION_CONFIG \
         DEFAULT_CHAT_TEMPLATE_KWARGS DEFAULT_MM_LORAS EPLB_CONFIG HF_OVERRIDES KERNEL_CONFIG KV_EVENTS_CONFIG \
         KV_TRANSFER_CONFIG LIMIT_MM_PER_PROMPT MEDIA_IO_KWARGS MM_PROCESSOR_KWARGS MODEL_LOADER_EXTRA_CONFIG \
         OVERRIDE_GENERATION_CONFIG POOLER_CONFIG QUANTIZATION_CONFIG REASONING_CONFIG SPECULATIVE_CONFIG \
         STRUCTURED_OUTPUTS_CONFIG",
    ),
    (
        Word,
        "CHAT_TEMPLATE_CONTENT_FORMAT CONFIG_FORMAT CONVERT DATA_PARALLEL_BACKEND DTYPE EXPERT_PLACEMENT_STRATEGY \
         KV_CACHE_DTYPE KV_OFFLOADING_BACKEND LOAD_FORMAT LOGPROBS_MODE LORA_DTYPE MAMBA_CACHE_DTYPE \
         MAMBA_SSM_CACHE_DTYPE MM_ENCODER_TP_MODE MM_PROCESSOR_CACHE_TYPE MODEL_IMPL PREFIX_CACHING_HASH_ALGO \
         QUANTIZATION RUNNER SAFETENSORS_LOAD_STRATEGY SCHEDULING_POLICY TOKENIZER_MODE \
         UVICORN_LOG_LEVEL ALL2ALL_BACKEND LINEAR_BACKEND MAMBA_CACHE_MODE MOE_BACKEND PERFORMANCE_MODE",
    ),
    (List, "ALLOWED_MEDIA_DOMAINS COLLECT_DETAILED_TRACES IGNORE_PATTERNS LOGITS_PROCESSORS"),
    (
        Text,
        "ALLOWED_LOCAL_MEDIA_PATH ATTENTION_BACKEND CHAT_TEMPLATE CODE_REVISION DATA_PARALLEL_ADDRESS \
         DISTRIBUTED_EXECUTOR_BACKEND GENERATION_CONFIG HF_CONFIG_PATH IO_PROCESSOR_PLUGIN LOG_CONFIG_FILE MIDDLEWARE \
         OTLP_TRACES_ENDPOINT PT_LOAD_MAP_LOCATION RESPONSE_ROLE REVISION ROOT_PATH SCHEDULER_CLS \
         SHOW_HIDDEN_METRICS_FOR_VERSION TOKENIZER TOKENIZER_REVISION TOOL_PARSER_PLUGIN TOOL_SERVER WORKER_CLS \
         WORKER_EXTENSION_CLS REASONING_PARSER REASONING_PARSER_PLUGIN TOOL_CALL_PARSER",
    ),
    (
        Internal,
        "BASE_PATH BATCH_SIZE_GROWTH_FACTOR DEFAULT_BATCH_SIZE DOWNLOAD_DIR HEALTH_CHECK_PATH HF_TOKEN LORA_MODULES \
         MAX_CONCURRENCY MIN_BATCH_SIZE MODEL NGRAM_PROMPT_LOOKUP_MAX NGRAM_PROMPT_LOOKUP_MIN NUM_SPECULATIVE_TOKENS \
         PORT PORT_HEALTH RAW_OPENAI_OUTPUT REQUEST_TIMEOUT S3_ACCESS_KEY_ID S3_ENDPOINT_URL S3_SECRET_ACCESS_KEY \
         SERVED_MODEL_NAME SPECULATIVE_METHOD SPECULATIVE_MODEL TENSORIZER_URI VLLM_API_KEY \
         VLLM_STARTUP_TIMEOUT WEIGHTLIFT_RUNPOD_MODE WEIGHTLIFT_RUNPOD_OUTPUT",
    ),
    (Unused("vLLM has removed it; use ENABLE_LOG_REQUESTS"), "DISABLE_LOG_REQUESTS"),
    (Unused("vLLM has removed it; use HF_OVERRIDES"), "ROPE_SCALING ROPE_THETA"),
    (
        Unused("vLLM has removed it; use STRUCTURED_OUTPUTS_CONFIG"),
        "GUIDED_DECODING_BACKEND GUIDED_DECODING_DISABLE_ADDITIONAL_PROPERTIES GUIDED_DECODING_DISABLE_ANY_WHITESPACE \
         GUIDED_DECODING_DISABLE_FALLBACK",
    ),
    (Unused("no worker reads it, so it asks callers for no key; use VLLM_API_KEY"), "API_KEY"),
    (Unused("vLLM has removed it; use RUNNER or CONVERT"), "TASK"),
    (Unused("vLLM has removed it; use POOLER_CONFIG"), "OVERRIDE_POOLER_CONFIG"),
    (Unused("vLLM has removed it; use LOGITS_PROCESSORS"), "LOGITS_PROCESSOR_PATTERN"),
    (Unused("vLLM has removed it; use DISTRIBUTED_EXECUTOR_BACKEND"), "WORKER_USE_RAY ENGINE_USE_RAY"),
    (
        Unused("vLLM has removed it; use EPLB_CONFIG"),
        "EPLB_LOG_BALANCEDNESS EPLB_STEP_INTERVAL EPLB_WINDOW_SIZE NUM_REDUNDANT_EXPERTS",
    ),
    (
        Unused("vLLM has removed it; use COMPILATION_CONFIG"),
        "CUDA_GRAPH_SIZES MAX_CONTEXT_LEN_TO_CAPTURE MAX_SEQ_LEN_TO_CAPTURE",
    ),
    (
        Unused("vLLM has removed it; use SPECULATIVE_CONFIG"),
        "NUM_LOOKAHEAD_SLOTS SPECULATIVE_DISABLE_BY_BATCH_SIZE SPECULATIVE_DRAFT_TENSOR_PARALLEL_SIZE \
         SPECULATIVE_MAX_MODEL_LEN SPEC_DECODING_ACCEPTANCE_METHOD TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_ALPHA \
         TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_THRESHOLD",
    ),
    (
        Unused("vLLM has removed it"),
        "CALCULATE_KV_SCALES DEVICE DISABLE_FRONTEND_MULTIPROCESSING DISABLE_MM_PREPROCESSOR_CACHE ENABLE_LORA_BIAS \
         ENABLE_MULTIMODAL_ENCODER_DATA_PARALLEL LONG_LORA_SCALING_FACTORS LORA_EXTRA_VOCAB_SIZE \
         MAX_LONG_PARTIAL_PREFILLS MAX_NUM_PARTIAL_PREFILLS OVERRIDE_ATTENTION_DTYPE PREEMPTION_MODE \
         QUANTIZATION_PARAM_PATH SCHEDULER_DELAY_FACTOR SWAP_SPACE TOKENIZER_POOL_EXTRA_CONFIG TOKENIZER_POOL_SIZE \
         TOKENIZER_POOL_TYPE USE_V2_BLOCK_MANAGER",
    ),
    (
        Unused("vLLM listens on a private socket, behind weightlift"),
        "ENABLE_SSL_REFRESH HOST SSL_CA_CERTS SSL_CERTFILE SSL_CERT_REQS SSL_KEYFILE UDS VLLM_BASE_URL VLLM_PORT",
    ),
];

/// Pairs of an alias and a setting's own name. An alias overrides that name, and any alias earlier in this list.
pub(super) const ALIASES: [(&str, &str); 8] = [
    ("MODEL_NAME", "MODEL"),
    ("MODEL_REVISION", "REVISION"),
    ("TOKENIZER_NAME", "TOKENIZER"),
    ("OPENAI_SERVED_MODEL_NAME_OVERRIDE", "SERVED_MODEL_NAME"),
    ("OPENAI_RESPONSE_ROLE", "RESPONSE_ROLE"),
    ("CUSTOM_CHAT_TEMPLATE", "CHAT_TEMPLATE"),
    ("DEFAULT_MIN_BATCH_SIZE", "MIN_BATCH_SIZE"),
    ("DEFAULT_BATCH_SIZE_GROWTH_FACTOR", "BATCH_SIZE_GROWTH_FACTOR"),
];

pub(super) fn all() -> impl Iterator<Item = (&'static str, VariableKind)> {
    VARIABLES.iter().flat_map(|(kind, names)| names.split(' ').map(move |name| (name, *kind)))
}

pub(super) fn kind_of(name: &str) -> Option<VariableKind> {
    all().find(|(known, _)| *known == name).map(|(_, kind)| kind)
}

pub(super) fn flag_of(name: &str) -> String {
    format!("--{}", name.to_ascii_lowercase().replace('_', "-"))
}

/// The items of a JSON list of strings, or of text that commas or spaces divide.
pub(super) fn items(text: &str) -> Vec<String> {
    let divided = || text.split([',', ' ']).filter(|item| !item.is_empty()).map(String::from).collect();
    serde_json::from_str(text).unwrap_or_else(|_| divided())
}

/// The arguments that pass a setting to vLLM.
pub(super) fn to_args(name: &str, kind: VariableKind, setting: &Setting) -> Result<Vec<String>> {
    let flag = flag_of(name);
    let text = &setting.value;
    let value = match kind {
        Switch | SwitchWithoutNegation if setting.boolean()? => return Ok(vec![flag]),
        Switch => return Ok(vec![format!("--no-{}", &flag[2..])]),
        SwitchWithoutNegation | Internal | Unused(_) => return Ok(Vec::new()),
        List => return Ok([flag].into_iter().chain(items(text)).collect()),
        Length if text.eq_ignore_ascii_case("auto") => "auto".into(),
        Length if text.strip_suffix(['k', 'K', 'm', 'M', 'g', 'G']).is_some_and(|n| n.parse::<f64>().is_ok()) => {
            text.clone()
        }
        Integer | Length => setting.integer()?.to_string(),
        Number => setting.number()?.to_string(),
        Json if name == "LIMIT_MM_PER_PROMPT" && !text.starts_with('{') => limits(setting)?.to_string(),
        Json => setting.json().map(|_| text.clone())?,
        Word => text.to_ascii_lowercase(),
        Text => text.clone(),
    };
    // As a separate argument, a value that starts with `--` would be read as a flag.
    Ok(if value.starts_with("--") { vec![format!("{flag}={value}")] } else { vec![flag, value] })
}

/// Converts the older form of LIMIT_MM_PER_PROMPT, as in `image=1,video=0`, to JSON.
fn limits(setting: &Setting) -> Result<Value> {
    let limit = |pair: &str| {
        let (kind, most) = pair.split_once('=')?;
        Some((kind.trim().to_owned(), Value::from(most.trim().parse::<u32>().ok()?)))
    };
    let found = setting.value.split(',').map(limit).collect::<Option<_>>();
    found.map(Value::Object).ok_or_else(|| setting.invalid("a list of limits", "write it like image=1,video=0"))
}
