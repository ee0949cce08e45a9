"""The keyword options, and their checks."""

import difflib
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict

from . import _native
from ._errors import invalid
from ._records import Shard
from ._requests import OpenRequest, ReadRequest, SaveRequest, ShardRequest

Source = str | os.PathLike[str]
_DTYPES = {"F32": "f32 fp32 float32", "F16": "f16 fp16 float16 half", "BF16": "bf16 bfloat16"}
_OS_TEXT = ("cache_dir", "passphrase")
"""The options that may hold arbitrary bytes, which Python escapes as lone surrogates."""


class SourceOptions(TypedDict, total=False):
    """Which files to open, and how to reach them."""

    revision: str | None
    subfolder: Source | None
    variant: str | None
    format: Literal["safetensors", "mistral", "pytorch", "tensorizer", "gguf"] | None
    extras: bool
    timeout: float | str | None
    cache_dir: Source | None
    cache_limit: int | str | None
    shared_cache: Source | None
    storage_options: Mapping[str, object] | None


class _CommonReadOptions(TypedDict, total=False):
    """The read options other than `shard`, which distributed loads set themselves."""

    select: str | Iterable[str] | Callable[[str], bool] | None
    concurrency: int | None
    memory_limit: int | str | None
    progress: bool | None
    verify: bool | None
    gds: Literal["auto", "on", "off"] | None
    decryption_key: bytes | None
    passphrase: str | bytes | None


class ReadOptions(_CommonReadOptions, total=False):
    """Which tensors to read, and how."""

    shard: Shard | None


class LoadOptions(ReadOptions, total=False):
    """The read options, and the framework, device and type of the tensors that are returned."""

    framework: Literal["torch", "numpy"]
    device: Any
    dtype: Any


class Options(SourceOptions, LoadOptions, total=False):
    """The options of `open`, `load` and `stream`."""


class IntoOptions(SourceOptions, ReadOptions, total=False):
    """The options of `load_into`, whose target decides the framework, the device and the type."""


class DistributedOptions(SourceOptions, _CommonReadOptions, total=False):
    """The options of `weightlift.distributed.load` and `stream`."""

    dtype: Any


class FolderOptions(SourceOptions, total=False):
    """The options of `local_folder`."""

    concurrency: int | None
    memory_limit: int | str | None
    progress: bool | None
    verify: bool | None


class SaveOptions(TypedDict, total=False):
    """The options of `save` and `save_pretrained`."""

    max_shard_size: int | str | None
    files: Mapping[str, str | bytes] | None
    overwrite: bool
    storage_options: Mapping[str, object] | None
    timeout: float | str | None
    concurrency: int | None
    memory_limit: int | str | None
    progress: bool | None


def check_names(options: Mapping[str, object], kind: Any) -> None:
    """Raises for an unknown keyword, as a plain signature would."""
    for name in options.keys() - kind.__optional_keys__:
        close = difflib.get_close_matches(name, kind.__optional_keys__, n=1)
        raise TypeError(f"unexpected keyword argument {name!r}" + "".join(f"; did you mean {c!r}?" for c in close))


def is_unicode(value: object) -> bool:
    """Whether it is a string without the lone surrogates by which Python escapes stray bytes."""
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def _get(options: Mapping[str, object], name: str, kinds: type | tuple[type, ...], expected: str) -> Any:
    """Returns an option's value or None, after checking its type. `expected` describes a valid value in the hint."""
    value = options.get(name)
    if isinstance(value, str) and name not in _OS_TEXT and not is_unicode(value):
        raise invalid(f"{name} is not valid Unicode", f"give {expected}")
    if value is None or (isinstance(value, kinds) and (kinds is bool or not isinstance(value, bool))):
        return value
    raise invalid(f"{name} is of type {type(value).__name__}", f"give {expected}")


