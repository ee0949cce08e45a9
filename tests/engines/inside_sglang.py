"""What the tests do with SGLang, in its own environment."""

import functools
import hashlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import sglang.srt.models.registry  # noqa: F401
import torch
import transformers
from quantised import quantise
from safetensors.torch import load_file, save_file
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.weight_utils import probe_routed_expert_weight_dtype
from sglang.srt.runtime_context import get_parallel

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 2048}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.1}
ARGUMENTS = {"device": "cpu", "attention_backend": "torch_native", "disable_overlap_schedule": True}
ARGUMENTS |= {"skip_tokenizer_init": True, "max_total_tokens": 256, "context_length": 128, "sleep_on_idle": True}


def write(folder, kind="llama", seed=0, quantisation=None, **config):
    """A small model with random weights, as transformers saves it."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **config})
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if quantisation:
        path = Path(folder, "model.safetensors")
        tensors = {name: each.clone() for name, each in load_file(path).items()}
        settings = {"quantization_config": quantise(tensors, quantisation)}
        save_file(tensors, path)
        (path := Path(folder, "config.json")).write_text(json.dumps(json.loads(path.read_text()) | settings))


def _digest(tensor):
    return hashlib.sha256(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()


def _start(model, notes, stop_after=None, **options):
    """Starts an engine whose ranks write what each of their loads gave, or its traceback, to the folder `notes`."""
    load_model, loads = ModelRunner.load_model, []

    def noting_load(runner):
        note = Path(notes, f"{get_parallel().world_group.rank}-{len(loads)}")
        try:
            load_model(runner)
        except Exception:
            note.with_suffix(".error").write_text(traceback.format_exc())
            raise
        loads.append({name: _digest(each) for name, each in runner.model.named_parameters()})
        note.with_suffix(".json").write_text(json.dumps(loads[-1]))
        if len(loads) == stop_after:
            torch.distributed.barrier(get_parallel().world_group.cpu_group)
            os._exit(0)

    ModelRunner.load_model = noting_load
    # SGLang would spawn its ranks, each of which would import it again.
    multiprocessing.Process._Popen = staticmethod(multiprocessing.get_context("fork").Process._Popen)
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{notes}/ranks"
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
    # This torch is built for CUDA, and SGLang would give a CPU's ranks the NCCL that comes with it.
    os.environ["SGLANG_NCCL_SO_PATH"] = os.devnull
    torch.set_num_threads(1)
    tempfile.tempdir = notes
    # Without a handler of its own, SGLang kills this process when a rank fails.
    try:
        return Engine(model_path=model, custom_sigquit_handler=signal.SIG_IGN, **{**ARGUMENTS, **options})
    except RuntimeError:
        if errors := sorted(Path(notes).glob("*.error")):
            raise RuntimeError(errors[0].read_text()) from None
        if not stop_after or not _loads(notes):
            raise


def _loads(notes):
    return [json.loads(path.read_text()) for path in sorted(Path(notes).glob("*.json"))]


def _greedy(engine, **options):
    """Tokens with their log-probabilities, which show a wrong weight even where the tokens agree."""
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    output = engine.generate(input_ids=[5, 900, 33, 1200, 7], sampling_params=sampling, return_logprob=True, **options)
    return [[token, logprob] for logprob, token, _ in output["meta_info"]["output_token_logprobs"]]


def parameters(model, models=1, **options):
    """A hash of each parameter as it was loaded, for each rank and each of its `models`. No kernel runs."""
    DefaultModelLoader.postprocess_weights = staticmethod(lambda *_: None)
    with tempfile.TemporaryDirectory() as notes:
        _start(model, notes, stop_after=models, **options)
        return _loads(notes)


def _unpinned(make, *arguments, pin_memory=False, **options):
    return make(*arguments, **options)


def generate(model, adapter=None, **options):
    """Each rank's parameters, and the output."""
    # SGLang's adapters ask for pinned memory, which needs a GPU's driver.
    for name in ("tensor", "empty", "zeros") if adapter else ():
        setattr(torch, name, functools.partial(_unpinned, getattr(torch, name)))
        torch.Tensor.pin_memory = lambda tensor: tensor
    with tempfile.TemporaryDirectory() as notes:
        engine = _start(model, notes, lora_paths=adapter and [f"tuned={adapter}"], **options)
        return _loads(notes), _greedy(engine, lora_path=adapter and "tuned")


def update(model, paths, **options):
    """For each path, SGLang's message about an update from there, and the output after it."""
    with tempfile.TemporaryDirectory() as notes:
        engine = _start(model, notes, **options)
        return [[engine.update_weights_from_disk(path)[1], _greedy(engine)] for path in paths]


def resolved(model, **options):
    """The resolved arguments, what SGLang finds in its folder, and whether the loader is imported."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    arguments = ServerArgs(model_path=model, **{**ARGUMENTS, **options})
    arguments.resolve_once()
    arguments.check_server_args()
    names = ("model_path", "served_model_name", "load_format", "model_loader_extra_config")
    values = arguments.resolved_dict()
    return {name: values[name] for name in names} | {
        "bytes": sum(path.stat().st_size for path in Path(values["model_path"]).iterdir()),
        "type_of_experts": probe_routed_expert_weight_dtype(values["model_path"]),
        "loader": "weightlift._sglang.loader" in sys.modules,
    }


def fraction_on_a_gpu(model, free, total, **options):
    """The fraction that a rank under the manager goes on with, if it finds so much of a GPU free."""
    from sglang.srt.runtime_context import get_schedule

    with tempfile.TemporaryDirectory() as notes:
        os.environ.update(_WEIGHTLIFT_REPORTS=f"{notes}/report.sock", _WEIGHTLIFT_FRACTION_OF_WHOLE_GPU="1")
        torch.cuda.mem_get_info = lambda: (free, total)

        def note_fraction(runner):
            Path(notes, "0.json").write_text(
                json.dumps([get_schedule().mem_fraction_static, runner.mem_fraction_static])
            )
            os._exit(0)

        ModelRunner.load_model = note_fraction
        _start(model, notes, stop_after=1, **options)
        return _loads(notes)[0]
