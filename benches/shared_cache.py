"""Machines that load one model through a shared cache. Each is a process with a node cache of its own."""

import time
import uuid
import zlib
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch

from . import measure, store
from .loaders import read_safetensors
from .measure import Figures, Outcome

BLOCK = 8 << 20
ORIGINS = ("a link of 25 MB/s", "0.5 MB/s for each connection")
"""Profiles of the simulated store. More machines get no more from the first, and do from the second."""


def machine(source: str, origin: str, scratch: Path, place: str, sums: dict[str, int], start: Barrier) -> Figures:
    import weightlift

    options = {"endpoint_url": origin}
    start.wait()
    began = time.perf_counter()
    tensors = weightlift.stream(
        source, framework="numpy", cache_dir=scratch / uuid.uuid4().hex, shared_cache=place, storage_options=options
    )
    found = {name: zlib.crc32(array.reshape(-1).view("u1")) for name, array in tensors}
    seconds = time.perf_counter() - began
    if found != sums:
        raise ValueError("wrong bytes")
    return {"seconds": seconds}


def run(folder: Path, scratch: Path, profile: str, count: int, shared: str, seed: int) -> Outcome:
    """Times the slowest of `count` machines. The shared cache is `off`, `empty`, or `full` from an earlier machine."""
    arrays = ((name, tensor.reshape(-1).view(torch.uint8).numpy()) for name, tensor in read_safetensors(folder))
    sums = {name: zlib.crc32(array.data) for name, array in arrays}
    size, place = measure.size_of(folder), "" if shared == "off" else "s3://shared/cache"
    (scratch / "store/shared").mkdir(parents=True)
    with store.serving(folder.parents[1], profile, seed) as origin, store.serving(scratch / "store", "s3") as url:

        def machines(count: int) -> Outcome:
            arguments = (f"s3://models/{folder.name}", origin, scratch, place, sums, measure.PROCESSES.Barrier(count))
            return measure.apart(machine, *arguments, url=url, copies=count, limit=60 + size / 2e6)

        if shared == "full" and isinstance(failure := machines(1), str):
            return failure
        for server in (origin, url):
            store.stats(server)
        outcome = machines(count)
        sent, requests = store.stats(origin)["bytes"] / size, store.stats(url)["requests"] * BLOCK / size
    return outcome if isinstance(outcome, str) else {**outcome, "sent": sent, "requests": requests}
