"""Builds vLLM's models without an engine, and fills them by its loader and by ours. It runs in vLLM's environment."""

import atexit
import hashlib
import importlib
import json
import os
import pkgutil
import re
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers
from quantised import quantise
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import quantization
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

from weightlift._vllm import coverage, swap
from weightlift._vllm import loader as our_loader

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# vLLM inspects each architecture in a new interpreter, which would take most of the time.
registry._run_in_subprocess = lambda inspect: inspect()
load_general_plugins()
# So would taking vLLM's modules apart at the end of each call.
atexit.register(os._exit, 0)


def _skip_the_choice_of_kernels():
    """Only that needs a GPU. Parameters are made and loaded as they would be there."""
    for found in pkgutil.walk_packages(quantization.__path__, f"{quantization.__name__}."):
        if ".utils." in found.name:
            continue
        try:
            module = importlib.import_module(found.name)
        except ImportError:
            continue
        for name in list(vars(module)):
            if re.fullmatch(r"select_\w+_backend", name):
                setattr(module, name, lambda *_, **__: (MagicMock(), MagicMock()))
            elif re.fullmatch(r"(select|choose|init)_\w*kernel", name):
                setattr(module, name, lambda *_, **__: MagicMock(__name__="kernel"))
        for config in [each for each in vars(module).values() if hasattr(each, "_check_scheme_supported")]:
            config._check_scheme_supported = staticmethod(lambda *_, **__: True)


_skip_the_choice_of_kernels()


def write(folder, kind, quantisation=None, seed=0, **config):
    """A tiny model in which every value is random, as transformers saves it. Returns its tensors' names."""
    torch.manual_seed(seed)
    settings = {name: value for name, value in (SIZES | config).items() if value is not None}
    config = transformers.AutoConfig.for_model(kind, **settings)
    auto = transformers.AutoModel if "bert" in kind else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    if quantisation:
        tensors = _read(folder)
        _rewrite(folder, tensors, quantization_config=quantise(tensors, quantisation))
    return list(_read(folder))


def _read(folder):
    return {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}


def _rewrite(folder, tensors, **config):
    save_file(tensors, Path(folder, "model.safetensors"))
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def add_head(folder, equal):
    """Stores a head in a checkpoint whose config ties it to the embeddings, as some trainers do."""
    tensors = _read(folder)
    _rewrite(folder, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * (1 if equal else 2)})


def edit(folder, without=(), added=None, strip="", **config):
    """`added` maps names to shapes, and `strip` is a prefix to take off the names."""
    tensors = {name.removeprefix(strip): tensor for name, tensor in _read(folder).items() if name not in without}
    _rewrite(folder, tensors | {name: torch.randn(shape).bfloat16() for name, shape in (added or {}).items()}, **config)


def _join_ranks(parallel, place):
    if not torch.distributed.is_initialized():
        init_distributed_environment(parallel.world_size, place[0], f"file://{place[1]}/ranks", place[0], "gloo")
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)


def _load(model, load_format, place, draft, arguments):
    """The digest of each of this rank's tensors, and the bytes that weightlift handed it."""
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128, **arguments}
    if load_format != "weightlift":
        options.pop("model_loader_extra_config", None)
    redundant_experts = options.pop("redundant_experts", 0)
    config = EngineArgs(model=model, load_format=load_format, **options).create_engine_config()
    parallel, taken = config.parallel_config, []
    if redundant_experts:
        # vLLM refuses these arguments on a CPU, but builds and loads the model all the same.
        parallel.enable_eplb, parallel.eplb_config.num_redundant_experts = True, redundant_experts
    our_loader._log_read = lambda _, nbytes: taken.append(nbytes)
    with set_current_vllm_config(config):
        _join_ranks(parallel, place)
        model_config = config.speculative_config.draft_model_config if draft else config.model_config
        loader = get_model_loader(config.load_config)
        with set_default_torch_dtype(model_config.dtype):
            # What nothing fills is then the same for both loaders.
            torch.manual_seed(0)
            torch.use_deterministic_algorithms(True)
            built = loader.create_model(config, model_config)
            torch.use_deterministic_algorithms(False)
            loader.load_weights(built, model_config)
    tensors = [*built.named_parameters(), *built.named_buffers()]
    as_bytes = ((name, each.detach().contiguous().view(-1).view(torch.uint8).numpy()) for name, each in tensors)
    return {name: hashlib.sha256(data).hexdigest() for name, data in as_bytes}, sum(taken)


def refusal_of_stacked_experts(folder, parts):
    """Loads as a model does whose checkpoint stacks every expert's gate in one tensor, and every up in another."""

    def fill(_loader, model, _config, _parts):
        for name, parameter in model.named_parameters():
            for part in parts if name.endswith("w13_weight") else ():
                parameter.weight_loader(parameter, parameter.chunk(2, 1)[0].clone(), name, part, 0)

    our_loader.WeightliftLoader._fill = fill
    with tempfile.TemporaryDirectory() as scratch:
        coverage.raise_if_incomplete = (problems := []).extend
        _load(folder, "weightlift", (0, scratch), False, {})
    return "\n".join(problems)


def _state(model):
    """The digest of each tensor, and of what each layer that has repacked its weights makes of one input."""
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers()])
    for name, layer in model.named_modules():
        if hasattr(layer, "cpu_linear"):
            width = getattr(layer, "input_size_per_partition", None) or layer.weight.shape[-1]
            given = torch.linspace(-1, 1, width, dtype=torch.bfloat16)[None]
            tensors[f"{name}()"] = layer.cpu_linear(given, layer.weight, None)
    as_bytes = ((name, each.detach().contiguous().view(-1).view(torch.uint8).numpy()) for name, each in tensors.items())
    return {name: hashlib.sha256(data).hexdigest() for name, data in as_bytes}


def swap_between(first, *others, **arguments):
    """Why a model that has loaded `first` cannot swap, or else how it differs from a new one after each of `others`.

    Every rank must come to the same.
    """
    outcome, *rest = _on_each_rank(arguments, lambda place: _swap_between(first, others, place, arguments))
    assert rest == [outcome] * len(rest), [outcome, *rest]
    return outcome


def _swap_between(first, others, place, arguments):
    def start(folder):
        options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128, **arguments}
        config = EngineArgs(model=folder, load_format="weightlift", **options).create_engine_config()
        with set_current_vllm_config(config):
            _join_ranks(config.parallel_config, place)
            model = get_model_loader(config.load_config).load_model(config, config.model_config)
        return SimpleNamespace(vllm_config=config, get_model=lambda: model)

    worker = start(first)
    outcomes = []
    for folder in others:
        if obstacle := swap._obstacle(worker):
            return obstacle
        before, expected = _state(worker.get_model()), _state(start(folder).get_model())
        assert before != expected
        swap._swap(worker, {"source": folder}, None)
        found = _state(worker.get_model())
        outcomes.append([name for name in expected.keys() | found.keys() if found.get(name) != expected.get(name)])
    return outcomes


def _compare(folder, source, broken, place, draft, arguments, ours):
    expected, _ = _load(folder, "auto", place, draft, arguments)
    found, taken = _load(source or folder, "weightlift", place, draft, arguments | ours)
    assert found.keys() == expected.keys() and len(set(expected.values())) > 3
    outcome = {"differing": [name for name in expected if found[name] != expected[name]], "taken": taken}
    if broken:
        try:
            _load(broken, "weightlift", place, draft, arguments)
        except Exception as error:
            outcome["refusal"] = f"{getattr(error, 'code', type(error).__name__)}: {error}"
    return outcome


def compare(folder, source=None, broken=None, draft=False, ours=None, **arguments):
    """For each rank: the tensors on which the loaders differ, the bytes taken from `source`, and why `broken` fails."""
    return _on_each_rank(arguments, lambda place: _compare(folder, source, broken, place, draft, arguments, ours or {}))


def _on_each_rank(arguments, work):
    """What `work` returns in a process for each rank. It is given the rank, and a folder in which the ranks meet."""
    ranks = arguments.get("tensor_parallel_size", 1) * arguments.get("pipeline_parallel_size", 1)
    with tempfile.TemporaryDirectory() as scratch:
        children = []
        for rank in range(ranks):
            if not (child := os.fork()):
                # Ranks that differ in this do not set up shared memory.
                os.environ["VLLM_DIST_IDENT"] = str(rank)
                try:
                    outcome = [work((rank, scratch))]
                except BaseException:
                    outcome = traceback.format_exc()
                Path(scratch, str(rank)).write_text(json.dumps(outcome))
                os._exit(0)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)
        outcomes = [json.loads(Path(scratch, str(rank)).read_text()) for rank in range(ranks)]
    assert not (failures := [each for each in outcomes if isinstance(each, str)]), "\n".join(failures)
    return [outcome for (outcome,) in outcomes]
