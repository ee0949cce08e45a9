"""The plugin, in real vLLM, against vLLM's default loader."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
from big import flip, write_sums
from forks import VLLM, Failed, Forks, program
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from servers import free_port

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = {"load_format": "weightlift"}
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    forks = Forks(
        program("vllm"),
        "engines/inside_vllm.py",
        tmp_path_factory.mktemp("home"),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        **VLLM,
    )
    yield forks
    forks.close()


@pytest.fixture(scope="module")
def smol(request):
    files = ["*.json", "*.txt", "model.safetensors"]
    cache = request.config.cache.mkdir("hub")
    return snapshot_download(SMOL, cache_dir=cache, allow_patterns=files, ignore_patterns=["*/*"], token=False)


@pytest.fixture(scope="module")
def llama(vllm, tmp_path_factory):
    """A folder, and the default loader's output from it."""
    vllm.write(folder := tmp_path_factory.mktemp("llama"))
    return folder, vllm.generate(folder)


def merged(folder, copy):
    """Copies a model's config, and returns its tensors."""
    copy.mkdir(exist_ok=True)
    shutil.copy(folder / "config.json", copy)
    return {name: t.clone() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def write_adapter(folder, hidden):
    torch.manual_seed(0)
    folder.mkdir()
    stem = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{stem}.lora_A.weight": torch.randn(8, hidden), f"{stem}.lora_B.weight": torch.randn(hidden, 8)}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def post(url, route, **body):
    request = urllib.request.Request(url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return urllib.request.urlopen(request, timeout=300).read()


def wait_for_models(url, *servers):
    while True:
        assert all(server.poll() is None for server in servers)
        try:
            return json.load(urllib.request.urlopen(url + "/v1/models"))["data"]
        except OSError:
            time.sleep(0.5)


@pytest.mark.smoke
def test_vllm_serve_takes_a_bucket_and_an_adapter_reloads_and_leaves_nothing(smol, minio, tmp_path):
    source, url = minio.upload(smol, "vllm", "smol"), f"http://127.0.0.1:{(port := free_port())}"
    adapter = minio.upload(write_adapter(tmp_path / "adapter", 576), "vllm", "adapter")
    (temporary := tmp_path / "tmp").mkdir()

    def answer(model):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = post(url, "/v1/chat/completions", model=model, messages=question, temperature=0, max_tokens=12)
        return json.loads(reply)["choices"][0]["message"]["content"]

    flags = f"--load-format weightlift --host 127.0.0.1 --port {port} --max-model-len 256 --enforce-eager --enable-lora"
    extra = json.dumps({"concurrency": 16, "memory_limit": -1, "distributed": True})
    arguments = [source, *flags.split(), "--lora-modules", f"odd={adapter}", "--model-loader-extra-config", extra]
    environment = {**os.environ, **VLLM, "VLLM_SERVER_DEV_MODE": "1", "TMPDIR": str(temporary)}
    server = subprocess.Popen([program("vllm", "vllm"), "serve", *arguments], env=environment, start_new_session=True)
    try:
        assert [model["id"] for model in wait_for_models(url, server)] == [source, "odd"]
        assert "Paris" in (first := answer(source)) != answer("odd")
        post(url, "/collective_rpc", method="reload_weights")
        assert answer(source) == first
        sizes = {path.name: path.stat().st_size for path in temporary.glob("weightlift-*/*/*")}
        assert "tokenizer.json" in sizes and sum(sizes.values()) < 10 << 20
        server.terminate()
        server.wait(60)
        assert not list(temporary.glob("weightlift-*"))
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)


def test_a_real_model_gives_the_same_tokens_from_disk_minio_and_the_hub(vllm, smol, minio):
    expected = vllm.generate(smol)
    for source in (smol, minio.upload(smol, "vllm", "smol"), SMOL, f"hf://{SMOL}"):
        assert vllm.generate(source, skip_tokenizer_init=False, **OURS) == expected, source


def test_a_reload_takes_the_new_weights(vllm, llama, bucket):
    shutil.copytree(llama[0], bucket / "first")
    vllm.write(bucket / "second", seed=1)
    outputs = vllm.reload("s3://bucket/first", [None, "s3://bucket/second", "s3://bucket/absent"], **OURS)
    second = vllm.generate(bucket / "second")
    assert outputs[:3] == [llama[1], llama[1], second] and second != llama[1]
    assert "s3://bucket/absent" in outputs[3] and outputs[4] == second


@pytest.mark.parametrize(
    "config",
    [{}, {"kind": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}],
    ids=["llama", "moe"],
)
def test_two_ranks_fetch_each_byte_once(vllm, bucket, files, config):
    vllm.write(folder := bucket / "model", **{**config, "vocab_size": 16384})
    if config:
        write_sums(folder)
    assert vllm.generate("s3://bucket/model", ranks=2, **OURS) == vllm.generate(folder, ranks=2)
    assert 1 <= files.bytes_sent / sum(path.stat().st_size for path in folder.iterdir()) <= 1.1


def test_a_model_and_its_mtp_draft_give_the_same_tokens(vllm, bucket, tmp_path):
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "head_dim": 64}
    vllm.write(tmp_path / "whole", "glm4_moe", num_hidden_layers=3, moe_intermediate_size=256, **experts)
    tensors = merged(tmp_path / "whole", folder := bucket / "model")
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"model.layers.2.{name}.weight"] = torch.ones(512).bfloat16()
    tensors["model.layers.2.eh_proj.weight"] = (torch.randn(512, 1024) / 10).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    draft = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    assert vllm.generate("s3://bucket/model", **draft, **OURS) == vllm.generate(folder, **draft)


