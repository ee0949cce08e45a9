"""The contestants of a load to a GPU, and the two floors: the storage alone, and the copy alone."""

import importlib
import mmap
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch

from . import loaders, measure
from .loaders import Loader, Pairs, Task, shards
from .measure import Figures

DEVICE = "cuda:0"


def safetensors(task: Task) -> Callable[[], Pairs]:
    from safetensors.torch import load_file

    return lambda: (pair for path in shards(task.folder) for pair in load_file(path, DEVICE).items())


def runai(task: Task) -> Callable[[], Pairs]:
    """It reads to the host, and its users copy from there."""
    run = loaders.runai(Task(task.folder, task.origin, "stream"))
    return lambda: ((name, tensor.to(DEVICE)) for name, tensor in run())


def fastsafetensors(task: Task, nogds: bool) -> Callable[[], Pairs]:
    from fastsafetensors import fastsafe_open

    def run() -> Pairs:
        with fastsafe_open(shards(task.folder), nogds=nogds, device=DEVICE) as file:
            yield from ((name, file.get_tensor(name)) for name in list(file.keys()))

    return run


def instanttensor(task: Task, buffered: bool) -> Callable[[], Pairs]:
    """Its default is direct I/O, which gains nothing from the page cache."""
    from instanttensor import BackendPolicy, safe_open

    def run() -> Pairs:
        backend = BackendPolicy.BUFFERED if buffered else None
        with safe_open(shards(task.folder), framework="pt", device=DEVICE, backend=backend) as file:
            yield from file.tensors()

    return run


def model_by_weightlift(task: Task) -> Callable[[], Pairs]:
    from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM  # noqa: F401

    from weightlift.transformers import from_pretrained

    return lambda: from_pretrained(task.source, device=DEVICE).state_dict().items()


def model_by_transformers(task: Task) -> Callable[[], Pairs]:
    from transformers import AutoModelForCausalLM, LlamaForCausalLM, Qwen3MoeForCausalLM  # noqa: F401

    return lambda: AutoModelForCausalLM.from_pretrained(task.source, device_map=DEVICE).state_dict().items()


def checksum(tensor: torch.Tensor) -> int:
    """Computed where the tensor is. Each word has an odd weight of its own, so changed or moved bytes alter the sum."""
    words = tensor.reshape(-1).view(torch.int64)
    return int(torch.arange(1, 2 * len(words), 2, device=words.device).mul_(words).sum())


@cache
def checksums_of(folder: Path) -> dict[str, int]:
    return {name: checksum(tensor) for name, tensor in loaders.read_safetensors(folder)}


def start_cuda() -> None:
    """Creates the context, which every contestant needs and none is charged for."""
    if "STAND_IN" in os.environ:
        # A rehearsal, on the driver in tests/cuda.
        importlib.import_module("inside").StandIn().__enter__()
    torch.zeros(1, device=DEVICE)
    torch.cuda.synchronize()


def load(loader: Loader, task: Task, checksums: Mapping[str, int]) -> Figures:
    start_cuda()
    run = loader(task)
    prepare(task)
    with measure.metered() as figures:
        kept = dict(run())
        torch.cuda.synchronize()
    for name, expected in checksums.items():
        if kept[name].device != torch.device(DEVICE) or checksum(kept[name]) != expected:
            raise ValueError(f"wrong bytes in {name}")
    return figures


def prepare(task: Task) -> None:
    measure.set_page_cache(task.folder.iterdir(), hot=task.origin != "cold")
    # Loaders to a GPU use a bounded amount of the host's memory.
    # The kit's time is better spent on more rounds than on holding the pages.
    measure.warm_up(min(2 << 30, measure.size_of(task.folder)), hold=0)


def storage(task: Task) -> Figures:
    """Bare reads of every byte, each thread into one buffer that it reuses."""
    reader, state = loaders.BareReader(task), threading.local()
    sizes = {path: os.path.getsize(path) for path in shards(task.folder)}

    def read(path: str, offset: int) -> None:
        if not hasattr(state, "buffer"):
            state.buffer = mmap.mmap(-1, reader.chunk, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            state.buffer.madvise(mmap.MADV_HUGEPAGE)
        reader.read(path, offset, memoryview(state.buffer)[: None if task.is_local else sizes[path] - offset])

    reads = [(path, offset) for path, size in sizes.items() for offset in range(0, size, reader.chunk)]
    prepare(task)
    with measure.metered() as figures, ThreadPoolExecutor(reader.threads) as pool:
        list(pool.map(lambda arguments: read(*arguments), reads))
    return figures


def pinned_copy(task: Task) -> Figures:
    """As many bytes as the model has, from memory that is pinned already to memory that is allocated already."""
    start_cuda()
    source = torch.ones(256 << 20, dtype=torch.uint8, pin_memory=True)
    target = torch.empty(measure.size_of(task.folder), dtype=torch.uint8, device=DEVICE)
    with measure.metered() as figures:
        for part in torch.split(target, len(source)):
            part.copy_(source[: len(part)], non_blocking=True)
        torch.cuda.synchronize()
    return figures


REMOTE: dict[str, Loader] = {"weightlift": partial(loaders.weightlift, device=DEVICE), "Run:ai": runai}
LOCAL: dict[str, Loader] = {
    **REMOTE,
    "InstantTensor": partial(instanttensor, buffered=False),
    "InstantTensor, buffered": partial(instanttensor, buffered=True),
    "fastsafetensors": partial(fastsafetensors, nogds=True),
    "safetensors": safetensors,
}
if Path("/proc/driver/nvidia-fs").exists():
    LOCAL["weightlift, gds off"] = partial(loaders.weightlift, device=DEVICE, gds="off")
    LOCAL["fastsafetensors, gds"] = partial(fastsafetensors, nogds=False)
MODELS: dict[str, Loader] = {"weightlift": model_by_weightlift, "transformers": model_by_transformers}
