"""The model loader that SGLang uses for `--load-format weightlift`."""

import concurrent.futures
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import torch
from sglang.srt.configs.load_config import _DEFAULT_LOAD_GROUP, LoadFormat
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_device, get_exec, get_model, get_parallel, get_spec

from .._checkpoint import Checkpoint
from .._deferred.recorder import Weights
from .._distributed.peers import Peers
from .._errors import make_error
from .._plugin.coverage import raise_if_incomplete
from .._plugin.files import Files, Location, Place, locate, open_matching, open_model
from .._plugin.filling import Filler, ModelPart, describe_read, prefer_huge_pages
from .._plugin.settings import Settings, parse_extra_config
from . import FORMAT, other_readers
from .coverage import Coverage

logger = logging.getLogger("sglang.weightlift")

_USUAL_INDEX = "model.safetensors.index.json"
_USE_DEFAULT_LOADER = "use SGLang's default load format for this"


class _OneRank(NamedTuple):
    world_size: int = 1


@dataclasses.dataclass
class _OpenedWeights:
    """Checkpoints that are open and unread. SGLang passes them on as it would an iterator over their tensors."""

    filler: Filler
    model_config: Any
    rename: Callable[[Weights], Any]
    stack: ExitStack

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Serves a caller that picks tensors itself. It may be the only rank to do so, so this rank reads alone."""
        with self.stack:
            yield from self.rename(dataclasses.replace(self.filler, group=_OneRank()).whole_tensors())


class WeightliftLoader(DefaultModelLoader):  # type: ignore[misc]
    """Replaces the default loader's reading, for a first load and for `update_weights_from_disk`."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(dataclasses.replace(load_config, load_format=LoadFormat.AUTO, model_loader_extra_config={}))
        # An update's load config has no options, so they are taken from the server's arguments.
        own_options = parse_extra_config(get_model().model_loader_extra_config).get(FORMAT)
        self._settings = Settings.read(own_options, get_model().download_dir)

    def download_model(self, model_config: Any) -> None:
        """Checks that the weights are there. They are read when they are loaded."""
        open_model(self._locate(model_config.model_path, model_config.revision), Place(0, 1), None).close()

    def load_model(self, *, model_config: Any, device_config: Any) -> Any:
        _refuse_quantising_tools(model_config, self.load_config)
        other_readers.install(WeightliftLoader, self._locate)
        return super().load_model(model_config=model_config, device_config=device_config)

    def _get_all_weights(self, model_config: Any, model: Any) -> _OpenedWeights:
        prefer_huge_pages(model)
        sources = [self.Source.init_new(model_config, model), *getattr(model, "secondary_weights", ())]
        return self._open_all(sources, model_config, is_first_load=True)

    def _get_weights_iterator(self, source: Any, **_: Any) -> _OpenedWeights:
        """Opens the weights for an update, so that most faults are found before the model is written to."""
        return self._open_all([source], source.model_config, is_first_load=False)

    def load_weights_and_postprocess(self, model: Any, weights: Iterable[Any], target_device: Any) -> None:
        if isinstance(weights, _OpenedWeights):
            with weights.stack:
                self._fill_and_check(model, weights, target_device)
        else:
            self.load_weights_only(model, weights, target_device, validate_complete=False)
        self.postprocess_weights(model, target_device)

    def _fill_and_check(self, model: Any, weights: _OpenedWeights, target_device: Any) -> None:
        filler = weights.filler
        first_load = getattr(model, "_weightlift_loaded", None)
        # An update hands the target's checkpoint to the draft too, which may find nothing of its own in it.
        if not self._settings.strict or (first_load is not None and weights.model_config.is_draft_model):
            return self._fill(model, weights, target_device)
        stored = (name for part in filler.parts for name in part.checkpoint.tensors)
        with Coverage(model, weights.model_config, stored) as coverage:
            self._fill(model, weights, target_device)
            loaded, problems = coverage.check(first_load)
        # SGLang rolls a failed update back with another load, for which every rank must have failed.
        if filler.group.world_size > 1:
            gathered = Peers(filler.group.cpu_group, "cpu").all_gather({"problems": problems})
            problems = list(dict.fromkeys(problem for payload in gathered for problem in payload["problems"]))
        raise_if_incomplete(problems)
        if first_load is None:
            model._weightlift_loaded = loaded

    def _fill(self, model: Any, weights: _OpenedWeights, target_device: Any) -> None:
        def load(pairs: Weights) -> None:
            self.load_weights_only(model, weights.rename(pairs), target_device)

        has_draft = bool(get_spec().speculative_algorithm)
        if not _quantises_on_load(model, weights.model_config) and weights.filler.should_plan(model, has_draft):
            with _copying_in_this_thread():
                weights.filler.planned(load)
        else:
            with closing(weights.filler.whole_tensors()) as pairs:
                load(pairs)

    def _open_all(self, sources: list[Any], model_config: Any, is_first_load: bool) -> _OpenedWeights:
        """Opens the sources. If that fails on one rank, it does on all."""
        group = self._ranks_that_load(model_config)
        peers = Peers(group.cpu_group, "cpu") if group.world_size > 1 else None
        layer = self.load_config.draft_model_idx
        parts = []
        with ExitStack() as stack, peers.sharing_failures() if peers else ExitStack():
            for source in sources:
                files = stack.enter_context(closing(self._open(source, is_first_load)))
                # SGLang's rule for unused weights knows nothing of prefixes, or of renumbered draft layers.
                is_unused = source.is_unused_weight if not source.prefix and layer is None else None
                parts += [ModelPart(each, source.prefix, _negated(is_unused)) for each in files.checkpoints]
            if peers:
                peers.all_gather()
            filler = Filler(parts, self._settings, group, _gpu(), _log_read)
            return _OpenedWeights(filler, model_config, self._with_draft_layer, stack.pop_all())

    def _with_draft_layer(self, pairs: Weights) -> Any:
        """Of several MTP layers, keeps the one that this draft is."""
        layer = self.load_config.draft_model_idx
        return pairs if layer is None else self._filter_mtp_weights(pairs, "", layer)

    def _open(self, source: Any, is_first_load: bool) -> Files:
        location = self._locate(source.model_or_path, source.revision)
        if source.model_config and source.model_config.is_draft_model:
            location = location.with_options(extras=location.options.get("extras", True))
        index = source.safetensors_index_file
        if patterns := source.allow_patterns_overrides or (index is None and ["*.safetensors"]):
            return Files(open_matching(location, patterns))
        if index != _USUAL_INDEX:
            return Files(open_matching(location, [index, _USUAL_INDEX, "*.safetensors"]))
        with ExitStack() as stack:
            place = Place(get_parallel().tp_rank, get_parallel().tp_size)
            files = stack.enter_context(closing(open_model(location, place, self._settings.pattern)))
            if files.is_state:
                message = "these files were saved from one rank of an engine, and hold its parameters as they were"
                raise make_error("unsupported", message, "give the model's usual checkpoint")
            files.check_format(source.fall_back_to_pt, "SGLang")
            if is_first_load and (origin := self._settings.folders.get(source.model_or_path)):
                files.check_version(origin, "SGLang")
            stack.pop_all()
        return files

    def _locate(self, path: str, revision: str | None) -> Location:
        """Finds the source and the options for `path`, which may be a folder of small files or its origin."""
        folders = self._settings.folders
        path = next((folder for folder, origin in folders.items() if origin.model == path), path)
        source, options = self._settings.source_of(path)
        return locate(source, options, folders[path].revision if path in folders else revision, None)

    def _ranks_that_load(self, model_config: Any) -> Any:
        group = self.load_config.load_group
        # The ranks of an elastic engine do not all start together.
        if group is None or get_exec().moe.elastic_ep_backend:
            return _OneRank()
        if group is not _DEFAULT_LOAD_GROUP:
            return group
        # Only the last pipeline stage has a draft.
        return get_parallel().tp_group if model_config.is_draft_model else get_parallel().world_group


