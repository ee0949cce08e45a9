"""Many architectures, quantisations and layouts of ranks: our loader leaves each model as vLLM's own does."""

import random
import re
import shutil

import pytest
from big import flip, write_sums
from forks import VLLM, Failed, Forks, program
from quantised import FORMATS
from servers import point_aws_at

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LATENT = {**ROUTED, "first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
MHA = {"num_key_value_heads": None}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_n_groups": 2}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {},
    "mixtral": LOCAL,
    "qwen2": {},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 256},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_next": {**EXPERTS, "layer_types": ["full_attention", "linear_attention"]},
    "deepseek_v2": LATENT,
    "deepseek_v3": {**LATENT, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4": {},
    "glm4_moe": {**ROUTED, "first_k_dense_replace": 1, "head_dim": 64},
    "gpt_oss": LOCAL,
    "llama4_text": {**LOCAL, "num_experts_per_tok": 1, "intermediate_size_mlp": 512},
    "gemma": {},
    "gemma2": {},
    "gemma3_text": {},
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 512},
    "phi": {},
    "phi3": {},
    "phimoe": LOCAL,
    "granite": {},
    "granitemoe": LOCAL,
    "granitemoehybrid": {**LOCAL, **MAMBA, "layer_types": ["attention", "mamba"]},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 0},
    "mamba2": {"num_heads": 8, "head_dim": 64, "n_groups": 2, "state_size": 16},
    "olmo2": {},
    "olmoe": EXPERTS,
    "cohere": {},
    "starcoder2": {},
    "stablelm": {},
    "falcon": {**MHA, "new_decoder_architecture": True, "num_kv_heads": 2},
    "gpt2": MHA,
    "gpt_neox": MHA,
    "gptj": {**MHA, "rotary_dim": 32},
    "bloom": MHA,
    "opt": {**MHA, "ffn_dim": 512},
    "bert": MHA,
    "modernbert": {**MHA, "cls_token_id": 1, "sep_token_id": 2},
}
AT_TWO_RANKS = ["llama", "mixtral", "qwen3_next", "deepseek_v3", "gpt_oss", "llama4_text", "phi3", "mamba2", "gpt2"]
TWO = {"tensor_parallel_size": 2}
LARGER = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 8}
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # With one request at a time, a busy machine sets off no hedged requests, which would count as bytes sent.
    variables = {**VLLM, "HF_HUB_OFFLINE": "1", "WEIGHTLIFT_CONCURRENCY": "1"}
    forks = Forks(program("vllm"), "engines/inside_vllm_loaders.py", home, **variables)
    yield forks
    forks.close()


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    """It is at s3://bucket/model."""
    point_aws_at(monkeypatch, files.url)
    return tmp_path / "bucket/model"


def without(vllm, folder, *names):
    vllm.edit(broken := shutil.copytree(folder, folder.with_name("broken"), dirs_exist_ok=True), without=names)
    return broken


def assert_same_and_refused(outcomes):
    assert [outcome["differing"] for outcome in outcomes] == [[]] * len(outcomes)
    assert any(outcome.get("refusal", "").startswith("mismatch") for outcome in outcomes), outcomes


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def one_of(names, pattern, seed):
    return random.Random(seed).choice([name for name in names if re.search(pattern, name)])


@pytest.mark.parametrize(("kind", "ranks"), [*((k, 1) for k in ARCHITECTURES), *((k, 2) for k in AT_TWO_RANKS)])
def test_each_architecture_loads_the_same_and_is_refused_without_a_weight(vllm, folder, kind, ranks):
    names = vllm.write(folder, kind, **ARCHITECTURES[kind])
    broken = without(vllm, folder, one_of(names, r"(layers?|h)\.1\.", f"{kind}{ranks}"))
    source = "s3://bucket/model" if ranks > 1 else None
    assert_same_and_refused(vllm.compare(folder, source, broken, tensor_parallel_size=ranks))


@pytest.mark.parametrize("quantisation", FORMATS)
@pytest.mark.parametrize(("kind", "ranks"), [("llama", 1), ("qwen3_moe", 2)])
def test_each_quantisation_loads_the_same_and_is_refused_without_a_tensor(vllm, folder, kind, ranks, quantisation):
    if (kind, quantisation) == ("qwen3_moe", "auto-round"):
        pytest.skip("on a CPU, vLLM makes no parameters for AutoRound's experts")
    names = vllm.write(folder, kind, quantisation, head_dim=128, **ARCHITECTURES[kind])
    broken = without(vllm, folder, one_of(names, r"layers\.1\.mlp.*_proj\.(?!g_idx|qzeros|weight_shape)", quantisation))
    assert_same_and_refused(vllm.compare(folder, None, broken, tensor_parallel_size=ranks))


