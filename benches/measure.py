"""Runs a contestant in a fresh process, and checks every byte that it gives."""

import math
import mmap
import multiprocessing
import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import store
from .loaders import Loader, Task, huge_pages, read_safetensors

Figures = dict[str, float]
Outcome = Figures | str
"""The figures of a run, or why it failed."""

COLUMNS = {
    "seconds": ("seconds", 1, ".2f"),
    "latency": ("milliseconds", 1e-3, ".3f"),
    "ready": ("of which until ready", 1, ".2f"),
    "imports": ("of which imports", 1, ".2f"),
    "weights": ("weights", 1, ".2f"),
    "compile": ("compile", 1, ".2f"),
    "warm_up": ("warm-up", 1, ".2f"),
    "standby": ("standby, GB", 1e9, ".2f"),
    "cpu": ("CPU seconds", 1, ".2f"),
    "peak": ("peak, GB", 1e9, ".2f"),
    "spread": ("highest peak ÷ lowest", 1, ".2f"),
    "handed": ("a rank's bytes ÷ model", 1, ".3f"),
    "sent": ("bytes sent ÷ model", 1, ".3f"),
    "requests": ("shared cache's requests ÷ blocks", 1, ".1f"),
}

PAGE_REPORTING_DELAY = 2.0
"""The seconds between two passes of Linux's free page reporting."""

race_limit = math.inf
"""In seconds. The command line sets it for all races."""

# Each process is forked from one that has imported torch and nothing else.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch"])


def isolate() -> None:
    """Keeps the user's settings and credentials out of every run."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "WEIGHTLIFT_"))]:
        del os.environ[name]
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
    os.environ |= {"WEIGHTLIFT_PROGRESS": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}"


def warm_up(size: int, hold: float = PAGE_REPORTING_DELAY + 0.1) -> None:
    """Touches small and huge pages, keeps them for `hold` seconds, and frees them.

    A virtual machine hands idle memory back to its host, and the next touch of it costs more than the load itself.
    Linux does that in passes, each of which stalls the machine. While the pages are held it finds nothing to hand back
    and stops, so the next pass comes a whole delay after they are freed, and not at a random moment. A longer run meets
    several passes, and so needs several times as much touched as it uses.
    """
    cores = len(os.sched_getaffinity(0))
    share = -(-size // cores)

    def touch(is_huge: bool) -> mmap.mmap:
        if not is_huge:
            return mmap.mmap(-1, share, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
        memory = huge_pages(share)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 0
        return memory

    with ThreadPoolExecutor(cores) as pool:
        touched = list(pool.map(touch, [False] * cores + [True] * cores))
        time.sleep(hold)
        list(pool.map(mmap.mmap.close, touched))


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@contextmanager
def metered() -> Iterator[Figures]:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])

    Path("/proc/self/clear_refs").write_text("5")
    figures: Figures = {}
    resident, spent, began = status_bytes("VmRSS"), cpu(), time.perf_counter()
    yield figures
    figures |= {"seconds": time.perf_counter() - began, "cpu": cpu() - spent, "peak": status_bytes("VmHWM") - resident}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def set_page_cache(paths: Iterable[Path], hot: bool) -> None:
    def set_one(path: Path) -> None:
        buffer = bytearray(4 << 20)
        with path.open("rb", buffering=0) as file:
            if not hot:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while hot and file.readinto(buffer):
                pass

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(set_one, paths))


def check(found: Mapping[str, torch.Tensor], folder: Path) -> None:
    for name, tensor in read_safetensors(folder):
        expected = tensor.to(found[name].dtype).reshape(-1).view(torch.int32)
        if not torch.equal(found[name].reshape(-1).view(torch.int32), expected):
            raise ValueError(f"wrong bytes in {name}")


def load(loader: Loader, task: Task) -> Figures:
    streamed = read_safetensors(task.folder) if task.job == "stream" else ()
    kept = {name: torch.ones(tensor.shape, dtype=tensor.dtype) for name, tensor in streamed}
    run = loader(task)
    if task.is_local:
        set_page_cache(
            [*task.folder.iterdir(), *task.folder.parent.glob(f"{task.folder.name}.*")], task.origin == "hot"
        )
    warm_up(int(task.warmth * size_of(task.folder)))
    with metered() as figures:
        for name, tensor in run():
            if task.job == "load":
                kept[name] = tensor
            else:
                kept[name].copy_(tensor)
    check(kept, task.folder)
    return figures


def _row_sums(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int64).sum(-1)


def pass_through(loader: Loader, task: Task) -> Figures:
    """Keeps only the sum of each row, so that the model may be larger than memory."""
    run = loader(task)
    set_page_cache(task.folder.iterdir(), hot=False)
    warm_up(2 << 30)
    with metered() as figures:
        sums = {name: _row_sums(tensor) for name, tensor in run()}
    if not all(torch.equal(sums[name], _row_sums(tensor)) for name, tensor in read_safetensors(task.folder)):
        raise ValueError("wrong bytes")
    return figures


def _child(pipe: Connection, environment: Mapping[str, str], work: Callable[..., Figures], *arguments: Any) -> None:
    os.environ.update(environment)
    try:
        pipe.send(work(*arguments))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}".splitlines()[0][:100])
    # Some loaders hang or crash as they shut down.
    os._exit(0)


def apart(work: Callable[..., Figures], *arguments: Any, url: str = "", copies: int = 1, limit: float = 60) -> Outcome:
    """Runs `work` in new processes, with AWS clients pointed at `url`, and gives the slowest one's figures."""
    pipes = [PROCESSES.Pipe(duplex=False) for _ in range(copies)]
    environment = store.client_environment(url) if url else {}
    children = [PROCESSES.Process(target=_child, args=(end, environment, work, *arguments)) for _, end in pipes]
    try:
        for child, (_, end) in zip(children, pipes, strict=True):
            child.start()
            end.close()
        outcomes: list[Outcome] = [pipe.recv() if pipe.poll(limit) else f"no result in {limit} s" for pipe, _ in pipes]
    except EOFError:
        return "the process died"
    finally:
        for child in children:
            child.kill()
            child.join()
    return max(outcomes, key=lambda outcome: float("inf") if isinstance(outcome, str) else outcome["seconds"])


