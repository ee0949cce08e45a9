"""One thread that steps the continuous-batching pipeline for all requests."""

import collections
import contextlib
import itertools
import os
import queue
import threading
import traceback
from dataclasses import dataclass, field
from typing import Any

import openvino_genai as genai

from ..worker.fields import Refused
from ..worker.http import last_line


@dataclass
class Step:
    """The new tokens of one of a request's choices, and its finish reason if it has ended."""

    choice: int
    tokens: list[int]
    logprobs: list[float]
    finish: str | None


@dataclass
class Generation:
    """One choice of a request. The batcher puts its output in `steps`, until it ends or `cancelled` is set."""

    choice: int
    prompt: Any
    config: Any
    steps: "queue.SimpleQueue[Step | Refused]"
    cancelled: bool = False
    handle: Any = field(default=None, init=False)


class Batcher:
    """Owns the pipeline, and steps it on a thread of its own. Any thread may call `add`."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._ids = itertools.count()
        self._new: queue.SimpleQueue[Generation] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, generation: Generation) -> None:
        self._new.put(generation)

    def _run(self) -> None:
        running: list[Generation] = []
        waiting: collections.deque[Generation] = collections.deque()
        logged_cache_size = 0
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    while True:
                        waiting.append(self._new.get(block=not waiting and not running and self._is_empty()))
                # OpenVINO reads a prompt's log probabilities from the wrong logits unless it is first in its batch.
                while waiting and (waiting[0].cancelled or not waiting[0].config.echo or self._is_empty()):
                    running += self._admit(waiting.popleft())
                if not running and self._is_empty():
                    continue
                self._pipeline.step()
                # A cache that grows on demand is reported each time that it has doubled.
                if (size := self._pipeline.get_metrics().cache_size_in_bytes) > 2 * logged_cache_size:
                    print(f"the KV cache has {(logged_cache_size := size) / 2**20:.0f} MiB")
                running = [generation for generation in running if self._deliver(generation)]
        except BaseException:
            # The pipeline cannot be used after a failed step. The manager reads this, and starts another worker.
            traceback.print_exc()
            os._exit(1)

    def _is_empty(self) -> bool:
        return not self._pipeline.has_non_finished_requests()

    def _admit(self, generation: Generation) -> list[Generation]:
        """Adds the generation to the pipeline and returns it in a list, which is empty if it is not to run."""
        if generation.cancelled:
            return []
        try:
            generation.handle = self._pipeline.add_request(next(self._ids), generation.prompt, generation.config)
        except RuntimeError as error:
            generation.steps.put(Refused(f"OpenVINO refuses the request: {last_line(error)}", "correct that option"))
            return []
        return [generation]

    def _deliver(self, generation: Generation) -> bool:
        """Passes the generation's new tokens to its request, and returns whether it is still running."""
        handle = generation.handle
        finish = None
        if generation.cancelled:
            handle.cancel()
            return False
        tokens = []
        logprobs = []
        while handle.can_read():
            # Beam search gives all its beams at the end.
            for output in sorted(handle.read().values(), key=lambda output: -output.score)[:1]:
                tokens += output.generated_ids
                logprobs += output.generated_log_probs
                finish = {"STOP": "stop", "LENGTH": "length"}.get(output.finish_reason.name, finish)
        status = handle.get_status()
        if status == genai.GenerationStatus.IGNORED:
            hint = "send a shorter request, or raise --cache-size"
            generation.steps.put(Refused("the request does not fit in the KV cache", hint, "out_of_memory"))
            return False
        if status != genai.GenerationStatus.RUNNING:
            finish = finish or "stop"
        if tokens or finish:
            generation.steps.put(Step(generation.choice, tokens, logprobs, finish))
        return finish is None
