"""The model loader that vLLM uses for `--load-format weightlift`."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group, get_world_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import file_or_path_exists, is_mistral_model_repo

from .. import _native, _options
from .._checkpoint import Checkpoint
from .._deferred import recorder
from .._deferred.reads import CollectiveReader
from .._errors import make_error
from . import coverage, lora, state, swap, whole_tensors
from .files import Files, Location, Place, locate, open_matching, open_model
from .settings import Settings

Pairs = Generator[tuple[str, torch.Tensor], None, None]

logger = init_logger("vllm.weightlift")

# A single rank skips planning if it has this many tensors or more, and their mean size is at most this many bytes.
_MANY_TENSORS = 1000
_SMALL_MEAN_BYTES = 1 << 20


class _ModelPart(NamedTuple):
    """One of the checkpoints that fill a model."""

    checkpoint: Checkpoint
    prefix: str
    is_unused: Callable[[str], bool] | None


class _ModelProxy:
    """A proxy for the model, given to the default loader, whose `load_weights` calls `fill` instead."""

    def __init__(self, model: Any, fill: Callable[[], Any]) -> None:
        self._model = model
        self._fill = fill

    def load_weights(self, _weights: object) -> Any:
        return self._fill()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class WeightliftLoader(DefaultModelLoader):  # type: ignore[misc]
    """Replaces the default loader's reading, and keeps its choice of experts and its exemptions from checks."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(dataclasses.replace(load_config, model_loader_extra_config={}))
        self._settings = Settings.read(load_config.model_loader_extra_config, load_config.download_dir)
        self._coverage: coverage.Coverage | None = None
        self.enable_weights_track = self._settings.strict

    def download_model(self, model_config: Any) -> None:
        """Checks that the weights are there. They are read when they are loaded."""
        open_model(self._locate(model_config), Place(0, 1), self._settings.pattern).close()

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if vllm_config.lora_config:
            lora.install(lambda source: locate(source, self._settings.for_other_sources(), None, model_config.hf_token))
        swap.install()
        model = super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        if built := getattr(model, "_weightlift_built", None):
            built.note_loaded()
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        self.counter_before_loading_weights = time.perf_counter()
        _prefer_huge_pages(model)
        with closing(files := self._open(model_config, model)), ExitStack() as stack:
            self._check_version(files, model_config, model)
            if built := getattr(model, "_weightlift_built", None):
                built.check_tensors(files)
            elif not files.is_state:
                model._weightlift_built = swap.BuiltModel(model, model_config, files)
            if files.is_state:
                state.load(model, model_config, files.checkpoints, self._settings.strict)
                logger.info(
                    "Loading weights took %.2f seconds", time.perf_counter() - self.counter_before_loading_weights
                )
                return
            parts = self._parts(files, model_config, model, stack)
            self._coverage = coverage.Coverage(model, model_config, _names(files))
            with self._coverage if self._settings.strict else nullcontext():
                super().load_weights(_ModelProxy(model, lambda: self._fill(model, model_config, parts)), model_config)
            self._coverage = None
            model._weightlift_loaded = (self._locate(model_config).source, _names(files))

    def track_weights_loading(self, model: Any, loaded_weights: set[str] | None, **_: Any) -> None:
        if self._coverage:
            self._coverage.check(super().track_weights_loading, loaded_weights)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Returns the tensors for a reload.

        A reload begins by emptying the model, so every check that can be made early is made before this returns.
        """
        if isinstance(model, _ModelProxy):
            return iter(())
        with ExitStack() as stack:
            files = stack.enter_context(closing(self._open(model_config, model)))
            if files.is_state:
                message = "a checkpoint that vLLM saved for each rank cannot be reloaded in place"
                raise make_error("unsupported", message, "reload from the model's usual checkpoint, or restart")
            source, names = getattr(model, "_weightlift_loaded", (None, ()))
            if self._settings.strict and source == self._locate(model_config).source:
                coverage.raise_if_incomplete(
                    [f"{name!r} is no longer in it" for name in sorted(set(names) - _names(files))]
                )
            parts = self._parts(files, model_config, model, stack)
            stack.pop_all()
        # One replica of a data-parallel engine may be reloaded without the others.
        has_replicas = get_world_group().world_size != get_tp_group().world_size * get_pp_group().world_size
        return self._whole_tensors(parts, get_tp_group() if has_replicas else get_world_group())

    def _check_version(self, files: Files, model_config: Any, model: Any) -> None:
        """Raises if the source was pushed to between the reading of its config and the first load of its weights."""
        origin = self._settings.folders.get(model_config.model)
        if not origin or hasattr(model, "_weightlift_loaded") or getattr(model, "allow_patterns_overrides", None):
            return
        if origin.version and files.published_version() not in (None, origin.version):
            message = f"{_options.shown(origin.source)} was replaced after its config and tokenizer had been read"
            raise make_error("changed", message, "start vLLM again")

    def _parts(self, files: Files, model_config: Any, model: Any, stack: ExitStack) -> list[_ModelPart]:
        """The model's own checkpoints, and then those of any other model that it is built from."""
        is_unused = getattr(model, "is_unused_checkpoint_weight", None)
        parts = [_ModelPart(checkpoint, "", is_unused) for checkpoint in files.checkpoints]
        for other in getattr(model, "secondary_weights", ()):
            location = self._locate(model_config, other.model_or_path, other.revision)
            location = location.with_options(subfolder=other.subfolder) if other.subfolder else location
            patterns = other.allow_patterns_overrides
            files = stack.enter_context(
                closing(Files(open_matching(location, patterns) if patterns else [location.open()]))
            )
            _check_format(files, other.fall_back_to_pt or bool(patterns))
            parts += [
                _ModelPart(each, other.prefix, getattr(other, "is_unused_weight", None)) for each in files.checkpoints
            ]
        return parts

    def _fill(self, model: Any, model_config: Any, parts: list[_ModelPart]) -> Any:
        """Calls the model's `load_weights`, with placeholders or with whole tensors, and returns its result."""
        group = _ranks_that_load(model_config)
        if self._settings.whole_tensors or not _should_plan(model, parts, group):
            return model.load_weights(self._whole_tensors(parts, group))
        self._refuse_torchao()
        cpu_group = group.cpu_group if group.world_size > 1 else None
        reader = CollectiveReader([part.checkpoint for part in parts], cpu_group, self._settings.distributed, _gpu())
        sources = (
            (part.prefix + source.array.name, source)
            for part in parts
            for source in reader.sources(part.checkpoint)
            if self._is_wanted(part, source.array.name)
        )
        try:
            loaded = recorder.load(model.load_weights, sources, reader)
        finally:
            whole_tensors.release_buffers(_gpu())
        for part in parts:
            _log_read(part.checkpoint, reader.bytes_taken[part.checkpoint])
        return loaded

    def _whole_tensors(self, parts: list[_ModelPart], group: Any) -> Pairs:
        """Yields every wanted tensor whole, and closes each checkpoint after its last."""
        self._refuse_torchao()
        for part in parts:
            with part.checkpoint:
                checkpoint = part.checkpoint._with_defaults(select=functools.partial(self._is_wanted, part))
            with checkpoint, closing(whole_tensors.stream(checkpoint, self._settings, group, _gpu())) as pairs:
                taken = 0
                for name, tensor in pairs:
                    taken += tensor.nbytes
                    yield part.prefix + name, tensor
                _log_read(checkpoint, taken)

    def _is_wanted(self, part: _ModelPart, name: str) -> bool:
        return not (part.is_unused and part.is_unused(name)) and not should_skip_weight(name, self.local_expert_ids)

    def _refuse_torchao(self) -> None:
        if self.load_config.safetensors_load_strategy == "torchao":
            message = "torchao's tensor subclasses cannot be rebuilt by weightlift"
            raise make_error("unsupported", message, "use vLLM's default load format for this checkpoint")

    def _locate(self, model_config: Any, path: str | None = None, revision: str | None = None) -> Location:
        """Finds the source and the options for `path`, which is the model's by default and may be a local stand-in."""
        settings = self._settings
        if path is None:
            path = model_config.model
            revision = model_config.revision
        # The first folder is the served model's.
        is_served = path == next(iter(settings.folders), path)
        origin = settings.folders.get(path)
        source = origin.source if origin else (is_served and settings.source) or path
        options = settings.options if is_served else settings.for_other_sources()
        if not self.load_config.use_tqdm_on_load and "WEIGHTLIFT_PROGRESS" not in os.environ:
            options = {"progress": False, **options}
        return locate(source, options, revision, model_config.hf_token)

    def _open(self, model_config: Any, model: Any) -> Files:
        """Opens this worker's weight files, in the format that the model and its config call for."""
        location = self._locate(model_config)
        ranks = get_tp_group()
        stages = get_pp_group()
        if patterns := getattr(model, "allow_patterns_overrides", None):
            return Files(open_matching(location, patterns))
        if _has_mistral_config(model_config):
            location = location.with_options(format=location.options.get("format") or "mistral")
        if model_config.runner_type == "draft":
            location = location.with_options(extras=location.options.get("extras", True))
        place = Place(ranks.rank_in_group, ranks.world_size, stages.rank_in_group, stages.world_size)
        files = open_model(location, place, self._settings.pattern)
        _check_format(files, getattr(model, "fall_back_to_pt_during_load", True))
        return files


