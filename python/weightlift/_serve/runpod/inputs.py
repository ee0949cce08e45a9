"""Turns each shape of a job's input into a request."""

from dataclasses import dataclass
from typing import Any

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class JobFailed(Exception):
    """Fails the job. The message is sent to the client."""


@dataclass(frozen=True)
class Request:
    """The HTTP request to send to the manager for a job."""

    method: str
    route: str
    body: dict[str, Any] | None
    is_shorthand: bool = False
    """Whether the job gave `prompt` or `messages`, which older workers answered in a shape of their own."""


def _typed(job: dict[str, Any], name: str, kind: type, expected: str) -> Any:
    """Returns a field of the job or None, after checking its type."""
    if (value := job.get(name)) is not None and not isinstance(value, kind):
        raise JobFailed(f"`{name}` is not {expected}")
    return value


def _route(job: dict[str, Any], name: str) -> str:
    # With a slash before it, no route can lead to another host.
    return "/" + str(_typed(job, name, str, "a string") or CHAT).strip().lstrip("/")


def request_for(job: object) -> Request:
    if not isinstance(job, dict):
        raise JobFailed("the job's `input` is not an object")
    if body := _typed(job, "openai_input", dict, "an object"):
        return Request("POST", _route(job, "openai_route"), body)
    if job.get("openai_route"):
        return Request("GET", _route(job, "openai_route"), None)
    if job.get("route"):
        body = _typed(job, "body", dict, "an object")
        method = str(job.get("method") or ("POST" if body else "GET")).upper()
        if method not in ("GET", "POST"):
            raise JobFailed("`method` is neither GET nor POST")
        return Request(method, _route(job, "route"), body if method == "POST" else None)

    messages = job.get("messages")
    prompt = job.get("prompt")
    if messages is None and prompt is None:
        raise JobFailed(
            "the job's `input` has none of `openai_input`, `openai_route`, `route`, `messages` and `prompt`"
        )
    if messages is None and job.get("apply_chat_template"):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    is_stream = _typed(job, "stream", int, "true or false")
    body = {**(_typed(job, "sampling_params", dict, "an object") or {}), "stream": bool(is_stream)}
    if messages is None:
        return Request("POST", COMPLETIONS, {**body, "prompt": prompt}, True)
    return Request("POST", CHAT, {**body, "messages": messages}, True)


def batch_sizes(job: dict[str, Any], min_size: int, growth: float, max_size: int) -> tuple[float, float, float]:
    """The first size, the growth factor and the largest size of a stream's batches: the job's, or else those given."""
    names = ("min_batch_size", "batch_size_growth_factor", "max_batch_size")
    given = [job.get(name) or default for name, default in zip(names, (min_size, growth, max_size), strict=True)]
    if wrong := [name for name, value in zip(names, given, strict=True) if not isinstance(value, int | float)]:
        raise JobFailed(f"`{wrong[0]}` is not a number")
    return given[0], given[1], given[2]
