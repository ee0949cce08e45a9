"""What the tests do with vLLM, in its own environment."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import vllm.v1.engine.llm_engine
import vllm.v1.worker.cpu_worker  # noqa: F401
from quantised import quantise
from safetensors.torch import load_file, save_file
from vllm import LLM, EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from weightlift._plugin import small_files

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 2048}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.1}


def write(folder, kind="llama", seed=0, **config):
    """A small model with random weights, as transformers saves it."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **config})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="8MB")


def write_quantised(folder, method):
    """A Llama whose layers are random integers with scales."""
    write(folder)
    tensors = {}
    for path in Path(folder).glob("model*.safetensors*"):
        tensors |= {} if path.suffix == ".json" else {name: t.clone() for name, t in load_file(path).items()}
        path.unlink()
    settings = quantise(tensors, method)
    save_file(tensors, Path(folder, "model.safetensors"))
    config = json.loads(Path(folder, "config.json").read_text())
    config["quantization_config"] = settings
    Path(folder, "config.json").write_text(json.dumps(config))


def _start(model, ranks=1, **options):
    if ranks > 1:
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "|".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
    options = {"skip_tokenizer_init": True, "tensor_parallel_size": ranks, **options}
    return LLM(model, enforce_eager=True, max_model_len=128, enable_prefix_caching=False, **options)


def _greedy(llm, adapter=None):
    """Tokens with their log-probabilities, which show a wrong weight even where the tokens agree."""
    sampling = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True, detokenize=False)
    request = adapter and LoRARequest(adapter, 1 + abs(hash(adapter)) % 10**6, adapter)
    output = llm.generate({"prompt_token_ids": [5, 900, 33, 1200, 7]}, sampling, lora_request=request)[0].outputs[0]
    return [[token, chosen[token].logprob] for token, chosen in zip(output.token_ids, output.logprobs, strict=True)]


def generate(model, **options):
    return _greedy(_start(model, **options))


def reload(model, paths, **options):
    """The output at first, and after reloading from each path, or the error of that reload and the output after it."""
    llm = _start(model, **options)
    outputs = [_greedy(llm)]
    for path in paths:
        try:
            llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        except Exception as error:
            outputs.append(str(error))
        outputs.append(_greedy(llm))
    return outputs


def adapt(model, adapters, **options):
    llm = _start(model, enable_lora=True, **options)
    return [_greedy(llm, adapter) for adapter in adapters]


def save(model, folder, **options):
    """Has vLLM save the model in both of its own ways, and returns its output."""
    from vllm.model_executor.model_loader.tensorizer import TensorizerConfig

    llm = _start(model, worker_extension_cls="keep_weights.KeepWeights", **options)
    for name in ("sharded", "tensorized"):
        Path(folder, name).mkdir(parents=True)
        Path(folder, name, "config.json").write_text(Path(model, "config.json").read_text())
    llm.collective_rpc("save_sharded_state", kwargs={"path": f"{folder}/sharded", "max_size": 3 << 20})
    name = "model-rank-%03d.tensors" if options.get("ranks", 1) > 1 else "model.tensors"
    config = TensorizerConfig(tensorizer_uri=f"{folder}/tensorized/{name}")
    llm.collective_rpc("save_tensorized", kwargs={"config": config.to_serializable()})
    return _greedy(llm)


def on_another_node(model, temporary, **options):
    """Starts a worker as Ray does on another node: from the head's config, where none of the head's folders exist."""
    arguments = EngineArgs(model, enforce_eager=True, max_model_len=128, **options)
    sent = pickle.dumps(arguments.create_engine_config())
    while small_files._live_folders:
        small_files._live_folders.pop().release()
    os.environ["TMPDIR"], tempfile.tempdir = temporary, None
    config = pickle.loads(sent)
    assert not os.path.exists(config.model_config.model)
    worker = UniProcExecutor(config).driver_worker.worker
    tokenizer = transformers.AutoTokenizer.from_pretrained(worker.model_config.tokenizer)
    return worker.model_config.model, tokenizer.vocab_size, float(worker.get_model().model.norm.weight.float().sum())


def start_after(model, command, **options):
    """Runs `command` between the reading of the model's config and the start of its worker."""
    config = EngineArgs(model, enforce_eager=True, max_model_len=128, **options).create_engine_config()
    subprocess.run(command, check=True)
    UniProcExecutor(config)


def with_default_format(model):
    """What the plugin did to a start that did not ask for it."""
    llm = _start(model)
    config = llm.llm_engine.vllm_config
    assert "weightlift._vllm.loader" in sys.modules
    return [config.model_config.model, config.model_config.model_weights, config.load_config.model_loader_extra_config]
