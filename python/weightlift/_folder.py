"""Private folders for a model's small files, which engines must be given as paths."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import weakref
from pathlib import Path

from . import _native
from ._checkpoint import Checkpoint
from ._errors import Error


def small_files_in_cache(checkpoint: Checkpoint) -> _native.CacheFolder | None:
    """Puts the config, the tokenizer and the like in a folder of the node cache, and repairs any that are damaged.

    The folder is safe from eviction while the result lives. Returns None if the cache does not keep this
    checkpoint's weights, or the files cannot be written to it.
    """
    if (folder := _native.CacheFolder.of(checkpoint._native)) is None:
        return None
    try:
        checkpoint._pull_small_files(folder.path)
    except Error as error:
        if error.code in ("io", "access_denied"):
            return None
        raise
    return folder


class PrivateFolder:
    """A temporary folder that only this user can read, and that is removed with the last object that holds it.

    Its path is derived from `key`, since vLLM's own compile cache is keyed by the model's path. Processes that give the
    same key share it. A folder left by a killed process is removed when the next one is made.

    `name`, if given, is the last part of its path.
    """

    def __init__(self, key: str, name: str = "") -> None:
        digest = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
        while (held := _lock_shared(_parent() / f"{digest}.lock")) is None:
            pass
        lock, descriptor = held
        self.path = lock.with_suffix("") / name
        self.path.mkdir(parents=True, exist_ok=True)
        self._finalizer = weakref.finalize(self, _release, lock, descriptor, os.getpid())
        _remove_unused(lock.parent)

    def release(self) -> None:
        """Gives the folder up now. Whatever holds this method, to call it later, keeps the folder until then."""
        self._finalizer()


def _parent() -> Path:
    """Creates this user's parent folder. Falls back to a new temporary folder if the usual one is not private."""
    parent = Path(tempfile.gettempdir(), f"weightlift-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        parent.mkdir(0o700)
    try:
        found = parent.lstat()
    except FileNotFoundError:
        return parent
    is_private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077
    return parent if is_private else Path(tempfile.mkdtemp(prefix="weightlift-"))


def _lock_shared(lock: Path) -> tuple[Path, int] | None:
    """Takes a shared lock on the file, and returns it with its descriptor, or None if it was removed meanwhile."""
    try:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o600)
    except FileNotFoundError:
        return None
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if os.fstat(descriptor).st_nlink:
        return lock, descriptor
    os.close(descriptor)
    return None


def _release(lock: Path, descriptor: int, owner_pid: int) -> None:
    """Drops the lock and removes unused folders. It does nothing in a forked child of the process `owner_pid`."""
    if os.getpid() == owner_pid:
        # Closing is not enough while a forked child has the descriptor too.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
        _remove_unused(lock.parent)
        with contextlib.suppress(OSError):
            lock.parent.rmdir()


def _remove_unused(parent: Path) -> None:
    """Removes each folder whose lock file no process has locked."""
    for lock in parent.glob("*.lock"):
        with contextlib.suppress(OSError), lock.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink:
                shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                lock.unlink()