def test_static_scales_that_every_layer_lacks_are_missed(vllm, folder):
    names = vllm.write(folder, "llama", "fp8")
    broken = without(vllm, folder, *(name for name in names if name.endswith("input_scale")))
    assert_same_and_refused(vllm.compare(folder, None, broken))


def test_a_buffer_that_only_some_layers_are_given_is_missed(vllm, folder):
    vllm.write(folder, "gemma4_text", **ARCHITECTURES["gemma4_text"])
    [outcome] = vllm.compare(folder, None, without(vllm, folder, "model.layers.1.layer_scalar"))
    assert not outcome["differing"] and "nothing for 'model.layers.1.layer_scalar'" in outcome["refusal"]


def test_the_gates_of_all_experts_do_not_stand_for_their_up_projections(vllm, folder):
    vllm.write(folder, "mixtral", **ARCHITECTURES["mixtral"])
    assert "lacks" not in vllm.refusal_of_stacked_experts(folder, ["w1", "w3"])
    assert "it lacks expert 0's up" in vllm.refusal_of_stacked_experts(folder, ["w1"])


def write_with_mtp_layer(vllm, folder, layers=2, **sizes):
    vllm.write(folder, "deepseek_v3", **ARCHITECTURES["deepseek_v3"] | sizes, num_hidden_layers=layers + 1)
    hidden = sizes.get("hidden_size", 256)
    added = {f"model.layers.{layers}.{name}.weight": [hidden] for name in ("enorm", "hnorm", "shared_head.norm")}
    added[f"model.layers.{layers}.eh_proj.weight"] = [hidden, 2 * hidden]
    vllm.edit(folder, added=added, num_hidden_layers=layers, num_nextn_predict_layers=1)
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


@pytest.mark.parametrize("hashed", [False, True])
def test_an_mtp_draft_reads_its_own_layer_and_needs_no_head(vllm, folder, files, hashed):
    options = write_with_mtp_layer(vllm, folder, layers=5)
    broken = without(vllm, folder, "model.layers.5.eh_proj.weight")
    if hashed:
        write_sums(folder)
    [outcome] = vllm.compare(folder, "s3://bucket/model", broken, draft=True, **options)
    assert_same_and_refused([outcome])
    assert outcome["taken"] < 0.3 * size(folder) and (hashed or files.bytes_sent < 0.35 * size(folder))


def test_an_eagle_draft_needs_its_layer_but_no_embeddings(vllm, folder):
    vllm.write(folder, "llama")
    vllm.write(draft := folder.with_name("draft"), "llama", num_hidden_layers=1)
    shared = [
        "lm_head.weight",
        "model.embed_tokens.weight",
        "model.norm.weight",
        "model.layers.0.input_layernorm.weight",
    ]
    vllm.edit(draft, without=shared, added={"fc.weight": [256, 512]}, strip="model.")
    options = {"speculative_config": {"method": "eagle", "model": str(draft), "num_speculative_tokens": 1}}
    assert vllm.compare(folder, draft=True, **options)[0]["differing"] == []
    vllm.edit(draft, without=["fc.weight"])
    with pytest.raises(Failed, match=r"nothing for 'model\.fc\.weight'"):
        vllm.compare(folder, draft=True, **options)


def test_a_draft_in_a_store_is_not_looked_for_in_the_models_subfolder(vllm, folder):
    vllm.write(large := folder / "large", "llama")
    vllm.write(draft := folder.with_name("draft"), "llama", num_hidden_layers=1)
    shared = ["lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"]
    without = [*shared, "model.layers.0.input_layernorm.weight"]
    vllm.edit(draft, without=without, added={"fc.weight": [256, 512]}, strip="model.")
    eagle = {"method": "eagle", "num_speculative_tokens": 1}
    options = {"draft": True, "speculative_config": eagle | {"model": str(draft)}}
    ours = {
        "speculative_config": eagle | {"model": "s3://bucket/draft"},
        "model_loader_extra_config": {"subfolder": "large"},
    }
    assert vllm.compare(large, "s3://bucket/model", ours=ours, **options)[0]["differing"] == []


@pytest.mark.parametrize("redundant", [0, 2, 6])
def test_expert_ranks_take_only_their_experts_and_may_have_redundant_ones(vllm, folder, files, redundant):
    vllm.write(folder, "deepseek_v3", **ARCHITECTURES["deepseek_v3"] | {"moe_intermediate_size": 1024})
    broken = without(vllm, folder, "model.layers.1.mlp.experts.3.up_proj.weight")
    experts = {"enable_expert_parallel": True, "redundant_experts": redundant}
    outcomes = vllm.compare(folder, "s3://bucket/model", broken, **experts, **TWO)
    assert_same_and_refused(outcomes)
    assert files.bytes_sent <= 1.1 * size(folder)
    assert redundant or all(outcome["taken"] <= 0.6 * size(folder) for outcome in outcomes)


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("layout", [TWO, {"pipeline_parallel_size": 2}, {**TWO, "pipeline_parallel_size": 2}], ids=str)
def test_the_store_sends_the_model_once_however_ranks_divide_it(vllm, folder, files, layout, hashed):
    vllm.write(folder, "llama", **LARGER)
    if hashed:
        write_sums(folder)
    outcomes = vllm.compare(folder, "s3://bucket/model", **layout)
    assert all(not each["differing"] and each["taken"] <= 1.1 * size(folder) / len(outcomes) for each in outcomes)
    assert 1 <= files.bytes_sent / size(folder) <= 1.1


