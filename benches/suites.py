"""The races. Each function is a suite that `scripts/bench` can run by name."""

import dataclasses
import itertools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import (
    engines,
    gpu_races,
    loaders,
    measure,
    models,
    new_machines,
    ranks,
    registries,
    savers,
    serving,
    sglang_load,
    shared_cache,
    store,
    switching,
    uploads,
    vllm_ranks,
)
from .loaders import LOCAL, REMOTE, S3_CLIENTS, Loader, Task
from .measure import Figures, Outcome, apart, entrant, race, served

CHAT_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = ("--max-model-len", "1024", "--kv-cache-memory-bytes", "256M")


@dataclass(frozen=True)
class Bench:
    root: Path
    gib: float
    runs: int
    only: list[str]
    """The loaders to run, or none for all."""
    shapes: list[str]
    raced: dict[Task, dict[str, list[Outcome]]] = dataclasses.field(default_factory=dict)
    """What the first race of loaders at each task came to."""

    def model(self, shape: str = "dense") -> Path:
        return models.model(self.root / "models", shape, self.gib)

    def chat_model(self) -> Path:
        return models.once(self.root / "models/chat", partial(weightlift_pull, CHAT_MODEL))

    def scratch(self) -> Path:
        shutil.rmtree(self.root / "scratch", ignore_errors=True)
        (self.root / "scratch").mkdir()
        return self.root / "scratch"

    def race(self, task: Task, rivals: dict[str, Loader]) -> None:
        """Leaves out the floor where it has no meaning, and tensorizer where it cannot write the model."""
        absent = {"floor"} if task.job == "stream" or task.origin in ("tail", "flaky", "tls") else set()
        names = [name for name in rivals if name not in absent and (name in self.only or not self.only)]
        if task.folder.name.startswith("moe"):
            names = [name for name in names if name != "tensorizer"]
        elif "tensorizer" in names:
            save_as(task.folder, ".tensors")
        title = f"{task.folder.name}, {task.origin}, {task.job}"
        self.raced.setdefault(task, race(title, {name: entrant(rivals[name], task) for name in names}, self.runs))


def save_as(folder: Path, suffix: str) -> None:
    def save(path: Path) -> None:
        from tensorizer import TensorSerializer

        tensors = dict(loaders.read_safetensors(folder, copy=True))
        if suffix == ".bin":
            return torch.save(tensors, path)
        writer = TensorSerializer(path)
        writer.write_state_dict(tensors)
        writer.close()

    models.once(folder.with_name(folder.name + suffix), save)
    os.sync()


def disk(bench: Bench) -> None:
    """Loads from the page cache and from a cold disk."""
    for origin in ("hot", "cold"):
        for shape in bench.shapes:
            bench.race(Task(bench.model(shape), origin), LOCAL)


def s3(bench: Bench) -> None:
    """Loads from the simulated store."""
    for shape in bench.shapes:
        bench.race(Task(bench.model(shape), "s3"), REMOTE | S3_CLIENTS)


def tls(bench: Bench) -> None:
    """Loads from the simulated store over TLS. The store encrypts on the same cores."""
    bench.race(Task(bench.model(), "tls"), REMOTE)


def scale(bench: Bench) -> None:
    """Streams the model, and one of ten times its size, with a `memory_limit` of 1 GiB."""
    loader = partial(loaders.weightlift, memory_limit="1GiB")

    def run(task: Task, seed: int) -> Outcome:
        return served(task, seed, lambda url: apart(measure.pass_through, loader, task, url=url, limit=600))

    folders = [bench.model(), models.model(bench.root / "models", "dense", 10 * bench.gib)]
    for origin in ("cold", "s3, uncached"):
        entrants = {f"{measure.size_of(it) / 1e9:.1f} GB": partial(run, Task(it, origin, "stream")) for it in folders}
        race(f"dense, {origin}, stream", entrants, bench.runs)


def stream(bench: Bench) -> None:
    """Streams into buffers that exist already."""
    for origin, field in (("hot", LOCAL), ("s3", REMOTE)):
        for shape in bench.shapes:
            bench.race(Task(bench.model(shape), origin, "stream"), field)


def faults(bench: Bench) -> None:
    """Loads from a store where 2% of replies crawl, and from one where 5% fail, are cut or stall."""
    for origin in ("tail", "flaky"):
        bench.race(Task(bench.model(), origin), {name: REMOTE[name] for name in ("weightlift", "Run:ai", "tensorizer")})


