"""Reads a request's fields. A field that no code reads is refused, so that no option is silently ignored."""

import math
from typing import Any


class Refused(Exception):
    """An error to reply with: an HTTP status, and a body in the form of OpenAI's errors."""

    def __init__(self, message: str, hint: str, code: str = "invalid_argument", status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"code": code, "message": message, "hint": hint, "retryable": False, "type": kind}}


def unsupported(what: str) -> Refused:
    return Refused(f"this model's engine cannot honour {what}", "leave it out, or use another engine", "unsupported")


# Fields that do not affect the answer, and so are ignored.
_IGNORED = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key")
# Unsupported fields, each with the values that are accepted because they ask for the default behaviour.
_NEUTRAL: dict[str, list[Any]] = {
    "echo": [False],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "store": [False],
    "top_logprobs": [0],
}


class Fields:
    """A request's body. Each field is removed as it is read, and `finish` refuses what is left."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._unread = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}

    def take(self, name: str, kinds: type | tuple[type, ...], expected: str, default: Any = None) -> Any:
        """Removes and returns a field, after checking its type. `expected` describes a valid value in the error."""
        value = self._unread.pop(name, default)
        if value is not default and (not isinstance(value, kinds) or isinstance(value, bool) != (kinds is bool)):
            raise Refused(f"`{name}` is not {expected}", f"give {expected}")
        return value

    def boolean(self, name: str) -> bool:
        return bool(self.take(name, bool, "true or false"))

    def is_false(self, name: str) -> bool:
        """Looks at a field, and leaves it unread."""
        return self._unread.get(name) is False

    def number(self, name: str, minimum: float, maximum: float = math.inf, whole: bool = False) -> Any:
        """Takes a number within the bounds, which are inclusive. Returns None if the field is absent."""
        bounds = f"from {minimum} to {maximum}" if maximum < math.inf else f"of at least {minimum}"
        expected = f"a {'whole ' * whole}number {bounds}"
        value = self.take(name, int if whole else (int, float), expected)
        if value is not None and not minimum <= value <= maximum:
            raise Refused(f"`{name}` is {value}", f"give {expected}")
        return value

    def texts(self, name: str) -> list[str]:
        """Takes a string or a list of strings, as a list."""
        value = self.take(name, (str, list), "a string or a list of strings", [])
        texts = [value] if isinstance(value, str) else value
        if not all(isinstance(text, str) for text in texts):
            raise unsupported(f"anything but strings in `{name}`")
        return texts

    def choice(self, name: str, *choices: str) -> str | None:
        """Takes one of these words. Returns None if the field is absent."""
        expected = " or ".join(choices)
        value: str | None = self.take(name, str, expected)
        if value is not None and value not in choices:
            raise Refused(f"`{name}` is none of its choices", f"give {expected}", "unsupported")
        return value

    def finish(self) -> None:
        """Refuses the request if it has an unread field that would affect the answer."""
        for name, value in self._unread.items():
            if not any(value == neutral and type(value) is type(neutral) for neutral in _NEUTRAL.get(name, [])):
                raise unsupported(f"`{name}`")