@pytest.mark.parametrize(("limit", "second_time"), [("6MB", 1.1), ("24MB", 1.1), ("1GB", 0.05)])
def test_the_store_sends_the_model_once_with_a_cache_of_any_size(vllm, folder, files, tmp_path, limit, second_time):
    vllm.write(folder, "llama", **LARGER)
    extra = {"model_loader_extra_config": {"cache_dir": str(tmp_path / "cache"), "cache_limit": limit}}
    for most in (1.1, second_time):
        files.reset()
        assert not any(each["differing"] for each in vllm.compare(folder, "s3://bucket/model", **extra, **TWO))
        assert files.bytes_sent <= most * size(folder)


@pytest.mark.parametrize("source", [None, "s3://bucket/model"])
def test_ranks_that_each_read_a_slice_still_check_the_hash(vllm, folder, source):
    vllm.write(folder, "llama")
    write_sums(folder)
    flip(path := folder / "model.safetensors", path.stat().st_size // 2)
    with pytest.raises(Failed, match="does not match its hash"):
        vllm.compare(folder, source, **TWO)


@pytest.mark.parametrize("source", [None, "s3://bucket/model"])
def test_whole_tensors_are_handed_over_when_asked(vllm, folder, files, source):
    vllm.write(folder, "llama", **LARGER)
    outcomes = vllm.compare(folder, source, model_loader_extra_config={"whole_tensors": True}, **TWO)
    assert all(not each["differing"] and each["taken"] > 0.99 * size(folder) for each in outcomes)
    assert files.bytes_sent <= 1.1 * size(folder)


SWAPPED = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "glm4",
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "phi3",
    "gpt2",
    "mamba2",
]


@pytest.mark.parametrize("kind", SWAPPED)
def test_a_swap_leaves_a_dense_model_as_a_new_one_would_be(vllm, tmp_path, kind):
    # On a CPU with bf16 instructions, vLLM repacks a convolution of the usual width of 4, which rules out a swap.
    config = ARCHITECTURES[kind] | ({"conv_kernel": 3} if kind == "mamba2" else {})
    for seed in range(2):
        vllm.write(tmp_path / str(seed), kind, seed=seed, **config)
    assert vllm.swap_between(tmp_path / "0", tmp_path / "1", tmp_path / "0") == [[], []]


@pytest.mark.parametrize("ranks", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_of_two_ranks_swaps_its_own_share(vllm, tmp_path, ranks):
    for seed in range(2):
        vllm.write(tmp_path / str(seed), "llama", seed=seed, tie_word_embeddings=True)
    assert vllm.swap_between(tmp_path / "0", tmp_path / "1", **{ranks: 2}) == [[]]


def test_a_swap_follows_a_stored_head_that_is_equal_to_the_embeddings_or_not(vllm, tmp_path):
    folders = [tmp_path / str(seed) for seed in range(3)]
    for seed, folder in enumerate(folders):
        vllm.write(folder, "llama", seed=seed, tie_word_embeddings=True)
        vllm.add_head(folder, equal=seed < 2)
    assert vllm.swap_between(*folders, folders[0]) == [[], [], []]


@pytest.mark.parametrize(
    ("kind", "config", "obstacle"),
    [
        ("llama", {"quantisation": "gptq", "head_dim": 128}, "is quantised"),
        ("mixtral", LOCAL, "prepares its weights for a kernel"),
        ("deepseek_v2", {**LATENT, "first_k_dense_replace": 2}, "derives `W_U"),
    ],
)
def test_a_model_with_state_that_a_swap_would_leave_stale_is_refused(vllm, folder, kind, config, obstacle):
    vllm.write(folder, kind, **config)
    assert obstacle in vllm.swap_between(folder, folder)


def test_a_swap_is_refused_a_checkpoint_with_other_tensors(vllm, tmp_path):
    for seed in range(2):
        vllm.write(tmp_path / str(seed), "llama", seed=seed)
    vllm.edit(tmp_path / "1", added={"model.layers.0.self_attn.rotary_emb.inv_freq": [32]})
    with pytest.raises(Failed, match=r"differ in the presence, shape or type of .*inv_freq"):
        vllm.swap_between(tmp_path / "0", tmp_path / "1")
