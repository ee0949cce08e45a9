"""Clients that keep a server busy while a test does something to it."""

import itertools
import threading
import time
from dataclasses import dataclass

from support import eventually


@dataclass
class Outcome:
    began: float
    seconds: float
    answer: object
    """What the request returned, or the exception that it raised."""


class Traffic:
    """While this is open, each client calls `ask` again and again."""

    def __init__(self, ask, clients=1, pause=0.01):
        self.outcomes, self._stop = [], threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[ask, pause]) for _ in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _run(self, ask, pause):
        while not self._stop.wait(pause):
            began = time.monotonic()
            try:
                answer = ask()
            except Exception as error:
                answer = error
            self.outcomes.append(Outcome(began, time.monotonic() - began, answer))

    def next_answers(self, count=3):
        """Waits for the answers to `count` requests that have yet to be sent."""
        now = time.monotonic()

        def later():
            return [outcome.answer for outcome in list(self.outcomes) if outcome.began > now]

        eventually(lambda: len(later()) >= count, 500)
        return later()[:count]

    def changes(self):
        """The answers in order, without repeats of the one before."""
        return [answer for answer, _ in itertools.groupby(outcome.answer for outcome in self.outcomes)]
