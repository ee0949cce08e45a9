"""The model loader that vLLM uses for `--load-format weightlift`."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group, get_world_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import file_or_path_exists, is_mistral_model_repo

from .._checkpoint import Checkpoint
from .._deferred.recorder import Weights
from .._errors import make_error
from .._plugin.coverage import raise_if_incomplete
from .._plugin.files import Files, Location, Place, locate, open_matching, open_model
from .._plugin.filling import Filler, ModelPart, describe_read, prefer_huge_pages
from .._plugin.settings import Settings
from . import coverage, lora, state, swap

logger = init_logger("vllm.weightlift")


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
            settings, token = self._settings, model_config.hf_token
            lora.install(lambda source: locate(source, settings.for_other_source(source).options, None, token))
        swap.install()
        model = super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        if built := getattr(model, "_weightlift_built", None):
            built.note_loaded()
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        self.counter_before_loading_weights = time.perf_counter()
        prefer_huge_pages(model)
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
            self._coverage = coverage.Coverage(model, model_config, files.names())
            with self._coverage if self._settings.strict else nullcontext():
                super().load_weights(_ModelProxy(model, lambda: self._fill(model, model_config, parts)), model_config)
            self._coverage = None
            model._weightlift_loaded = (self._locate(model_config).source, files.names())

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
                raise_if_incomplete([f"{name!r} is no longer in it" for name in sorted(set(names) - files.names())])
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
        files.check_version(origin, "vLLM")

    def _parts(self, files: Files, model_config: Any, model: Any, stack: ExitStack) -> list[ModelPart]:
        """The model's own checkpoints, and then those of any other model that it is built from."""
        is_unused = getattr(model, "is_unused_checkpoint_weight", None)
        parts = [ModelPart(checkpoint, "", self._wanted(is_unused)) for checkpoint in files.checkpoints]
        for other in getattr(model, "secondary_weights", ()):
            location = self._locate(model_config, other.model_or_path, other.revision)
            location = location.with_options(subfolder=other.subfolder) if other.subfolder else location
            patterns = other.allow_patterns_overrides
            files = stack.enter_context(
                closing(Files(open_matching(location, patterns) if patterns else [location.open()]))
            )
            files.check_format(other.fall_back_to_pt or bool(patterns), "vLLM")
            is_wanted = self._wanted(getattr(other, "is_unused_weight", None))
            parts += [ModelPart(each, other.prefix, is_wanted) for each in files.checkpoints]
        return parts

    def _fill(self, model: Any, model_config: Any, parts: list[ModelPart]) -> Any:
        """Calls the model's `load_weights`, with placeholders or with whole tensors, and returns its result."""
        self._refuse_torchao()
        filler = Filler(parts, self._settings, _ranks_that_load(model_config), _gpu(), _log_read)
        if filler.should_plan(model, has_draft=bool(get_current_vllm_config().speculative_config)):
            return filler.planned(model.load_weights)
        return model.load_weights(filler.whole_tensors())

    def _whole_tensors(self, parts: list[ModelPart], group: Any) -> Weights:
        self._refuse_torchao()
        yield from Filler(parts, self._settings, group, _gpu(), _log_read).whole_tensors()

    def _wanted(self, is_unused: Callable[[str], bool] | None) -> Callable[[str], bool]:
        return lambda name: not (is_unused and is_unused(name)) and not should_skip_weight(name, self.local_expert_ids)

    def _refuse_torchao(self) -> None:
        if self.load_config.safetensors_load_strategy == "torchao":
            message = "torchao's tensor subclasses cannot be rebuilt by weightlift"
            raise make_error("unsupported", message, "use vLLM's default load format for this checkpoint")

    def _locate(self, model_config: Any, path: str | None = None, revision: str | None = None) -> Location:
        """Finds the source and the options for `path`, which is the model's by default and may be a local stand-in."""
        if path is None:
            path = model_config.model
            revision = model_config.revision
        source, options = self._settings.source_of(path)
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
        files.check_format(getattr(model, "fall_back_to_pt_during_load", True), "vLLM")
        return files


def _gpu() -> int | None:
    return torch.cuda.current_device() if current_platform.is_cuda() else None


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


def _log_read(checkpoint: Checkpoint, taken: int) -> None:
    logger.info("%s", describe_read(checkpoint, taken))


def _has_mistral_config(model_config: Any) -> bool:
    """Whether vLLM chose the config in Mistral's format, which goes with tensors of other names."""
    model = model_config.model
    revision = model_config.revision
    if model_config.config_format != "auto":
        return bool(model_config.config_format == "mistral")
    return os.path.isdir(model) and file_or_path_exists(model, "params.json", revision) and is_mistral_model_repo(model)