def formats(bench: Bench) -> None:
    """Loads the other formats from the page cache, beside their makers' readers."""
    save_as(bench.model(), ".tensors")
    save_as(bench.model(), ".bin")
    field: dict[str, Loader] = {
        "weightlift, .tensors": partial(loaders.weightlift, suffix=".tensors"),
        "tensorizer": loaders.tensorizer,
        "weightlift, .bin": partial(loaders.weightlift, suffix=".bin"),
        "torch.load": loaders.torch_load,
    }
    bench.race(Task(bench.model(), "hot"), field)


def open_only(source: str, tensors: int) -> Figures:
    import weightlift

    with measure.metered() as figures:
        assert len(weightlift.open(source).tensors) == tensors
    return figures


def opening(bench: Bench) -> None:
    """Opens 200 shards in the simulated store, and lists their tensors."""

    def run(tensors: int, seed: int) -> Outcome:
        task = Task(models.many_tensors(bench.root / "models", tensors), "s3")
        return served(task, seed, lambda url: apart(open_only, task.source, tensors, url=url))

    race("200 shards, s3, open", {f"{n:,} tensors": partial(run, n) for n in (20_000, 200_000, 2_000_000)}, bench.runs)


def from_full_cache(task: Task, cache_dir: Path, hot: bool) -> Callable[[], loaders.Pairs]:
    """Puts the cache's files into the page cache or out of it, as is done for local files."""
    run = loaders.weightlift(task, cache_dir=cache_dir)
    measure.set_page_cache([path for path in cache_dir.rglob("*") if path.is_file()], hot)
    return run


def cache(bench: Bench) -> None:
    """Loads through the node cache."""
    task = Task(bench.model(), "s3")

    def empty(copies: int, seed: int, read: Callable[..., Any] = loaders.weightlift) -> Outcome:
        loader = partial(read, cache_dir=bench.scratch())
        each = replace(task, warmth=max(1, task.warmth / copies))
        return served(task, seed, lambda url: apart(measure.load, loader, each, url=url, copies=copies))

    def full(hot: bool, seed: int) -> Outcome:
        def run(url: str) -> Outcome:
            fill = [*serving.WEIGHTLIFT, "cache", "fill", task.source, "--cache-dir", str(folder := bench.scratch())]
            subprocess.run(fill, env=os.environ | store.client_environment(url), check=True, capture_output=True)
            os.sync()
            store.stats(url)
            return apart(measure.load, partial(from_full_cache, cache_dir=folder, hot=hot), task, url=url)

        return served(task, seed, run)

    entrants: dict[str, Callable[[int], Outcome]] = {
        "local files, hot": entrant(loaders.weightlift, Task(task.folder, "hot")),
        "full cache, hot": partial(full, True),
        "local files, cold": entrant(loaders.weightlift, Task(task.folder, "cold")),
        "full cache, cold": partial(full, False),
        "no cache": entrant(loaders.weightlift, task),
        "empty cache": partial(empty, 1),
        "floor, writing too": partial(empty, 1, read=loaders.floor),
        "empty cache, four processes": partial(empty, 4),
    }
    race(f"{task.folder.name}, s3, load", entrants, bench.runs)


def hashing(bench: Bench) -> None:
    """Loads the model with no hash, with only a SHA256SUMS, and as a pulled copy, which has a block manifest too."""
    bare = bench.model()
    pulled = models.once(bare.with_name(f"{bare.name}-blocks"), partial(weightlift_pull, str(bare)))
    summed = models.once(bare.with_name(f"{bare.name}-sums"), partial(link_without_block_manifest, pulled))
    for origin, job in (("hot", "load"), ("s3", "load"), ("s3", "stream")):
        entrants = {
            "no hash": entrant(loaders.weightlift, Task(bare, origin, job)),
            "with weightlift.json": entrant(loaders.weightlift, Task(pulled, origin, job)),
            "with SHA256SUMS": entrant(loaders.weightlift, Task(summed, origin, job)),
        }
        if origin == "hot":
            entrants["hashed again"] = entrant(partial(loaders.weightlift, verify=True), Task(pulled, origin, job))
        race(f"{bare.name}, {origin}, {job}", entrants, bench.runs)


def link_without_block_manifest(source: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.name != "weightlift.json":
            (folder / path.name).hardlink_to(path)


def weightlift_pull(source: str, folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "weightlift", "pull", source, folder], check=True, capture_output=True)


