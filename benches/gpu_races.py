"""The races to a GPU. Each ends within the seconds that it is given, with as many rounds as fit."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from . import gpu, gpu_standby, measure
from .loaders import Loader, Task
from .measure import Figures, Outcome

Contestants = Mapping[str, Callable[[], Figures]]


def _race(title: str, task: Task, contestants: Contestants, runs: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds

    def run(work: Callable[[], Figures], seed: int) -> Outcome:
        if (left := round(deadline - time.monotonic())) <= 0:
            return "no time was left"
        return measure.served(task, seed, lambda url: measure.apart(work, url=url, limit=min(left, 120)))

    entrants = {name: partial(run, work) for name, work in contestants.items()}
    outcomes = measure.race(f"{measure.size_of(task.folder) / 1e9:.1f} GB, {title}", entrants, runs, deadline)
    # A peer that fails is a result. Our own failure is a fault.
    ours = (outcome for name in outcomes if name.startswith("weightlift") for outcome in outcomes[name])
    if failure := next((outcome for outcome in ours if isinstance(outcome, str)), None):
        raise RuntimeError(failure)


def _loads(field: Mapping[str, Loader], task: Task) -> Contestants:
    return {name: partial(gpu.load, loader, task, gpu.checksums_of(task.folder)) for name, loader in field.items()}


def tensors(origin: str, folder: Path, runs: int, seconds: float) -> None:
    task = Task(folder, origin)
    floors = {"floor: storage": partial(gpu.storage, task)}
    if origin == "hot":
        floors["floor: pinned copy"] = partial(gpu.pinned_copy, task)
    loads = _loads(gpu.LOCAL if task.is_local else gpu.REMOTE, task)
    _race(f"{folder.name}, {origin}, to {gpu.DEVICE}", task, {**floors, **loads}, runs, seconds)


def from_pretrained(folder: Path, runs: int, seconds: float) -> None:
    task = Task(folder, "hot")
    _race(f"{folder.name}, hot, from_pretrained to {gpu.DEVICE}", task, _loads(gpu.MODELS, task), runs, seconds)


def standby(folder: Path, runs: int, seconds: float) -> None:
    task = Task(folder, "hot")
    contestants = {"weightlift, forked from a standby": partial(gpu_standby.start, task)}
    _race(f"{folder.name}, hot, to the first logits on {gpu.DEVICE}", task, contestants, runs, seconds)
