"""The log probabilities of a choice's tokens. OpenVINO GenAI gives only that of each token that was chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..worker.fields import Fields

# JSON has no infinity, and OpenAI gives this in its place.
_LOWEST = -9999.0


@dataclass(frozen=True)
class Token:
    text: str
    offset: int
    """Where it starts in the choice's text."""
    logprob: float | None
    """None for the first token of a prompt, which nothing predicts."""


def are_asked_for(fields: Fields, is_chat: bool) -> bool:
    """A completion gives a number of tokens for each place, where a chat gives a switch."""
    if is_chat:
        return fields.boolean("logprobs")
    # Some clients send false to a completion too.
    return not fields.is_false("logprobs") and fields.number("logprobs", 0, 1, whole=True) is not None


class Scorer:
    """Gives the tokens of one choice their texts and offsets."""

    def __init__(self, tokenizer: Any, previous: Sequence[int]) -> None:
        """`previous` has the token before the first, if any, since a token's text can depend on that."""
        self._tokenizer = tokenizer
        self._previous = list(previous)
        self._offset = 0

    def add(self, ids: Sequence[int], logprobs: Sequence[float]) -> list[Token]:
        tokens = []
        for token, logprob in zip(ids, logprobs, strict=True):
            before = self._decode(self._previous)
            both = self._decode([*self._previous, token])
            text = both[len(before) :] if both.startswith(before) else self._decode([token])
            tokens.append(Token(text, self._offset, max(_LOWEST, logprob) if self._previous else None))
            self._previous = [token]
            self._offset += len(text)
        return tokens

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False)) if ids else ""


def for_chat(tokens: Sequence[Token]) -> dict[str, Any]:
    def bytes_of(text: str) -> list[int] | None:
        """A token that is only a part of a character has lost its bytes."""
        return None if "\ufffd" in text else list(text.encode())

    rows = [{"token": it.text, "logprob": it.logprob, "bytes": bytes_of(it.text), "top_logprobs": []} for it in tokens]
    return {"content": rows}


def for_completion(tokens: Sequence[Token]) -> dict[str, Any]:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [None if token.logprob is None else {token.text: token.logprob} for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }
