"""The models that the real engines serve, and those engines run by themselves."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import urllib.request
from pathlib import Path

import gguf
import openai
import torch
from safetensors.torch import load_file, save_file
from servers import free_port
from support import eventually

ENGINES = Path(__file__).parents[2] / ".engines"
LORA_RANK = 4
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": 49152}
LLAMA |= {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 256}
LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}


def write_gguf(path, fill):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_to_gguf(source, folder):
    """llama.cpp's packages come with no converter."""
    config, tokenizer, settings = (
        json.loads((source / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    def fill(writer):
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(heads["q_proj"])
        writer.add_head_count_kv(heads["k_proj"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
        special = {token["content"] for token in tokenizer["added_tokens"]}
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokens)
        writer.add_token_types([gguf.TokenType.CONTROL if it in special else gguf.TokenType.NORMAL for it in tokens])
        writer.add_token_merges([it if isinstance(it, str) else " ".join(it) for it in tokenizer["model"]["merges"]])
        writer.add_bos_token_id(config["bos_token_id"])
        writer.add_eos_token_id(config["eos_token_id"])
        writer.add_add_bos_token(False)
        writer.add_chat_template(settings["chat_template"])
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        for name, tensor in load_file(source / "model.safetensors").items():
            if count := heads.get(name.split(".")[-2]):
                # Its rotary embedding pairs neighbours, where that of transformers pairs the two halves of a head.
                tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            tensor = tensor.half() if tensor.dim() > 1 else tensor.float()
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())

    write_gguf(folder / "model.gguf", fill)


def write_llama(folder, tokenizer, seed, **config):
    """A tiny Llama of random numbers. Its head is tied, which vLLM's own reload gets wrong on a CPU."""
    shutil.copytree(tokenizer, folder, ignore=shutil.ignore_patterns("model.*", "generation_config.json", ".*"))
    (folder / "config.json").write_text(json.dumps(config := LLAMA | config))
    shapes = {f"self_attn.{name}_proj": (128, 128) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (256, 128), "mlp.up_proj": (256, 128), "mlp.down_proj": (128, 256)}
    shapes |= {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
    shapes = {f"layers.{at}.{name}": shapes[name] for at in range(config["num_hidden_layers"]) for name in shapes}
    shapes |= {"embed_tokens": (config["vocab_size"], 128), "norm": (128,)}
    generator = torch.Generator().manual_seed(seed)
    tensors = {f"model.{name}.weight": torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def copy_with_other_weights(source, folder, layer=0):
    """A version of the model whose text differs, since the output of one layer's MLP is zero."""
    shutil.copytree(source, folder)
    if (folder / "model.gguf").exists():
        tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(folder / "model.gguf", "r+").tensors}
        tensors[f"blk.{layer}.ffn_down.weight"][:] = 0
    else:
        tensors = load_file(source / "model.safetensors")
        tensors[f"model.layers.{layer}.mlp.down_proj.weight"].zero_()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def export_to_openvino(source, folder, task):
    words = [ENGINES / "openvino/bin/optimum-cli", "export", "openvino", "--task", task, "--library", "transformers"]
    subprocess.run([*words, "--model", source, folder], check=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})


def write_lora(source, folder, as_gguf, layers=8):
    """An adapter of random numbers, strong enough to change the text."""
    hidden, generator = (
        json.loads((source / "config.json").read_text())["hidden_size"],
        torch.Generator().manual_seed(0),
    )
    shapes = {"A": (LORA_RANK, hidden), "B": (hidden, LORA_RANK)}
    parts = {(n, side): torch.randn(shapes[side], generator=generator) / 4 for n in range(layers) for side in shapes}

    def fill(writer):
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", LORA_RANK)
        for (layer, side), tensor in parts.items():
            writer.add_tensor(f"blk.{layer}.attn_output.weight.lora_{side.lower()}", tensor.numpy())

    folder.mkdir(parents=True)
    if as_gguf:
        return write_gguf(folder / "adapter.gguf", fill)
    name = "base_model.model.model.layers.{}.self_attn.o_proj.lora_{}.weight"
    save_file({name.format(*key): tensor for key, tensor in parts.items()}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def alone(*words, offline=True, on_start=lambda process: None, patience=500):
    """Runs an engine's own server, and yields a client of it."""
    port, direct = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_up():
        assert process.poll() is None
        with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
            return True

    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": str(int(offline))}
    words = [*words, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, env=os.environ | loopback, start_new_session=True) as process:
        try:
            on_start(process)
            eventually(is_up, patience)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def openvino_alone(code, *args):
    """Runs `code` with OpenVINO GenAI, and returns what it leaves in `result`."""
    code = f"import json, sys, openvino_genai as genai\n{code}\nprint(json.dumps(result))"
    printed = subprocess.check_output([ENGINES / "openvino/bin/python", "-c", code, *args], text=True)
    return json.loads(printed.splitlines()[-1])


def sentence_transformers_alone(code, *args):
    """Runs `code` with sentence-transformers, and returns what it leaves in `result`."""
    code = f"import json, sys, sentence_transformers as st\n{code}\nprint(json.dumps(result))"
    words = [ENGINES / "transformers/bin/python", "-c", code, *args]
    printed = subprocess.check_output(words, text=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    return json.loads(printed.splitlines()[-1])
