"""/tokenize, with the fields and the reply of OVMS."""

from collections.abc import Callable
from typing import Any

from ..worker.fields import Fields, Refused


def ids_of(tokenizer: Any, text: str, **options: Any) -> list[int]:
    ids: list[int] = tokenizer.encode(text, **options).input_ids.data[0].tolist()
    return ids


def tokenize(
    tokenizer: Any, context: int, adds_by_default: bool, fields: Fields, has_disconnected: Callable[[], bool]
) -> dict[str, Any]:
    """`adds_by_default` says whether special tokens are added for a request that does not say."""
    # vLLM's name for the text is `prompt`.
    if not (texts := fields.texts("text") or fields.texts("prompt")):
        raise Refused("there is no `text`", "give a string or a list of strings")
    options = {"add_special_tokens": fields.take("add_special_tokens", bool, "true or false", adds_by_default)}
    pads = fields.boolean("pad_to_max_length")
    # The bound on padded rows keeps a short request from asking for a huge reply.
    if length := fields.number("max_length", 1, context if pads else (1 << 31) - 1, whole=True):
        options |= {"max_length": length, "truncation": True}
    side = fields.choice("padding_side", "left", "right")
    fields.finish()
    if pads and not length:
        raise Refused("`pad_to_max_length` has no `max_length`", "give one")
    if pads:
        options |= {"pad_to_max_length": True, "padding_side": side}
    rows = []
    for text in texts:
        if has_disconnected():
            raise ConnectionResetError
        rows.append(ids_of(tokenizer, text, **options))
    return {"tokens": rows if len(rows) > 1 else rows[0]}