def _gpu() -> int | None:
    return torch.cuda.current_device() if current_platform.is_cuda() else None


def _prefer_huge_pages(model: Any) -> None:
    """Asks the kernel to back the model's parameters on the host with huge pages.

    Parameters on the host have no pages until they are written, and small pages take longer than the read.
    """
    storages = (each.untyped_storage() for each in model.parameters() if each.device.type == "cpu")
    _native.prefer_huge_pages([(storage.data_ptr(), storage.nbytes()) for storage in storages])


def _ranks_that_load(model_config: Any) -> Any:
    """The group of ranks that load this model together.

    That is every rank, except for a draft model, which only the last pipeline stage has, and an elastic engine, whose
    ranks do not all start together. Those use the tensor-parallel group.
    """
    config = get_current_vllm_config()
    draft = getattr(config.speculative_config, "draft_model_config", None)
    # A method with no model of its own, such as `ngram`, names the target as its draft.
    is_draft = model_config.runner_type == "draft" or (model_config is draft and draft is not config.model_config)
    return get_tp_group() if is_draft or config.parallel_config.enable_elastic_ep else get_world_group()


def _should_plan(model: Any, parts: list[_ModelPart], group: Any) -> bool:
    """Whether to learn first which slices the model takes, rather than to hand it every tensor as that arrives."""
    # Quantising on load makes each layer only when its tensors are there, so nothing can be deferred.
    quantises = torch.tensor(int(any(parameter.is_meta for parameter in model.parameters())), device="cpu")
    if group.world_size > 1:
        # The ranks must all make the same choice, and a pipeline stage may have no such layer.
        torch.distributed.all_reduce(quantises, group=group.cpu_group)
    if quantises:
        return False
    if group.world_size > 1 or get_current_vllm_config().speculative_config:
        return True
    # One rank with no draft takes every byte, so a plan saves only a copy. For small tensors, planning costs more.
    sizes = [info.nbytes for part in parts for info in part.checkpoint.tensors.values()]
    return len(sizes) < _MANY_TENSORS or sum(sizes) > len(sizes) * _SMALL_MEAN_BYTES


def _log_read(checkpoint: Checkpoint, taken: int) -> None:
    total = sum(info.nbytes for info in checkpoint.tensors.values())
    source = _options.shown(checkpoint._source)
    figures = (taken / 1e9, total / 1e9, source, checkpoint.report.limited_by)
    logger.info("weightlift read %.2f of %.2f GB from %s; limited by: %s", *figures)


def _names(files: Files) -> set[str]:
    return {name for checkpoint in files.checkpoints for name in checkpoint.tensors}


def _has_mistral_config(model_config: Any) -> bool:
    """Whether vLLM chose the config in Mistral's format, which goes with tensors of other names."""
    model = model_config.model
    revision = model_config.revision
    if model_config.config_format != "auto":
        return bool(model_config.config_format == "mistral")
    return os.path.isdir(model) and file_or_path_exists(model, "params.json", revision) and is_mistral_model_repo(model)


def _check_format(files: Files, may_be_pt: bool) -> None:
    """Raises if the weights are in a format that the model's class cannot load."""
    name = files.checkpoints[0]._chosen()[0]
    if name.endswith(".gguf") or (name.endswith(".pt") and not may_be_pt):
        raise make_error("unsupported", f"this model's class in vLLM cannot load {name}", "give it as safetensors")