def test_two_nodes_need_no_shared_folder(vllm, bucket, files, tmp_path):
    vllm.write(folder := bucket / "model", vocab_size=16384)
    # Ranks on two nodes add up their results in another way than ranks on one. In bfloat16 that can change a token.
    expected = [token for token, _ in vllm.generate(folder, ranks=2, dtype="float32")]
    port, nodes = free_port(), []
    flags = "s3://bucket/model --load-format weightlift --skip-tokenizer-init --enforce-eager --max-model-len 128"
    flags += f" --dtype float32 -tp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    body = {"prompt": [5, 900, 33, 1200, 7], "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    try:
        for rank, role in enumerate([f"--host 127.0.0.1 --port {port}", "--headless"]):
            (temporary := tmp_path / str(rank)).mkdir()
            environment = {**os.environ, **VLLM, "TMPDIR": str(temporary), "VLLM_RPC_BASE_PATH": "/tmp"}
            arguments = [program("vllm", "vllm"), "serve", *f"{flags} --node-rank {rank} {role}".split()]
            nodes.append(subprocess.Popen(arguments, env=environment, start_new_session=True))
        wait_for_models(url := f"http://127.0.0.1:{port}", *nodes)
        reply = json.loads(post(url, "/v1/completions", **body, return_token_ids=True))
        assert reply["choices"][0]["token_ids"] == expected
        assert [len(list(tmp_path.glob(f"{rank}/weightlift-*/*/config.json"))) for rank in range(2)] == [1, 1]
        assert files.bytes_sent <= 1.1 * sum(path.stat().st_size for path in folder.iterdir())
    finally:
        for node in nodes:
            os.killpg(node.pid, signal.SIGKILL)
            node.wait()


def test_a_worker_that_gets_another_nodes_config_makes_its_own_folder(vllm, smol, bucket, tmp_path):
    shutil.copytree(smol, bucket / "model")
    (temporary := tmp_path / "other node").mkdir()
    folder, vocabulary, total = vllm.on_another_node("s3://bucket/model", temporary, **OURS)
    assert folder.startswith(str(temporary)) and vocabulary == 49152
    assert total == float(load_file(bucket / "model/model.safetensors")["model.norm.weight"].float().sum())


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_weights_that_were_pushed_after_the_config_was_read_are_refused(vllm, llama, bucket, tmp_path, where):
    push = [sys.executable, "-m", "weightlift", "push", "--overwrite"]
    subprocess.run([*push, llama[0], folder := bucket / "model"], check=True)
    vllm.write(tuned := tmp_path / "tuned", seed=1)
    source = "s3://bucket/model" if where == "s3" else folder
    with pytest.raises(Failed, match="was replaced after its config"):
        vllm.start_after(source, [*push, str(tuned), str(folder)], skip_tokenizer_init=True, **OURS)


def test_a_wrong_bit_is_refused_by_default(vllm, llama, bucket):
    write_sums(folder := shutil.copytree(llama[0], bucket / "model"))
    flip(shard := min(folder.glob("*.safetensors")), shard.stat().st_size - 9)
    with pytest.raises(Failed, match=f"{shard.name} does not match its hash"):
        vllm.generate("s3://bucket/model", **OURS)


