"""Tells the manager how a start is going, for its timeline. Without a manager, this does nothing."""

import contextlib
import json
import os
import socket
from typing import Literal

# The path of a datagram socket. See run/reports.rs.
_VARIABLE = "_WEIGHTLIFT_REPORTS"

Phase = Literal["weights", "compile", "warm_up", "done"]
CacheOutcome = Literal["local", "shared", "miss"]


def has_manager() -> bool:
    return _VARIABLE in os.environ


def private_folder() -> str:
    """A folder that only this user can enter, and that the manager removes when the engine has ended."""
    return os.path.dirname(os.environ[_VARIABLE])


def phase(name: Phase) -> None:
    """Says that this process has left its last phase for this one."""
    _send({"phase": None if name == "done" else name})


def compile_cache(outcome: CacheOutcome) -> None:
    _send({"compile_cache": outcome})


def _send(report: dict[str, str | None]) -> None:
    with contextlib.suppress(KeyError, OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(1)
        sender.sendto(json.dumps([os.getpid(), report]).encode(), os.environ[_VARIABLE])
