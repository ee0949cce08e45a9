"""One request's generations, and the reply that is made of them."""

import argparse
import functools
import queue
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..worker.fields import Fields, Refused, unsupported
from . import logprobs
from .batcher import Batcher, Generation, Step
from .grammar import GrammarChecker
from .output import THINK, Marks, Splitter
from .sampling import Sampling, speculates
from .text import Decoder
from .tools import Tools

MAX_CHOICES = 16

Piece = tuple[int, dict[str, Any], str | None]
"""A choice's index, the new text, calls or `logprobs` of its message, and its finish reason if it has ended."""


@dataclass(frozen=True)
class Model:
    """The loaded model, and the state that all requests share."""

    args: argparse.Namespace
    context: int
    tokenizer: Any
    defaults: Any
    """The model's default sampling options, from its generation_config.json."""
    batcher: Batcher
    grammar_checker: GrammarChecker

    @property
    def longest_prompt(self) -> int:
        """The most tokens that a prompt may have.

        If the scheduler may not split a prompt, it must fit in one step, or that step fails for every request.
        """
        splits = self.args.scheduler_config.get("dynamic_split_fuse", True)
        return int(min(self.context - 1, self.context if splits else self.args.max_num_batched_tokens))


@dataclass
class _Reader:
    """Turns one choice's tokens into its part of the reply."""

    decoder: Decoder
    splitter: Splitter
    scorer: logprobs.Scorer
    echo: str
    """The prompt, if it is to be repeated and has not been yet."""
    prompt_tokens_to_come: int
    """How many of the tokens that OpenVINO has yet to give are the prompt's."""