@pytest.mark.parametrize("method", ["compressed-int8", "gptq"])
def test_a_quantised_model_gives_the_same_tokens(vllm, bucket, method):
    if method == "gptq" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("vLLM's kernel for GPTQ on a CPU needs AVX-512")
    vllm.write_quantised(bucket / "model", method)
    assert vllm.generate("s3://bucket/model", **OURS) == vllm.generate(bucket / "model")


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_vllm_saved_itself_gives_the_same_tokens(vllm, bucket, ranks):
    vllm.write(bucket / "model", tie_word_embeddings=True)
    expected = vllm.save(bucket / "model", bucket, ranks=ranks)
    options = {"ranks": ranks, "worker_extension_cls": "keep_weights.KeepWeights", **OURS}
    for source in (bucket / "sharded", "s3://bucket/tensorized" + "/model-rank-%03d.tensors" * (ranks > 1)):
        assert vllm.generate(source, **options) == expected, source


def test_a_head_of_its_own_is_not_tied_away(vllm, llama, bucket):
    config = shutil.copytree(llama[0], bucket / "model") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "tie_word_embeddings": True}))
    assert vllm.generate("s3://bucket/model", **OURS) == llama[1]


@pytest.mark.parametrize(
    ("config", "absent", "named"),
    [
        ({}, "self_attn.k_proj.weight", "the k part of 'model.layers.1.self_attn.qkv_proj.weight'"),
        ({}, "mlp.up_proj.weight", "part 2 of 'model.layers.1.mlp.gate_up_proj.weight'"),
        ({}, "self_attn.o_proj.weight", "nothing for 'model.layers.1.self_attn.o_proj.weight'"),
        ({"kind": "mixtral", "num_local_experts": 4}, "block_sparse_moe.experts.2.w3.weight", "expert 2's up of"),
    ],
)
def test_a_missing_tensor_is_refused_by_name(vllm, tmp_path, config, absent, named):
    vllm.write(tmp_path / "whole", **config)
    tensors = merged(tmp_path / "whole", tmp_path / "model")
    del tensors[f"model.layers.1.{absent}"]
    save_file(tensors, tmp_path / "model/model.safetensors")
    with pytest.raises(Failed, match=named):
        vllm.generate(tmp_path / "model", **OURS)


def test_an_index_is_followed_where_a_single_file_is_whole_too(vllm, llama, bucket):
    tensors = merged(llama[0], shutil.copytree(llama[0], bucket / "model"))
    save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, bucket / "model/model.safetensors")
    assert vllm.generate("s3://bucket/model", **OURS) == llama[1]


def test_the_weights_may_lie_apart_from_the_config_and_download_dir_caches_them(vllm, llama, bucket, files, tmp_path):
    torch.save(merged(llama[0], tmp_path / "small"), bucket / "weights.pt")
    extra = {"source": "s3://bucket/weights.pt", "memory_limit": 0}
    for most in (1.2, 0.01):
        files.reset()
        options = {"model_loader_extra_config": extra, "download_dir": tmp_path / "cache", **OURS}
        assert vllm.generate(tmp_path / "small", **options) == llama[1]
        assert files.bytes_sent < most * (bucket / "weights.pt").stat().st_size


def test_an_adapter_from_a_bucket_equals_its_local_copy(vllm, llama, bucket):
    local = write_adapter(bucket / "adapter", 512)
    plain, remote = vllm.adapt(llama[0], [None, "s3://bucket/adapter"], **OURS)
    assert [remote] == vllm.adapt(llama[0], [local]) != [plain]


def test_a_misspelt_option_or_a_missing_shard_is_named(vllm, llama, bucket):
    with pytest.raises(Failed, match="did you mean 'concurrency'"):
        vllm.generate(llama[0], model_loader_extra_config={"concurency": 4}, **OURS)
    next(shutil.copytree(llama[0], bucket / "model").glob("model-00002-*")).unlink()
    with pytest.raises(Failed, match="model-00002-of"):
        vllm.generate("s3://bucket/model", **OURS)


def test_other_load_formats_are_left_alone(vllm, llama):
    assert vllm.with_default_format(llama[0]) == [str(llama[0]), "", {}]
