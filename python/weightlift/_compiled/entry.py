"""An entry of the compile cache: a folder that compilers write to, with a record of what a good start left there."""

import contextlib
import fcntl
import io
import json
import os
import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

LAYOUT = "weightlift-v1"
"""The folder, in an engine's own cache, that holds the entries."""

_NAME = re.compile(r"[0-9a-f]{32}")
_UNFINISHED = ".unfinished-"
_LOCAL_ONLY = ".local-only"
# The start of the name of a file in which Triton lists a kernel's files, by their absolute paths.
_TRITON_GROUP = "__grp__"

Listing = dict[str, tuple[int, int]]
"""The size and the time of each file, by its path in the entry's folder."""


class BadArchiveError(ValueError):
    """An archive that is damaged, or that is not the one asked for."""


class FolderLease:
    """Tells other processes that a start is using a key's folder, until it is closed or dropped."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = folder.with_suffix(".lock").open("a+b")
        fcntl.flock(self._file, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def try_exclusive(self) -> Iterator[bool]:
        """Yields whether no other start has a lease. If so, none gets one until the block ends.

        It does not wait, since the ranks of two engines could then wait for each other.
        """
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_alone = True
        except BlockingIOError:
            is_alone = False
        try:
            yield is_alone
        finally:
            fcntl.flock(self._file, fcntl.LOCK_SH)

    def close(self) -> None:
        # Closing is not enough while a forked child has the descriptor too.
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()


@dataclass(frozen=True)
class Entry:
    """`key` names all that is known before the weights are loaded, and so the folder. `variant` names the rest.

    Variants share their key's folder, and each has a record of its own. Any number of processes may use one entry:
    files appear whole, and the record comes last.
    """

    root: Path
    key: str
    variant: str

    def __post_init__(self) -> None:
        if not (_NAME.fullmatch(self.key) and _NAME.fullmatch(self.variant)):
            raise ValueError("an entry's name is not a digest")

    @property
    def name(self) -> str:
        return f"{self.key}-{self.variant}"

    @property
    def folder(self) -> Path:
        return folder_of(self.root, self.key)

    @property
    def _record(self) -> Path:
        return self.folder.with_name(f"{self.name}.json")

    @property
    def _rejection(self) -> Path:
        return self.folder.with_name(f"{self.name}.rejected")

    @property
    def _arrival(self) -> Path:
        return self.folder.with_name(f"{self.name}.fetched")

    @property
    def _local_only(self) -> Path:
        return self.folder / _LOCAL_ONLY

    def keep_local(self) -> None:
        """Notes, for later starts too, that the folder holds code which other machines should not get."""
        self._local_only.touch()

    def is_local_only(self) -> bool:
        return self._local_only.exists()

    def is_new(self) -> bool:
        """Whether it was fetched, and no start has recorded it since."""
        return self._arrival.exists()

    def is_wanted(self) -> bool:
        """Whether this machine has no record of it, and has not found another machine's copy to be useless."""
        return not self._record.exists() and not self._rejection.exists()

    def verify(self) -> bool:
        """Whether it is here and whole. Damaged files are removed, since a compiler would trust them."""
        if (checksums := self._checksums()) is None:
            self._record.unlink(missing_ok=True)
            return False
        damaged = [name for name, value in checksums.items() if _checksum(self.folder / name) != value]
        for name in damaged:
            (self.folder / name).unlink(missing_ok=True)
        if damaged:
            self._record.unlink(missing_ok=True)
        return not damaged

    def reject(self, lease: FolderLease) -> None:
        """Removes what a start may have failed with, and sees to it that the entry is compiled and not fetched again.

        That is the entry's own files, and those that no other variant has started with, such as a killed compiler's.
        The latter stay while another start is under way, since its compilers may be writing them.
        """
        suspects = set(self._checksums() or ())
        has_just_failed = self._rejection.exists() and not self._record.exists()
        self._rejection.touch()
        self._record.unlink(missing_ok=True)
        with lease.try_exclusive() as is_alone:
            if is_alone:
                # A second failure in a row leaves only the files that were spared to blame.
                spared = set() if has_just_failed else self._proven_files() - suspects
                if not spared:
                    shutil.rmtree(self.folder, ignore_errors=True)
                    return
                suspects |= self.files(lambda name: name not in spared).keys()
            for name in suspects - {_LOCAL_ONLY}:
                self._remove(name)

    def files(self, is_kept: Callable[[str], bool]) -> Listing:
        """The regular files whose paths `is_kept` accepts. Links are left out, and not followed."""
        listing = {}
        for folder, _, names in os.walk(self.folder):
            for path in (Path(folder, name) for name in names if not name.startswith(_UNFINISHED)):
                with contextlib.suppress(FileNotFoundError):
                    found = path.lstat()
                    if stat.S_ISREG(found.st_mode) and is_kept(name := path.relative_to(self.folder).as_posix()):
                        listing[name] = (found.st_size, found.st_mtime_ns)
        return listing

    def record(self, listing: Listing) -> None:
        """Notes the files' checksums, which makes the entry count as being here."""
        self._write_record({name: zlib.crc32(data) for name, data in self._read(listing)})
        self._arrival.unlink(missing_ok=True)

    def pack(self, listing: Listing) -> bytes:
        """Makes the archive that `unpack` takes."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.comment = self.name.encode()
            for name, data in self._read(listing):
                archive.writestr(name, data)
        return packed.getvalue()

    def unpack(self, packed: bytes) -> None:
        """Adds an archive's files to the folder, and records them. It makes nothing but regular files and folders."""
        checksums = {}
        try:
            with zipfile.ZipFile(io.BytesIO(packed)) as archive:
                if archive.comment != self.name.encode():
                    raise BadArchiveError("it was made for another key")
                names = [_checked(name) for name in archive.namelist()]
                self.folder.mkdir(parents=True, exist_ok=True)
                if sum(member.file_size for member in archive.infolist()) > shutil.disk_usage(self.folder).free:
                    raise OSError(f"there is no room for it in {self.folder}")
                # Triton takes a group for proof that the files in it are there.
                for name in sorted(names, key=lambda name: _TRITON_GROUP in name):
                    path = self._place_of(name)
                    data = _relocated(path, archive.read(name))
                    write_atomically(path, data)
                    checksums[name] = zlib.crc32(data)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError) as error:
            raise BadArchiveError(f"it cannot be unpacked: {error}") from None
        self._arrival.touch()
        self._write_record(checksums)

    def _checksums(self) -> dict[str, int] | None:
        """What the record holds, or None if it is absent or damaged."""
        try:
            return {_checked(name): value for name, value in json.loads(self._record.read_bytes()).items()}
        except (OSError, ValueError, AttributeError):
            return None

    def _proven_files(self) -> set[str]:
        """The files that any variant of the key has recorded after a good start."""
        variants = (path.stem.partition("-")[2] for path in self.folder.parent.glob(f"{self.key}-*.json"))
        entries = (Entry(self.root, self.key, variant) for variant in variants if _NAME.fullmatch(variant))
        return {name for entry in entries if not entry.is_new() for name in entry._checksums() or ()}

    def _remove(self, name: str) -> None:
        """Also removes the folders that this leaves empty, since a compiler may take one for a finished kernel."""
        (self.folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in PurePosixPath(name).parents[:-1]:
                (self.folder / parent).rmdir()

    def _place_of(self, name: str) -> Path:
        path = self.folder / name
        if not path.parent.resolve().is_relative_to(self.folder.resolve()):
            raise BadArchiveError(f"{name!r} lies behind a link that leaves the folder")
        return path

    def _read(self, listing: Listing) -> Iterator[tuple[str, bytes]]:
        """Yields the files that are still as they were listed. A compiler may be writing any other."""
        for name, listed in listing.items():
            with contextlib.suppress(FileNotFoundError):
                data = (path := self.folder / name).read_bytes()
                if (len(data), path.stat().st_mtime_ns) == listed:
                    yield name, data

    def _write_record(self, checksums: dict[str, int]) -> None:
        write_atomically(self._record, json.dumps(checksums).encode())


def folder_of(root: Path, key: str) -> Path:
    return root / LAYOUT / key


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file that only this user can read, and makes its folders."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(prefix=_UNFINISHED, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(unfinished, path)
    except BaseException:
        os.unlink(unfinished)
        raise


def _checked(name: str) -> str:
    """Returns `name` if it is a path inside a folder."""
    if any(part in ("", ".", "..") for part in name.split("/")) or "\0" in name:
        raise BadArchiveError(f"{name!r} is not a path inside its folder")
    return name


def _checksum(path: Path) -> int | None:
    try:
        return zlib.crc32(path.read_bytes())
    except OSError:
        return None


def _relocated(path: Path, data: bytes) -> bytes:
    """Points one of Triton's groups at the files beside `path`. Any other file is returned as it is."""
    if not path.name.startswith(_TRITON_GROUP):
        return data
    try:
        group = json.loads(data)
        children = group["child_paths"]
        group["child_paths"] = {name: str(path.with_name(PurePosixPath(children[name]).name)) for name in children}
    except (ValueError, LookupError, TypeError):
        raise BadArchiveError(f"{path.name!r} is not one of Triton's groups") from None
    return json.dumps(group).encode()
