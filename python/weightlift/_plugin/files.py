"""Opens the files that an engine itself would load."""

import fnmatch
import re
import string
from dataclasses import dataclass, field, replace
from typing import Any

from .. import _native, _options
from .._checkpoint import Checkpoint, warn
from .._errors import Error, invalid, make_error
from .._records import Shard
from .settings import Origin

# The name of the tensor by which vLLM marks the tensorizer files that it has saved.
MARKER = ".vllm_tensorized_marker"
_INDEX = "model.safetensors.index.json"
_RANK_TEMPLATE = re.compile(r"%0(\d)d(?=[^/]*\.tensors)")
_PIPELINE_PATTERN = "model-pp-{pp_rank}-tp-{tp_rank}-part-{part}.safetensors"


@dataclass(frozen=True)
class Place:
    """A worker's tensor-parallel rank and pipeline stage, with the number of each."""

    rank: int
    ranks: int
    stage: int = 0
    stages: int = 1


@dataclass(frozen=True)
class Files:
    """The checkpoints that make up a model for one worker."""

    checkpoints: list[Checkpoint]
    is_state: bool = False
    """Whether vLLM saved them from a worker in this place, so that they hold its parameters under their own names."""

    def published_version(self) -> str | None:
        """What changes with each push or save to the source. Files for one rank, pushed apart, have none."""
        return None if self.is_state else self.checkpoints[0]._native.published_version()

    def check_version(self, origin: Origin, engine: str) -> None:
        """Raises if the source has been pushed to since the small files were taken from it."""
        if origin.version and self.published_version() not in (None, origin.version):
            message = f"{_options.shown(origin.source)} was replaced after its config and tokenizer had been read"
            raise make_error("changed", message, f"start {engine} again")

    def check_format(self, may_be_pt: bool, engine: str) -> None:
        """Raises if the weights are in a format that the model's class cannot load."""
        name = self.checkpoints[0]._chosen()[0]
        if name.lower().endswith(".gguf") or (name.lower().endswith(".pt") and not may_be_pt):
            message = f"this model's class in {engine} cannot load {name}"
            raise make_error("unsupported", message, "give it as safetensors")

    def names(self) -> set[str]:
        return {name for checkpoint in self.checkpoints for name in checkpoint.tensors}

    def close(self) -> None:
        for checkpoint in self.checkpoints:
            checkpoint.close()


@dataclass(frozen=True)
class Location:
    """A source, with the options to open it with."""

    source: str
    options: dict[str, Any] = field(default_factory=dict)

    def with_options(self, **options: Any) -> "Location":
        """Returns a copy with these options added or replaced."""
        return replace(self, options={**self.options, **options})

    def open(self, file: str | None = None) -> Checkpoint:
        return Checkpoint(self.source, self.options, file)

    def glob(self, pattern: str) -> list[str]:
        """The paths in the source that match `pattern`, each of whose components is matched as `fnmatch` does."""
        paths = [""]
        steps = pattern.split("/")
        for index, step in enumerate(steps, 1):
            is_last = index == len(steps)
            tail = "/" * (index < len(steps))
            if not re.search(r"[*?\[]", step):
                paths = [path + step + tail for path in paths]
                continue
            listed = ((path, _native.names(self.source, path, _options.open_request(self.options))) for path in paths)
            paths = [path + name + tail for path, names in listed for name in fnmatch.filter(names[not is_last], step)]
        return sorted(paths)


def locate(source: str, options: dict[str, Any], revision: str | None, token: Any) -> Location:
    """Makes a `Location`, adding the engine's revision and token if the source is on the Hub."""
    if _options.is_on_hub(source):
        storage = {"token": token} if isinstance(token, str) else {}
        storage |= options.get("storage_options") or {}
        options = {"revision": revision and str(revision), **options, "storage_options": storage}
    return Location(source, options)


def open_model(location: Location, place: Place, pattern: str | None) -> Files:
    """Opens the files for the worker at `place`. `pattern` is the name that `sharded_state` files were saved under."""
    source, is_template = _RANK_TEMPLATE.subn(lambda found: f"{place.rank:0{found[1]}}", location.source)
    location = Location(source, {**location.options, "shard": Shard(place.rank, place.ranks)})
    if pattern:
        return Files(open_matching(location, [_render(pattern, place)]), is_state=True)
    try:
        checkpoint = location.open()
    except Error as error:
        if error.code != "ambiguous":
            raise
        if place.stages > 1 and location.glob(staged := _render(_PIPELINE_PATTERN, place)):
            return Files(open_matching(location, [staged]), is_state=True)
        try:
            checkpoint = location.open(_INDEX)
        except Error as second:
            if second.code != "not_found":
                raise
            raise error from None
        warn([("followed_index", f"{error.message}; following the index, as the engine does")])
    if MARKER in checkpoint.tensors and place.ranks > 1 and not is_template:
        message = f"vLLM saved {checkpoint._chosen()[0]} from a single rank, and {place.ranks} ranks are to load it"
        raise invalid(message, "give the files' template, such as model-rank-%03d.tensors, or use as many ranks")
    return Files([checkpoint], MARKER in checkpoint.tensors or checkpoint._native.is_for_one_rank())


def open_matching(location: Location, patterns: list[str]) -> list[Checkpoint]:
    """Opens each file that matches a pattern, using the first of `patterns` that has a match."""
    for pattern in patterns:
        try:
            if opened := [location.open(path) for path in location.glob(pattern)]:
                return opened
        except Error as error:
            if error.code != "not_found":
                raise
    message = f"{_options.shown(location.source)} has no file that matches {' or '.join(patterns)}"
    raise make_error("no_weights", message, "check that the whole model was copied, and that it suits this many ranks")


def _render(pattern: str, place: Place) -> str:
    """Fills the worker's rank and stage into a file name pattern. `{part}` becomes a wildcard."""
    values = {"rank": place.rank, "tp_rank": place.rank, "pp_rank": place.stage, "part": "*"}
    if unknown := {name for _, name, _, _ in string.Formatter().parse(pattern) if name is not None} - set(values):
        raise invalid(f"`pattern` has the field {{{min(unknown)}}}", f"its fields are {', '.join(values)}")
    return pattern.format(**values)
