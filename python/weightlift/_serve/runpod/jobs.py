"""Answers one job, in the shapes of the current worker or of the older ones."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp

from .inputs import JobFailed, batch_sizes, request_for

Sizes = tuple[float, float, float]


@dataclass(frozen=True)
class Worker:
    """Answers jobs by sending each to the manager at `url`."""

    url: str
    model: str
    max_concurrency: int
    request_timeout: int
    token_output: bool
    raw_openai_output: bool
    max_batch_size: int
    min_batch_size: int
    batch_size_growth_factor: float

    async def answer(self, job: Any) -> AsyncIterator[Any]:
        """Yields the items of the job's output. The SDK fails the job at one that has an `error`."""
        try:
            async for item in self._items(job):
                yield item
            return
        except JobFailed as failure:
            message = str(failure)
        except aiohttp.ClientError as error:
            message = f"the request to the engine broke: {error!r}"
        except asyncio.TimeoutError:
            message = f"there was no whole answer in {self.request_timeout} s; hint: raise REQUEST_TIMEOUT"
        yield {"error": {"message": message, "type": "worker_error", "code": None}}

    async def _items(self, job: Any) -> AsyncIterator[Any]:
        request = request_for(job)
        sizes = batch_sizes(job, self.min_batch_size, self.batch_size_growth_factor, self.max_batch_size)
        body = None if request.body is None else {**request.body, "model": request.body.get("model") or self.model}
        as_tokens = self.token_output and request.is_shorthand
        if body and as_tokens:
            body.setdefault("max_tokens", 100)
            if body["stream"]:
                body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=self.request_timeout)) as session,
            session.request(request.method, self.url + request.route, json=body, allow_redirects=False) as reply,
        ):
            if reply.status >= 300:
                raise JobFailed(f"HTTP {reply.status}: {_cause(await reply.text(errors='replace'))}")
            if reply.content_type != "text/event-stream":
                whole: Any = await (reply.json() if reply.content_type == "application/json" else reply.text())
                yield _tokens([whole]) if as_tokens else whole
            elif self.raw_openai_output and not as_tokens:
                async for text in _events(reply):
                    yield text
            else:
                async for batch in _batches(reply, sizes):
                    yield _tokens(batch) if as_tokens else batch


def _cause(text: str) -> str:
    """The message and the hint in an error's JSON body, or the text itself if it has another form."""
    try:
        error = json.loads(text)["error"]
        return str(error["message"]) + (f"; hint: {error['hint']}" if error.get("hint") else "")
    except (ValueError, LookupError, TypeError):
        return text


async def _events(reply: aiohttp.ClientResponse) -> AsyncIterator[str]:
    """Yields the complete server-sent events that have arrived each time, so that no character is cut in two."""
    buffer = b""
    async for arrived in reply.content.iter_any():
        whole, end, buffer = (buffer + arrived).rpartition(b"\n\n")
        text = (whole + end).decode()
        if failures := [event for event in text.split("\n\n") if event.startswith('data: {"error"')]:
            raise JobFailed(_cause(failures[0].removeprefix("data: ")))
        if text:
            yield text


async def _batches(reply: aiohttp.ClientResponse, sizes: Sizes) -> AsyncIterator[list[Any]]:
    """Yields the parsed chunks in lists of growing size. A chunk with no text does not count towards the size."""
    size, growth, max_size = sizes
    batch = []
    count = 0
    async for text in _events(reply):
        for chunk in (json.loads(event[5:]) for event in text.split("\n\n") if event.startswith("data: {")):
            batch.append(chunk)
            count += any(map(_text, chunk.get("choices", ())))
            if count >= max(1, min(size, max_size)):
                yield batch
                size = min(size * growth, max_size)
                batch = []
                count = 0
    if batch:
        yield batch


def _text(choice: dict[str, Any]) -> str:
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""


def _tokens(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    """Converts OpenAI's chunks or reply to the older workers' output, which lists each choice's pieces of text."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    texts: list[list[str]] = [[] for _ in range(1 + max((choice["index"] for choice in choices), default=0))]
    for choice in choices:
        texts[choice["index"]] += [_text(choice)] * bool(_text(choice) or "delta" not in choice)
    usage: dict[str, int] = next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), {})
    counts = {"input": usage.get("prompt_tokens", 0), "output": usage.get("completion_tokens", 0)}
    return {"choices": [{"tokens": tokens} for tokens in texts], "usage": counts}