def copy(copier: Callable[[str, Path], None], task: Task, folder: Path) -> Figures:
    import boto3  # noqa: F401

    measure.warm_up(int(1.3 * measure.size_of(task.folder)))
    began = time.perf_counter()
    copier(task.source, folder)
    seconds = time.perf_counter() - began
    measure.check(dict(loaders.read_safetensors(folder)), task.folder)
    return {"seconds": seconds}


def pull(bench: Bench) -> None:
    """Copies a model from the simulated store to the disk."""
    task = Task(bench.model(), "s3")

    def run(copier: Callable[[str, Path], None], seed: int) -> Outcome:
        return served(task, seed, lambda url: apart(copy, copier, task, bench.scratch(), url=url))

    entrants = {"weightlift pull": partial(run, weightlift_pull), "boto3": partial(run, loaders.boto3_download)}
    race(f"{task.folder.name}, s3, copy", entrants, bench.runs)


def push(bench: Bench) -> None:
    """Copies a model between two buckets of the simulated store, and then one of ten times its size."""

    def run(copier: uploads.Copier, task: Task, seed: int) -> Outcome:
        scratch = bench.scratch()
        return served(task, seed, lambda url: apart(uploads.copy, copier, task, scratch, url=url, limit=900))

    task = Task(bench.model(), "s3")
    rivals = {name: copier for name, copier in uploads.COPIERS.items() if name in bench.only or not bench.only}
    race(f"{task.folder.name}, s3, push", {name: partial(run, rivals[name], task) for name in rivals}, bench.runs)
    large = Task(models.model(bench.root / "models", "dense", 10 * bench.gib), "s3, uncached")
    race(f"{large.folder.name}, s3, push", {"weightlift push": partial(run, uploads.push, large)}, bench.runs)


def save(bench: Bench) -> None:
    """Saves tensors from memory to the simulated store."""

    def run(saver: savers.Saver, task: Task, seed: int) -> Outcome:
        scratch = bench.scratch()
        with store.serving(bench.root, task.origin, seed) as url:
            return apart(savers.save, saver, task.folder, scratch, url=url, limit=300)

    for shape in bench.shapes:
        task = Task(bench.model(shape), "s3")
        names = [name for name in savers.SAVERS if name in bench.only or not bench.only]
        entrants = {name: partial(run, savers.SAVERS[name], task) for name in names}
        if shape == "moe":
            entrants.pop("tensorizer", None)
        race(f"{task.folder.name}, s3, save", dict(entrants), bench.runs)


def registry(bench: Bench) -> None:
    """Loads from docker-registry on loopback, which shares the cores. It and oras must be on PATH."""
    if not registries.is_installed():
        return print("\nregistry: left out, since it needs docker-registry and oras; see .ci/install-tools")
    task = Task(bench.model(), "registry")
    with registries.serving(bench.scratch()) as host:
        registries.weightlift_push(task.folder, ours := f"{host}/model:weightlift")
        registries.oras_push(task.folder, theirs := f"{host}/model:oras")
        os.sync()
        field: dict[str, Loader] = {
            "weightlift, pushed by weightlift": partial(registries.weightlift, reference=ours),
            "weightlift, pushed by oras": partial(registries.weightlift, reference=theirs),
            "weightlift, unverified": partial(registries.weightlift, reference=theirs, verify=False),
            "oras pull, then safetensors": partial(registries.oras, reference=theirs),
        }

        def run(loader: Loader, _seed: int) -> Outcome:
            return apart(measure.load, loader, task)

        race(f"{task.folder.name}, registry, load", {name: partial(run, it) for name, it in field.items()}, bench.runs)


def convert(bench: Bench) -> None:
    """Loads bf16 as other types, from the page cache."""
    field: dict[str, Loader] = {f"as {to}": partial(loaders.weightlift, dtype=to) for to in ("bf16", "f16", "f32")}
    bench.race(Task(bench.model(), "hot"), field)


def shards(bench: Bench) -> None:
    """Loads the shares of four ranks from the simulated store."""
    task = Task(bench.model(), "s3")
    runs: dict[str, Callable[[str], Outcome]] = {
        "one rank, rows only": lambda url: apart(ranks.alone, task, {"*": 0}, url=url),
        "four ranks, each on its own": partial(ranks.job, task, False),
        "four ranks, distributed": partial(ranks.job, task, True),
    }
    entrants = {name: partial(served, task, run=run) for name, run in runs.items()}
    race(f"{task.folder.name}, s3, shares", entrants, bench.runs)


