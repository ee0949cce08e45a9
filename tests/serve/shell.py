"""Runs the commands that operate a manager, in a pipe or at a terminal."""

import contextlib
import functools
import json
import os
import pty
import select
import signal
import subprocess
import sys

from support import command, eventually

WEIGHTLIFT = [sys.executable, "-m", "weightlift"]


class Shell:
    """Every command gets the manager's address, so that none goes to the default port."""

    def __init__(self, manager):
        self.manager, self.exits = manager, contextlib.ExitStack()

    def environment(self):
        return {**os.environ, "WEIGHTLIFT_URL": self.manager.url, "TERM": "xterm"}

    def run(self, *args, status=0, input=""):
        done = command(*args, env=self.environment(), input=input, timeout=280)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def begin(self, *args):
        """Returns a command that is running, with `out` and `err` to read."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self._start([*WEIGHTLIFT, *args], **streams)
        process.out, process.err = Reader(process.stdout.fileno()), Reader(process.stderr.fileno())
        return process

    def at_terminal(self, *args):
        """Returns a command that is running, with a `screen` to read and a way to `type`."""
        ours, theirs = pty.openpty()
        self.exits.callback(os.close, ours)
        words = ["setsid", "--ctty", *WEIGHTLIFT, *args]
        # A shell makes its background jobs ignore SIGINT, and these tests may be one.
        heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = self._start(words, stdin=theirs, stdout=theirs, stderr=theirs, preexec_fn=heed_ctrl_c)
        os.close(theirs)
        process.screen, process.type = Reader(ours), lambda text: os.write(ours, text.encode())
        return process

    def _start(self, words, **streams):
        process = self.exits.enter_context(subprocess.Popen(words, env=self.environment(), **streams))
        self.exits.callback(process.kill)
        return process


class Reader:
    def __init__(self, descriptor):
        self.descriptor, self.received, self.seen = descriptor, b"", 0

    @property
    def text(self):
        """All that has been printed so far."""
        # A terminal fails to be read once the command has ended.
        with contextlib.suppress(OSError):
            while select.select([self.descriptor], [], [], 0)[0] and (more := os.read(self.descriptor, 1 << 16)):
                self.received += more
        return self.received.decode(errors="replace")

    def expect(self, wanted):
        """Waits for a text that follows the last one expected."""
        try:
            eventually(lambda: wanted in self.text[self.seen :], 200)
        except AssertionError:
            raise AssertionError(f"{wanted!r} is not in {self.text[self.seen :]!r}") from None
        self.seen = self.text.index(wanted, self.seen) + len(wanted)
