"""The first process of a Python engine. It does the imports while the weights are fetched, then gets its arguments.

The manager gives it a socket as standard input, over which each message is a line of JSON.
"""

import contextlib
import gc
import importlib
import json
import os
import socket
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, cast

import weightlift

from .._compiled.machine import resolve_environment
from . import standby


class Adapter(Protocol):
    """The interface of an engine's adapter, which is the module of this package that is named after the engine."""

    def load(self) -> None:
        """Imports what the engine's own command would."""

    def preload(self) -> None:
        """Prepares a standby: imports what any of the engine's processes would, and makes them start by forking.

        It must not touch a device.
        """

    def check(self, args: list[str]) -> None:
        """Parses the arguments as `run` would, and fails as it would. It reads no weights and listens nowhere."""

    def run(self, args: list[str]) -> None: ...


def import_any(names: Iterable[str]) -> None:
    """Imports each module that can be imported. They only save time later, so a failure is ignored."""
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Keeps the garbage collector away from what is imported meanwhile, then and later.

    Nearly all of that lives as long as the process. A collection would visit it again and again, and would write to
    each object, which copies a standby's shared pages into its children.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _announce(channel: socket.socket) -> None:
    """Tells the manager that the imports are done, and this process's id."""
    channel.sendall(json.dumps({"imported": os.getpid()}).encode() + b"\n")


def _prefetch(adapter: Any, channel: socket.socket) -> None:
    """Calls `prefetch(args)`, which an adapter has if its driver `shares_compile_caches`. It imports no engine."""
    with channel, channel.makefile("rb") as lines:
        if line := lines.readline():
            adapter.prefetch(json.loads(line)["args"])


def _launch(mode: str, engine: str, version: str) -> None:
    """Imports the engine, waits for its arguments and runs it. In `standby` mode, a forked child does the last two."""
    channel = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as devnull:
        os.dup2(devnull.fileno(), 0)
    if version != weightlift.__version__:
        message = f"{sys.executable} has weightlift {weightlift.__version__}, and the manager is {version}"
        raise weightlift.Error("engine_missing", message, f"install weightlift=={version} there")

    resolve_environment()
    adapter = cast(Adapter, importlib.import_module(f"{__package__}.{engine.replace('-', '_')}"))
    if mode == "prefetch":
        return _prefetch(adapter, channel)
    with _without_collections():
        adapter.load()
        if mode == "standby":
            adapter.preload()
    if mode == "standby":
        standby.prepare()
        _announce(channel)
        channel = standby.fork_on_request(channel)
    try:
        with channel, channel.makefile("rb") as lines:
            _announce(channel)
            job = json.loads(lines.readline())
    except (OSError, ValueError):
        return  # The manager cancelled the start.
    if job["folder"]:
        os.chdir(job["folder"])
    os.environ.update(job["env"])
    if job["is_dry_run"]:
        adapter.check(job["args"])
    else:
        adapter.run(job["args"])


def main() -> None:
    try:
        _launch(*sys.argv[1:])
    except weightlift.Error as error:
        sys.exit(f"error[{error.code}]: {error}")