class Answer:
    """Validates one completion request, runs it and builds the reply.

    Each choice is a generation of its own, so that each can stop by itself. `chat` has a chat request's reasoning
    markers and tools, and is None for a plain completion.
    """

    def __init__(
        self,
        model: Model,
        fields: Fields,
        prompts: list[str],
        has_disconnected: Callable[[], bool],
        chat: tuple[Marks | None, Tools | None] | None,
    ) -> None:
        self.model = model
        self.has_disconnected = has_disconnected
        self.is_chat = chat is not None
        marks, tools = chat or (None, None)
        self.is_stream = fields.boolean("stream")
        self.wants_usage = bool(fields.take("stream_options", dict, "an object", {}).get("include_usage"))
        stops = fields.texts("stop")
        keeps_stop = fields.boolean("include_stop_str_in_output")
        copies = fields.number("n", 1, MAX_CHOICES, whole=True) or 1
        self.echoes = not self.is_chat and fields.boolean("echo")
        self.wants_logprobs = logprobs.are_asked_for(fields, self.is_chat)
        self.limit = self._limit(fields)
        # Many models mark their calls and their reasoning with special tokens.
        skips_special_tokens = (
            fields.take("skip_special_tokens", bool, "true or false", True) and not tools and marks in (None, THINK)
        )
        decode = functools.partial(model.tokenizer.decode, skip_special_tokens=skips_special_tokens)
        sampling = Sampling(fields, model.defaults, model.args, tools)
        if sampling.beams > 1 and (self.is_stream or copies > 1):
            raise unsupported("`best_of` together with `stream` or `n`")
        if self.wants_logprobs:
            self._ask_for_logprobs(sampling)
        fields.finish()
        if structure := sampling.options.get("structured_output_config"):
            model.grammar_checker.check(structure)

        self.steps: queue.SimpleQueue[Step | Refused] = queue.SimpleQueue()
        self.generations: list[Generation] = []
        self.readers: list[_Reader] = []
        self.prompt_tokens = self.completion_tokens = 0
        for prompt in prompts:
            ids = model.tokenizer.encode(prompt, add_special_tokens=not self.is_chat).input_ids
            tokens: list[int] = ids.data[0].tolist()
            if not 0 < len(tokens) <= model.longest_prompt:
                message = f"the prompt has {len(tokens)} tokens, and the model takes from 1 to {model.longest_prompt}"
                raise Refused(message, "send a prompt of a length between those")
            self.prompt_tokens += len(tokens)
            for copy in range(copies):
                # With a limit of 0, one token is made and dropped.
                config = sampling.config(min(self.limit or 1, model.context - len(tokens)), copy)
                self.generations.append(Generation(len(self.generations), ids, config, self.steps))
                decoder = Decoder(decode, [] if self.is_chat else tokens[-4:], stops, keeps_stop)
                scorer = logprobs.Scorer(model.tokenizer, [] if config.echo else tokens[-1:])
                splitter = Splitter(prompt, marks, tools)
                self.readers.append(_Reader(decoder, splitter, scorer, prompt * self.echoes, len(tokens) * config.echo))
        kind = "chat.completion" + ".chunk" * self.is_stream if self.is_chat else "text_completion"
        number = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self.head = {"id": number, "object": kind, "created": int(time.time()), "model": model.args.served_model_name}

    def _ask_for_logprobs(self, sampling: Sampling) -> None:
        args = self.model.args
        if sampling.beams > 1 or speculates(args):
            raise unsupported("`logprobs` together with `best_of` or speculative decoding")
        # A prefix that comes from the cache has no logits.
        if self.echoes and args.scheduler_config.get("enable_prefix_caching", args.enable_prefix_caching):
            message = "`echo` with `logprobs` cannot be honoured while prefix caching is on"
            raise Refused(message, "leave one of them out, or turn the model's prefix caching off", "unsupported")
        sampling.options |= {"logprobs": 1, "echo": self.echoes}

    def _limit(self, fields: Fields) -> int:
        """The most tokens to generate: the request's limit or else the default, capped by the server's."""
        args = self.model.args
        server_limit = self.model.args.max_tokens_limit or 1 << 62
        least = 0 if self.echoes else 1
        given = [
            fields.number(name, least, server_limit, whole=True) for name in ("max_completion_tokens", "max_tokens")
        ]
        default = (not self.is_chat and args.default_max_tokens) or server_limit
        requested = next((limit for limit in given if limit is not None), default)
        return int(min(requested, server_limit))

    def _pieces(self) -> Iterator[Piece]:
        """Starts the generations and yields their output. They are cancelled if it ends early or the client leaves."""
        for generation in self.generations:
            self.model.batcher.add(generation)
        try:
            while not all(generation.cancelled for generation in self.generations):
                if self.has_disconnected():
                    raise ConnectionResetError
                try:
                    step = self.steps.get(timeout=0.1)
                except queue.Empty:
                    continue
                if isinstance(step, Refused):
                    raise step
                if not self.generations[step.choice].cancelled and any((piece := self._read(step))[1:]):
                    yield piece
        finally:
            for generation in self.generations:
                generation.cancelled = True

    def _read(self, step: Step) -> Piece:
        """Decodes a step's tokens, and marks its generation as cancelled if it has finished."""
        generation = self.generations[step.choice]
        reader = self.readers[step.choice]
        echoed = min(reader.prompt_tokens_to_come, len(step.tokens))
        reader.prompt_tokens_to_come -= echoed
        new = step.tokens[echoed:] if self.limit else []
        self.completion_tokens += len(new)
        ends = {generation.config.eos_token_id, *generation.config.stop_token_ids} if step.finish == "stop" else ()
        text = reader.decoder.add([token for token in new if token not in ends], step.finish is not None)
        finish = "stop" if reader.decoder.stopped else step.finish if self.limit else "length"
        generation.cancelled = finish is not None
        delta = reader.splitter.add(reader.echo + text, generation.cancelled)
        reader.echo = ""
        if self.wants_logprobs:
            count = echoed + len(new)
            delta["logprobs"] = reader.scorer.add(step.tokens[:count], step.logprobs[:count])
        return step.choice, delta, "tool_calls" if "tool_calls" in delta else finish

    def _choice(
        self, index: int, delta_fields: dict[str, Any], finish: str | None, is_first: bool = True
    ) -> dict[str, Any]:
        """Formats one entry of a reply's `choices`. Only the first chunk of a streamed choice names the role."""
        tokens = delta_fields.pop("logprobs", None)
        scores = None if tokens is None else (logprobs.for_chat if self.is_chat else logprobs.for_completion)(tokens)
        message = {"role": "assistant", "content": "", **delta_fields} if is_first else delta_fields
        if self.is_stream and "tool_calls" in message:
            message["tool_calls"] = [{"index": at, **call} for at, call in enumerate(message["tool_calls"])]
        body = (
            {"delta" if self.is_stream else "message": message}
            if self.is_chat
            else {"text": delta_fields.get("content", "")}
        )
        return {"index": index, **body, "logprobs": scores, "finish_reason": finish}

    def _usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return {**counts, "total_tokens": sum(counts.values())}

    def _chunks(self) -> Iterator[dict[str, Any]]:
        begun = set()
        for index, delta_fields, finish in self._pieces():
            yield {**self.head, "choices": [self._choice(index, delta_fields, finish, index not in begun)]}
            begun.add(index)
        if self.wants_usage:
            yield {**self.head, "choices": [], "usage": self._usage()}

    def reply(self) -> dict[str, Any] | Iterator[dict[str, Any]]:
        """Returns the whole reply, or an iterator over its chunks if the request is for a stream."""
        if self.is_stream:
            return self._chunks()
        messages: list[dict[str, Any]] = [{} for _ in self.generations]
        finishes = {}
        for index, delta_fields, finish in self._pieces():
            message = messages[index]
            finishes[index] = finish
            message |= {name: message[name] + more if name in message else more for name, more in delta_fields.items()}
        choices = [self._choice(index, message, finishes[index]) for index, message in enumerate(messages)]
        return {**self.head, "choices": choices, "usage": self._usage()}
