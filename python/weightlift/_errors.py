"""The package's exception and warning classes."""

from collections.abc import Sequence
from typing import Any

_MAX_LISTED_LINES = 20


class Error(Exception):
    """What went wrong, and what to do about it.

    `code` is stable. Where a builtin fits it, such as `FileNotFoundError`, the error is one of those too.
    """

    def __init__(self, code: str, message: str, hint: str, retryable: bool = False) -> None:
        super().__init__(f"{message}\nhint: {hint}")
        self.code = code
        self.message = message
        self.hint = hint
        self.retryable = retryable

    def __reduce__(self) -> tuple[Any, ...]:
        return make_error, (self.code, self.message, self.hint, self.retryable), self.__dict__


_CODES_BY_BUILTIN: dict[type[Exception], str] = {
    FileNotFoundError: "not_found no_weights missing_shards",
    PermissionError: "access_denied",
    ConnectionError: "unavailable",
    OSError: "io changed",
    MemoryError: "out_of_memory",
    ValueError: "ambiguous bad_index corrupt duplicate_tensor invalid_argument lfs_pointer mismatch not_a_checkpoint "
    "too_large truncated unsafe_pickle unsupported",
    Exception: "cancelled device peer_failed",
}
# Each code has a class of its name, so that a traceback shows the code to people and to the manager.
_CLASS_BY_CODE: dict[str, type[Error]] = {
    code: type(code.title().replace("_", "") + "Error", (Error, builtin), {})
    for builtin, codes in _CODES_BY_BUILTIN.items()
    for code in codes.split()
}
globals().update({kind.__name__: kind for kind in _CLASS_BY_CODE.values()})


def make_error(code: str, message: str, hint: str, retryable: bool = False) -> Error:
    """Creates an error of the subclass for `code`, or a plain `Error` if the code is unknown."""
    return _CLASS_BY_CODE.get(code, Error)(code, message, hint, retryable)


def invalid(message: str, hint: str) -> Error:
    return make_error("invalid_argument", message, hint)


def listed(heading: str, lines: Sequence[str]) -> str:
    """Formats a heading with indented lines below it. A long list is cut short, with a count of the rest."""
    more = [f"and {len(lines) - _MAX_LISTED_LINES} more"] * (len(lines) > _MAX_LISTED_LINES)
    return "\n  ".join([heading, *lines[:_MAX_LISTED_LINES], *more])


class LoadWarning(UserWarning):
    """A problem that did not stop the load. `code` is stable."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code