def _text(value: object) -> str | None:
    return None if value is None else os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _bounded_int(name: str, value: object, minimum: int, maximum: int) -> int:
    """Returns `value` after checking that it is an integer within the bounds, which are inclusive."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum:
        return int(value)
    raise invalid(f"{name} is {value!r}", f"give a whole number from {minimum} to {maximum}")


def _size(options: Mapping[str, object], name: str) -> str | None:
    return _text(_get(options, name, (numbers.Real, str), "bytes, or a size such as '1GiB'"))


def _concurrency(options: Mapping[str, object]) -> int | None:
    value = options.get("concurrency")
    return None if value is None else _bounded_int("concurrency", value, 1, 1024)


def _timeout(options: Mapping[str, object]) -> str | None:
    return _text(_get(options, "timeout", (numbers.Real, str), "a number of seconds"))


def _storage_options(options: Mapping[str, object]) -> dict[str, str]:
    storage = _get(options, "storage_options", Mapping, "a dict") or {}
    return {str(name): text for name, value in storage.items() if (text := _text(value)) is not None}


def dtype_name(dtype: object) -> str | None:
    """Normalises a torch type, a numpy type or a name to `F32`, `F16` or `BF16`. Raises for any other."""
    if dtype is None:
        return None
    text = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    for name, spellings in _DTYPES.items():
        if text in spellings.split():
            return name
    raise invalid(f"cannot convert to the dtype {dtype!r}", "give float32, float16 or bfloat16")


def _shard(options: Mapping[str, object]) -> ShardRequest | None:
    if (shard := _get(options, "shard", Shard, "a weightlift.Shard")) is None:
        return None
    given = shard.dims or {}
    if not isinstance(given, Mapping) or not all(isinstance(pattern, str) for pattern in given):
        raise invalid("dims does not map names to dimensions", 'write it as {"*.q_proj.weight": 0}')
    dims = [
        (name, dim if dim is None else _bounded_int(f"the dim of {name!r}", dim, -64, 63))
        for name, dim in given.items()
    ]
    return ShardRequest(
        _bounded_int("rank", shard.rank, 0, 1 << 24), _bounded_int("world_size", shard.world_size, 1, 1 << 24), dims
    )


def shown(source: object) -> str:
    """The source as messages may show it, without the credentials that a URL may hold."""
    return _native.without_secrets(source_text(source))


def store_of(source: object) -> str:
    """Text that two sources share if the same storage options are meant for both. It is empty for a local source."""
    return _native.store_of(source_text(source))


def is_on_hub(source: object) -> bool:
    return _native.is_on_hub(source_text(source))


def source_text(source: object) -> str:
    """The source as the string that the native module parses."""
    if isinstance(source, str):
        return source
    if isinstance(source, bytes | os.PathLike):
        # A path object is never a Hub id.
        return os.path.join(os.curdir, os.path.expanduser(os.fsdecode(source)))
    raise invalid(f"the source is of type {type(source).__name__}", "give a path, a URL or a Hub id")


def destination_text(dest: object) -> str:
    """The destination of a save, as the string that the native module parses."""
    if not isinstance(dest, str | bytes | os.PathLike):
        raise invalid(f"the destination is of type {type(dest).__name__}", "give a folder or a URL")
    return source_text(dest)


def open_request(options: Mapping[str, object], file: str | None = None) -> OpenRequest:
    """Validates the options for opening a source. `file` is as in `OpenRequest`."""
    return OpenRequest(
        file=file,
        revision=_get(options, "revision", str, "a string"),
        subfolder=_text(_get(options, "subfolder", (str, os.PathLike), "a string")),
        variant=_get(options, "variant", str, "a string"),
        format=_get(options, "format", str, "a string"),
        extras=bool(_get(options, "extras", bool, "True or False")),
        shard=_shard(options),
        timeout=_timeout(options),
        concurrency=_concurrency(options),
        cache_dir=_text(_get(options, "cache_dir", (str, os.PathLike), "a folder")),
        cache_limit=_size(options, "cache_limit"),
        shared_cache=_text(_get(options, "shared_cache", (str, os.PathLike), "a folder or a URL")),
        storage_options=_storage_options(options),
    )


def read_request(options: Mapping[str, object], all_names: Callable[[], Iterable[str]]) -> ReadRequest:
    """Validates the options for a read.

    `all_names` lists the checkpoint's tensors, and is called only if `select` is a function.
    """
    select = options.get("select")
    patterns: list[Any] | None = None
    names = None
    if callable(select):
        names = [name for name in all_names() if select(name)]
    elif select is not None:
        patterns = list(select) if isinstance(select, Iterable) and not isinstance(select, str) else [select]
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise invalid("select holds something other than text", "give names, globs, or a function of a name")
    key = _get(options, "decryption_key", (bytes, bytearray), "the key as bytes")
    passphrase = _get(options, "passphrase", (str, bytes), "a string")
    if key is not None and passphrase is not None:
        raise invalid("both decryption_key and passphrase are given", "give one of them")
    return ReadRequest(
        patterns=patterns,
        names=names,
        shard=_shard(options),
        dtype=dtype_name(options.get("dtype")),
        concurrency=_concurrency(options),
        memory_limit=_size(options, "memory_limit"),
        progress=_get(options, "progress", bool, "True or False"),
        verify=_get(options, "verify", bool, "True or False"),
        gds=_text(options.get("gds")),
        decryption_key=key,
        passphrase=passphrase.encode("utf-8", "surrogateescape") if isinstance(passphrase, str) else passphrase,
    )


def save_request(options: Mapping[str, object]) -> SaveRequest:
    """Validates the options for a save."""
    files = _get(options, "files", Mapping, "a dict of text or bytes by file name") or {}
    for name, content in files.items():
        if not is_unicode(name) or not (is_unicode(content) or isinstance(content, bytes | bytearray)):
            message = f"files has {name!r}, of type {type(content).__name__}"
            raise invalid(message, "give each file's name as a string, and its content as text or bytes")
    return SaveRequest(
        max_shard_size=_native.shard_size(_size(options, "max_shard_size")),
        files={name: data.encode() if isinstance(data, str) else bytes(data) for name, data in files.items()},
        overwrite=bool(_get(options, "overwrite", bool, "True or False")),
        timeout=_timeout(options),
        concurrency=_concurrency(options),
        memory_limit=_size(options, "memory_limit"),
        progress=_get(options, "progress", bool, "True or False"),
        storage_options=_storage_options(options),
    )


def metadata(given: object) -> dict[str, str]:
    """Validates the metadata of a safetensors file."""
    pairs = dict(_get({"metadata": given}, "metadata", Mapping, "a dict of strings") or {})
    for key, value in pairs.items():
        if not is_unicode(key) or not is_unicode(value):
            message = f"metadata has {key!r}, of type {type(value).__name__}"
            raise invalid(message, "safetensors holds only text there; convert it with `str` or `json.dumps`")
    return pairs