def served(task: Task, seed: int, run: Callable[[str], Outcome]) -> Outcome:
    """Calls `run` with the URL of a new simulated store, and adds the share of the model that the store sent."""
    if task.is_local:
        return run("")
    with store.serving(task.folder.parents[1], task.origin, seed) as url:
        outcome = run(url)
        sent = store.stats(url)["bytes"] / size_of(task.folder)
    return outcome if isinstance(outcome, str) else {**outcome, "sent": sent}


def entrant(loader: Loader, task: Task) -> Callable[[int], Outcome]:
    return lambda seed: served(task, seed, lambda url: apart(load, loader, task, url=url))


def race(
    title: str, entrants: Mapping[str, Callable[[int], Outcome]], runs: int, deadline: float = math.inf
) -> dict[str, list[Outcome]]:
    """Lets the entrants take turns, and prints a table of their medians.

    No round begins that is likely to end after `deadline`, which is a time of `time.monotonic`, or to make the race
    last longer than `race_limit`.
    """
    deadline = min(deadline, time.monotonic() + race_limit)
    outcomes: dict[str, list[Outcome]] = {name: [] for name in entrants}
    for seed in range(runs):
        began = time.monotonic()
        for name, run in entrants.items():
            outcomes[name].append(run(seed))
        if seed + 1 < runs and time.monotonic() + 1.1 * (time.monotonic() - began) > deadline:
            title += f" ({seed + 1} of {runs} rounds)"
            break
    rows = [[name, *_cells(results)] for name, results in outcomes.items()]
    headings = [title, *(heading for heading, _, _ in COLUMNS.values()), "failed"]
    columns = [[heading, "---", *cells] for heading, *cells in zip(headings, *rows, strict=True) if any(cells)]
    print("", *(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)), sep="\n")
    sys.stdout.flush()
    return outcomes


def median_seconds(results: Sequence[Outcome]) -> float | None:
    good = [result["seconds"] for result in results if not isinstance(result, str)]
    return statistics.median(good) if good else None


def _cells(results: Sequence[Outcome]) -> Iterator[str]:
    good = [result for result in results if not isinstance(result, str)]
    for figure, (_, unit, form) in COLUMNS.items():
        values = [result[figure] / unit for result in good if figure in result]
        yield format(statistics.median(values), form) if values else ""
    errors = [result for result in results if isinstance(result, str)]
    yield f"{len(errors)} of {len(results)}: {errors[0]}" if errors else ""
