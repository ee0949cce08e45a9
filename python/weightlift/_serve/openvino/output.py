"""Splits a chat answer, as it is generated, into reasoning, content and tool calls."""

from typing import Any

from .text import start_of_possible
from .tools import Tools

Marks = tuple[str, str]

THINK = ("<think>", "</think>")
REASONING_MARKERS = {"qwen3": THINK, "lfm2": THINK, "gemma4": ("<|channel>thought\n", "<channel|>")}


def marks_for(name: str | None, template: str) -> Marks | None:
    """The markers before and after the reasoning: the named parser's, or else those that the chat template has."""
    return (
        REASONING_MARKERS.get(name)
        if name
        else next((marks for marks in REASONING_MARKERS.values() if marks[1] in template), None)
    )


class Splitter:
    """A state machine that splits one choice's text into the fields of its message.

    Each stage is a method, which `add` finds by its name. It consumes its part of the buffered text, and may advance to
    a later stage.
    """

    def __init__(self, prompt: str, marks: Marks | None, tools: Tools | None) -> None:
        self._marks = marks or ("", "")
        self._tools = tools
        self._buffer = ""
        self._reasoning_ended = False
        if tools and tools.forced_schema:
            self._stage = "calls"
        elif marks:
            # Some templates open the reasoning themselves.
            self._stage = "reasoning" if prompt.rstrip().endswith(marks[0].rstrip()) else "opening"
        else:
            self._stage = "answer" if tools else "content"

    def add(self, text: str, is_last: bool) -> dict[str, Any]:
        """Takes more text, and returns what that adds to each field of the message."""
        self._buffer += text
        delta: dict[str, Any] = {}
        for stage in ("opening", "reasoning", "answer", "content", "calls"):
            if self._stage == stage:
                getattr(self, f"_{stage}")(delta, is_last)
        return {name: value for name, value in delta.items() if value}

    def _up_to(self, mark: str, is_last: bool) -> tuple[str, bool]:
        """Consumes the text before `mark`, and returns it with whether `mark` was found.

        Text that may be the start of `mark` stays in the buffer, unless no more will come.
        """
        at = self._buffer.find(mark) if mark else -1
        cut = at if at >= 0 else len(self._buffer) if is_last else start_of_possible(self._buffer, [mark])
        taken = self._buffer[:cut]
        self._buffer = self._buffer[cut:]
        return taken, at >= 0

    def _opening(self, delta: dict[str, Any], is_last: bool) -> None:
        """Waits until it is clear whether the text starts with the marker that opens the reasoning."""
        if (text := self._buffer.lstrip()).startswith(self._marks[0]):
            self._stage = "reasoning"
            self._buffer = text.removeprefix(self._marks[0])
        elif is_last or not self._marks[0].startswith(text):
            self._stage = "answer"

    def _reasoning(self, delta: dict[str, Any], is_last: bool) -> None:
        delta["reasoning_content"], self._reasoning_ended = self._up_to(self._marks[1], is_last)
        if self._reasoning_ended:
            self._stage = "answer"
            self._buffer = self._buffer.removeprefix(self._marks[1])

    def _answer(self, delta: dict[str, Any], is_last: bool) -> None:
        """Decides, from the first text after any reasoning, whether the answer is tool calls with no marker."""
        if (text := self._buffer.lstrip()) or is_last:
            self._stage = "calls" if self._tools and text.startswith(self._tools.form.bare) else "content"
            self._buffer = text if self._reasoning_ended else self._buffer

    def _content(self, delta: dict[str, Any], is_last: bool) -> None:
        delta["content"], has_calls = self._up_to(self._tools.form.mark if self._tools else "", is_last)
        if has_calls:
            self._stage = "calls"

    def _calls(self, delta: dict[str, Any], is_last: bool) -> None:
        """Parses the tool calls once the text is complete. Text that does not parse becomes content."""
        if is_last and self._tools:
            delta["tool_calls"] = self._tools.calls(self._buffer)
            delta["content"] = delta.get("content", "") + ("" if delta["tool_calls"] else self._buffer)
