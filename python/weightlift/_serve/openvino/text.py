"""Turns tokens into text as they come."""

from collections.abc import Callable, Sequence


class Decoder:
    """Decodes tokens incrementally. It holds back text that may be half a character or the start of a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], before: Sequence[int], stops: Sequence[str], keeps_stop: bool
    ) -> None:
        """`before` has the prompt's last tokens, since a token's text can depend on the one before it."""
        self._decode = decode
        self._stops = [stop for stop in stops if stop]
        self._window = list(before)
        self._prefix_tokens = len(before)
        self._buffer = ""
        self._prefix = decode(self._window) if before else ""
        self._keeps_stop = keeps_stop
        self.stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        """Takes more tokens, and returns the text that is ready to send. Sets `stopped` at a stop string."""
        self._window += tokens
        text = self._decode(self._window) if self._window else ""
        if is_last or (len(text) > len(self._prefix) and not text.endswith("\ufffd")):
            self._buffer += text[len(self._prefix) :]
            self._window = self._window[self._prefix_tokens :]
            self._prefix_tokens = len(self._window)
            self._prefix = self._decode(self._window) if self._window else ""
        if found := [(at, stop) for stop in self._stops if (at := self._buffer.find(stop)) >= 0]:
            self.stopped = True
            at, stop = min(found)
            return self._buffer[:at] + stop * self._keeps_stop
        cut = len(self._buffer) if is_last else start_of_possible(self._buffer, self._stops)
        ready = self._buffer[:cut]
        self._buffer = self._buffer[cut:]
        return ready


def start_of_possible(text: str, marks: Sequence[str]) -> int:
    """The index of the longest suffix of `text` that is a prefix of one of `marks`, or the length of `text`."""
    return next((at for at in range(len(text)) if any(mark.startswith(text[at:]) for mark in marks)), len(text))