def in_engine(engine: str, loader: str, task: Task) -> Callable[[int], Outcome]:
    def run(url: str) -> Outcome:
        measure.set_page_cache(task.folder.iterdir(), hot=True)
        return engines.run(engine, loader, task.source, int(1.3 * measure.size_of(task.folder)), url)

    return partial(served, task, run=run)


def vllm(bench: Bench) -> None:
    """The weights phase inside vLLM, from the simulated store."""
    task = Task(bench.model(), "s3")
    entrants = {name: in_engine("vllm", name, task) for name in ("weightlift", "runai_streamer")}
    race(f"{task.folder.name}, s3, vLLM", entrants, bench.runs)


def vllm_hot(bench: Bench) -> None:
    """The weights phase from the page cache, against vLLM's own loader, at one rank and at two."""
    with closing(vllm_ranks.Ranks()) as job:

        def load(folder: Path, loader: str, size: int, touched: bool, _seed: int) -> Outcome:
            return job.run(folder, str(folder), loader, {"tensor_parallel_size": size}, touched=touched)

        for folder, size in itertools.product(map(bench.model, bench.shapes), (1, 2)):
            entrants = {
                name + ", parameters touched first" * touched: partial(load, folder, name, size, touched)
                for touched, name in itertools.product((False, True), ("weightlift", "auto"))
            }
            race(f"{folder.name}, hot, vLLM, -tp {size}", entrants, bench.runs)