def _negated(is_unused: Callable[[str], bool] | None) -> Callable[[str], bool]:
    return lambda name: not (is_unused and is_unused(name))


def _gpu() -> int | None:
    return torch.cuda.current_device() if torch.version.cuda and get_device().device == "cuda" else None


def _log_read(checkpoint: Checkpoint, taken: int) -> None:
    logger.info("%s", describe_read(checkpoint, taken))


def _refuse_quantising_tools(model_config: Any, load_config: Any) -> None:
    """Raises where SGLang would have ModelOpt or AutoRound read the model's folder and quantise it."""
    tool = load_config.modelopt_config
    has_workflow = tool.quant or tool.checkpoint_restore_path or tool.checkpoint_save_path or tool.export_path
    is_calibrated = model_config.quantization in ("modelopt", "modelopt_fp8", "modelopt_mixed")
    if has_workflow or model_config.quantization == "auto-round-int8":
        raise make_error("unsupported", "ModelOpt and AutoRound read a model's files themselves", _USE_DEFAULT_LOADER)
    if is_calibrated and not model_config._is_already_quantized():
        raise make_error("unsupported", "ModelOpt must read this model's files to quantise it", _USE_DEFAULT_LOADER)


def _quantises_on_load(model: Any, model_config: Any) -> bool:
    """Whether tensors may go to a quantising kernel as they arrive, which a placeholder cannot."""
    if getattr(getattr(model, "quant_config", None), "is_nvfp4_online", False):
        return True
    return model_config.quantization == "modelopt_fp4" and not model_config._is_already_quantized()


class _InlineExecutor(concurrent.futures.Executor):
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_result(function(*arguments, **options))
        return future


@contextmanager
def _copying_in_this_thread() -> Iterator[None]:
    """DeepSeek's models and some others copy in a pool of threads, and torch would not show those copies to us."""
    pool = concurrent.futures.ThreadPoolExecutor
    vars(concurrent.futures)["ThreadPoolExecutor"] = _InlineExecutor
    try:
        yield
    finally:
        vars(concurrent.futures)["ThreadPoolExecutor"] = pool
