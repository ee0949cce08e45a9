"""An opened checkpoint."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from . import _cuda, _frameworks, _into, _native, _options
from ._errors import LoadWarning, invalid
from ._options import LoadOptions, Options, ReadOptions, check_names
from ._records import FileInfo, IncompatibleKeys, Report, TensorInfo
from ._requests import ReadRequest, ShardRequest, SliceRequest
from ._slices import Array, TensorSlice

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Checkpoint:
    """One set of weight files, with every header read and checked. `weightlift.open` makes it.

    It may be used from several threads at once, and in a forked child.
    """

    def __init__(
        self,
        source: object,
        options: Mapping[str, object],
        _file: str | None = None,
        _request_fields: Mapping[str, Any] | None = None,
        _may_be_adapter: bool = False,
    ) -> None:
        """`_file` and `_request_fields` are for `OpenRequest`. With `_may_be_adapter`, an adapter needs no warning."""
        check_names(options, Options)
        self._defaults = {name: value for name, value in options.items() if name in LoadOptions.__optional_keys__}
        if isinstance(select := options.get("select"), Iterator):
            self._defaults["select"] = list(select)
        self._source = _options.source_text(source)
        request = replace(_options.open_request(options, _file), **(_request_fields or {}))
        self._opened: _native.Checkpoint | None = _native.open(self._source, request)
        self._last_load = self._opened.reporter()
        warn([(code, text) for code, text in self._opened.warnings() if code != "adapter_only" or not _may_be_adapter])

    @property
    def _native(self) -> _native.Checkpoint:
        if (opened := self._opened) is None:
            raise invalid("the checkpoint is closed", "use it inside its `with` block, or open it again")
        return opened

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Every tensor by name, in file order."""
        return MappingProxyType({row[0]: TensorInfo(*row) for row in self._native.tensors()})

    @property
    def files(self) -> list[FileInfo]:
        """Every file that was considered, with the reason that it was chosen or skipped."""
        return [FileInfo(*row) for row in self._native.files()]

    @cached_property
    def metadata(self) -> Mapping[str, Any]:
        """The metadata in the files' headers. Where they disagree, the first file's value is used."""
        return self._native.metadata()

    @property
    def report(self) -> Report:
        """The statistics of the most recently started load. It can still be read after closing."""
        return self._last_load.report()

    def load(self, **options: Unpack[LoadOptions]) -> dict[str, Any]:
        """Reads the tensors into memory, after checking that they fit."""
        return self._load(options)

    def stream(self, **options: Unpack[LoadOptions]) -> Generator[tuple[str, Any], None, None]:
        """Starts reading, and yields each name and tensor in file order. Closing or dropping it stops the reads."""
        check_names(options, LoadOptions)
        return self._stream(self._begin_load(options), options)

    def __getitem__(self, name: str) -> TensorSlice:
        """The whole tensor of this name, unread. `checkpoint[name][:1024]` reads only those rows."""
        return TensorSlice(self.tensors[name], lambda part: self._load({"select": None, "shard": None}, [part])[name])

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def load_into(self, target: Any, *, strict: bool = True, **options: Unpack[ReadOptions]) -> IncompatibleKeys:
        """Fills a `torch.nn.Module`, or a dict of tensors or arrays, in place, and returns the unmatched names.

        A PEFT model also takes an adapter's file, which fills its active adapter.

        A tensor of a different shape is a `mismatch`, raised before anything is written. With `strict`, so is a name
        that only one side has, unless it is tied to a tensor that is loaded. After any other error the target's
        contents are undefined.
        """
        check_names(options, ReadOptions)
        request = self._begin_load({**options, "dtype": None})
        keys = _into.fill(self._native, self.tensors, target, strict, request)
        raise_warnings(request)
        return keys

    def close(self) -> None:
        """Releases threads, connections and files. Tensors, and streams under way, stay valid."""
        self._opened = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _with_defaults(self, **options: Unpack[LoadOptions]) -> Checkpoint:
        """Returns a copy that shares the open files but has other default options. Both must be closed."""
        other = copy.copy(self)
        other._defaults = {**self._defaults, **options}
        return other

    def _request(self, options: Mapping[str, object]) -> ReadRequest:
        """Builds a read request from `options`, with the checkpoint's defaults for those left out."""
        return _options.read_request({**self._defaults, **options}, lambda: self.tensors)

    def _begin_load(self, options: Mapping[str, object]) -> ReadRequest:
        """Builds a read request with a new reporter, whose statistics `report` shows from now on."""
        request = self._request(options)
        reporter = self._native.reporter()
        request = replace(request, reporter=reporter)
        self._last_load = reporter
        return request

    def _load(self, options: Mapping[str, object], slices: Sequence[SliceRequest] | None = None) -> dict[str, Any]:
        """Reads tensors into host or GPU memory. `slices`, if given, replace `select` and `shard`."""
        check_names(options, LoadOptions)
        convert, gpu = self._output(options)
        request = replace(self._begin_load(options), slices=slices)
        if gpu is None:
            tensors = dict(map(convert, self._native.load(request)))
        else:
            tensors = dict(_cuda.receive(self._native.upload(gpu, True, request), gpu))
        raise_warnings(request)
        return tensors

    def _stream(self, request: ReadRequest, options: Mapping[str, object]) -> Generator[tuple[str, Any], None, None]:
        """Streams the tensors of `request`. Only `framework` and `device` are taken from `options`."""
        convert, gpu = self._output(options)
        if gpu is None:
            buffers = self._native.stream(request)
            return _stream_then_close(request, map(convert, buffers), buffers.close)
        received = _cuda.receive(self._native.upload(gpu, False, request), gpu)
        return _stream_then_close(request, received, received.close)

    def _output(self, options: Mapping[str, object]) -> tuple[_frameworks.Convert, int | None]:
        """Returns the converter from host buffers to the framework's tensors, and the GPU's index or None."""
        options = {**self._defaults, **options}
        return _frameworks.converter(options), _cuda.gpu_of(options)

    def _arrays(self) -> dict[str, Array]:
        """Every tensor, whole, in file order, with the type that it would be loaded as."""
        found = dict(self._native.selected(replace(self._request({"select": None}), shard=ShardRequest(0, 1))))
        return {
            name: Array(name, found[name][0], tuple(found[name][1]), found[name][2], info.shape)
            for name, info in self.tensors.items()
        }

    def _hashed_files(self, **options: object) -> list[str]:
        """The files that a load with these options would compare with a hash."""
        return self._native.hashed_files(self._request(options))

    def _chosen(self) -> list[str]:
        """The names of the files that were chosen to be loaded."""
        return [file.name for file in self.files if file.chosen]

    def _pull_small_files(self, folder: os.PathLike[str]) -> None:
        """Copies the config, the tokenizer and whatever else an engine needs beside the weights."""
        self._native.pull_small_files(os.fspath(folder), self._request({"progress": False, "select": None}))


def warn(records: list[tuple[str, str]]) -> None:
    """Issues a `LoadWarning` for each (code, message), attributed to the nearest caller outside this package."""
    level = 1
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__package__")).partition(".")[0] == __package__:
        level = level + 1
        frame = frame.f_back
    for code, message in records:
        warnings.warn(LoadWarning(message, code), stacklevel=level)


def raise_warnings(request: ReadRequest) -> None:
    """Issues the warnings that the request's reporter has collected."""
    warn(request.reporter.warnings() if request.reporter else [])


def _stream_then_close(
    request: ReadRequest, pairs: Iterator[tuple[str, Any]], close: Callable[[], None]
) -> Generator[tuple[str, Any], None, None]:
    """Yields `pairs` and then issues the load's warnings. Calls `close` however the iteration ends."""
    try:
        yield from pairs
        raise_warnings(request)
    finally:
        # A traceback holds this frame, and would keep the reads going.
        close()