def vllm_shared(bench: Bench) -> None:
    """What the simulated store sends when several of vLLM's ranks, or a model and its draft, load one checkpoint."""
    dense, two = bench.model(), {"tensor_parallel_size": 2}
    draft = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    with closing(vllm_ranks.Ranks()) as job:

        def load(folder: Path, arguments: dict[str, Any], has_cache: bool, seed: int) -> Outcome:
            cache = {"cache_dir": str(bench.scratch()), "cache_limit": measure.size_of(folder) // 10}
            run = partial(job.run, folder, f"s3://models/{folder.name}", "weightlift", arguments)
            return served(Task(folder, "s3"), seed, partial(run, **cache) if has_cache else run)

        entrants = {
            "-tp 2": partial(load, dense, two, False),
            "-pp 2": partial(load, dense, {"pipeline_parallel_size": 2}, False),
            "-tp 2, a cache of a tenth": partial(load, dense, two, True),
            "an MTP draft": partial(load, models.with_mtp_layer(bench.root / "models", bench.gib), draft, False),
        }
        race("s3, vLLM with weightlift", entrants, bench.runs)


def sglang(bench: Bench) -> None:
    """The weights phase inside SGLang, from the simulated store."""
    task = Task(bench.model(), "s3")
    size = int(1.3 * measure.size_of(task.folder))

    def load(loader: str, seed: int) -> Outcome:
        measure.set_page_cache(task.folder.iterdir(), hot=True)
        return served(task, seed, partial(sglang_load.run, loader, task.source, size))

    entrants = {name: partial(load, name) for name in ("weightlift", "runai_streamer")}
    race(f"{task.folder.name}, s3, SGLang", entrants, bench.runs)


def machines(bench: Bench) -> None:
    """Eight machines that load one model at once from a slow origin, through a shared cache, and then a ninth."""
    # The model is small, so that eight copies fit and the slow origin takes less than a minute.
    folder = models.model(bench.root / "models", "dense", bench.gib / 4)
    for limit in shared_cache.ORIGINS:

        def run(count: int, shared: str, seed: int, limit: str = limit) -> Outcome:
            return shared_cache.run(folder, bench.scratch(), limit, count, shared, seed)

        entrants: dict[str, Callable[[int], Outcome]] = {
            "one, no shared cache": partial(run, 1, "off"),
            "eight at once": partial(run, 8, "empty"),
            "a ninth": partial(run, 1, "full"),
        }
        race(f"{folder.name}, an origin with {limit}", entrants, bench.runs)


def transformers(bench: Bench) -> None:
    """From the page cache to the first logits in transformers."""
    for shape in bench.shapes:
        task = Task(bench.model(shape), "hot")
        names = [name for name in ("weightlift", "transformers") if name in bench.only or not bench.only]
        entrants = {name: in_engine("transformers", name, task) for name in names}
        race(f"{task.folder.name}, hot, transformers", entrants, bench.runs)


def cuda(bench: Bench) -> None:
    """Loads to an NVIDIA GPU. The aim is 90% of the speed of the slower floor."""
    if not torch.cuda.is_available():
        return print("\ncuda: skipped, since there is no NVIDIA GPU")
    for origin in ("hot", "cold", "s3"):
        for shape in bench.shapes:
            gpu_races.tensors(origin, bench.model(shape), bench.runs, 3600)
    gpu_races.from_pretrained(bench.model(), bench.runs, 3600)
    gpu_races.standby(bench.model(), bench.runs, 3600)


def starts(bench: Bench, engine: str, title: str, *args: str) -> serving.Start:
    task = Task(bench.chat_model(), "s3")
    start = serving.Start(engine, args, task.source, bench.root / "serve")
    ways: dict[str, Callable[[str], Outcome]] = {
        "download, then start": start.download_then_start,
        "serve, standby": partial(start.managed, True),
        "serve, just launched": start.with_new_manager,
        "serve, no standby": partial(start.managed, False),
    }
    race(f"{title}, s3, first token", {name: partial(served, task, run=run) for name, run in ways.items()}, bench.runs)
    return start


def start_vllm(bench: Bench) -> None:
    """From a request for a stopped model to its first token, in vLLM, and the same over a slow link."""
    start = starts(bench, "vllm", "vLLM, eager", *VLLM, "--enforce-eager")
    folder = bench.chat_model()
    local = partial(replace(start, source=str(folder)).managed, False, "")
    (first,) = race("vLLM, eager, first token", {"serve, local files": lambda _: local()}, 1)["serve, local files"]
    assert not isinstance(first, str)
    slow = Task(folder, str(measure.size_of(folder) / first["imports"]))
    entrants: dict[str, Callable[[int], Outcome]] = {
        "the fetch alone": partial(served, slow, run=start.fetch),
        "serve, local files": lambda _: local(),
        "serve, slow link": partial(served, slow, run=partial(start.managed, False)),
    }
    race("vLLM, eager, no standby, a fetch as long as the imports", entrants, bench.runs)


def new_machine(bench: Bench) -> None:
    """From launch to first token with vLLM's default flags: alone, and on machines that share a cache."""
    new_machines.race_starts(bench.chat_model(), bench.runs)


def switches(bench: Bench, title: str, *args: str) -> None:
    base = bench.chat_model()
    tuned = models.once(base.with_name("chat-tuned"), partial(switching.write_fine_tune, base))
    task = Task(base, "s3")
    switch = partial(switching.switch, (task.source, Task(tuned, "s3").source), list(args), bench.root / "switch")
    ways = {"restart from a standby": partial(switch, False), "weight swap": partial(switch, True)}
    race(
        f"{title}, a switch, first token",
        {name: partial(served, task, run=run) for name, run in ways.items()},
        bench.runs,
    )


def switch_vllm(bench: Bench) -> None:
    """From a request for a fine-tune that does not fit beside its running sibling to its first token, in vLLM."""
    switches(bench, "vLLM, eager", *VLLM, "--enforce-eager")


def switch_compiled(bench: Bench) -> None:
    """The same with vLLM's compiler on, and its caches full."""
    switches(bench, "vLLM, compiled", *VLLM)


def start_transformers(bench: Bench) -> None:
    """The same in `transformers serve`."""
    starts(bench, "transformers", "transformers")


def proxy(bench: Bench) -> None:
    """A request to an engine that answers at once, straight and through the manager."""
    entrants: dict[str, Callable[[int], Outcome]] = {
        "straight": lambda _: serving.round_trips(bench.scratch(), True),
        "through serve": lambda _: serving.round_trips(bench.scratch(), False),
    }
    race("a round trip", entrants, bench.runs)


def batching(bench: Bench) -> None:
    """Eight requests to `weightlift ovms`, in a row and at once."""
    model = models.once(bench.root / "openvino/chat", partial(serving.export_to_openvino, bench.chat_model()))
    with serving.ovms(model) as port:
        entrants: dict[str, Callable[[int], Outcome]] = {
            "in a row": lambda _: serving.eight_requests(port, 1),
            "at once": lambda _: serving.eight_requests(port, 8),
        }
        race("eight requests of 48 tokens", entrants, bench.runs)


_LOADS = (disk, s3, tls, scale, stream, faults, formats, opening, cache, hashing, pull, convert, shards, cuda)
_ENGINES = (vllm, vllm_hot, vllm_shared, sglang, transformers, start_vllm, start_transformers, proxy, batching)
_SWITCHES = (switch_vllm, switch_compiled)
_WRITES = (push, save)
SUITES = {
    suite.__name__: suite for suite in (*_LOADS, registry, machines, *_WRITES, new_machine, *_ENGINES, *_SWITCHES)
}
