"""Times vLLM with its default flags on new machines, from launch to first token. A machine is a folder."""

import functools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import loaders, measure, store
from .loaders import Task
from .measure import Figures, Outcome, race
from .serving import WEIGHTLIFT, ask, first_token, home, listening

# On a CPU, vLLM alone asks for 92% of the memory unless it is given a size. `serve` gives it one by itself.
KV_CACHE = ("--kv-cache-memory-bytes", "1G")
PUBLISH_TIMEOUT = 60
STARTS = (
    "plain vLLM",
    "serve, the first machine",
    "serve, a second machine",
    "serve, with its own caches",
    "vLLM with the plugin, a second machine",
)


@contextmanager
def new_machine(url: str) -> Iterator[dict[str, str]]:
    """Variables that put every cache and temporary file in an empty folder. Its path is short enough for sockets."""
    with tempfile.TemporaryDirectory(prefix="machine-") as disk:
        variables = {"HOME": disk, "TMPDIR": disk, "XDG_CACHE_HOME": f"{disk}/.cache"}
        yield {**variables, "PATH": f"{home('vllm')}/bin:{os.environ['PATH']}", **store.client_environment(url)}


def vllm_alone(source: str, machine: dict[str, str]) -> Figures:
    """Downloads the model, and starts vLLM as it comes."""
    os.environ.update({name: value for name, value in machine.items() if name.startswith("AWS_")})
    (folder := Path(machine["HOME"], "model")).mkdir()
    words = [home("vllm") / "bin/vllm", "serve", folder, *KV_CACHE, "--host", "127.0.0.1", "--port"]
    measure.warm_up(4 << 30)
    began = time.perf_counter()
    loaders.boto3_download(source, folder)
    with listening(words, machine) as port:
        first_token(port, str(folder))
        return {"seconds": time.perf_counter() - began}


def vllm_with_plugin(source: str, machine: dict[str, str]) -> Figures:
    words = [home("vllm") / "bin/vllm", "serve", source, "--load-format", "weightlift", *KV_CACHE]
    measure.warm_up(4 << 30)
    began = time.perf_counter()
    with listening([*words, "--host", "127.0.0.1", "--port"], machine) as port:
        first_token(port, source)
        return {"seconds": time.perf_counter() - began}


def serve(source: str, machine: dict[str, str], expected: str, shared: Path) -> Outcome:
    """Fails unless the start finds its compiled code where it is `expected` to."""
    words = [*WEIGHTLIFT, "serve", source, "--name", "m", "--engine", "vllm", "--engine-path", home("vllm"), "--port"]
    measure.warm_up(4 << 30)
    began = time.perf_counter()
    with listening(words, machine) as port:
        first_token(port, "m")
        seconds = time.perf_counter() - began
        (start,) = ask(port, "/api/models")[0]["starts"]
        _wait_for_publishing(shared)
    if start.get("compile_cache") != expected:
        return f"its compile cache was {json.dumps(start.get('compile_cache'))}"
    spans = start["phases"]
    phases = ("imports", "weights", "compile", "warm_up")
    return {"seconds": seconds} | {
        name: sum(span["end"] - span["start"] for span in spans if span["phase"] == name) for name in phases
    }


def _wait_for_publishing(shared: Path) -> None:
    """Waits for the entry and its pointer."""
    deadline = time.monotonic() + PUBLISH_TIMEOUT
    while len(list(shared.glob("*/units/*/data"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)


def one_round(model: Path, seed: int) -> dict[str, Outcome]:
    """Makes each of `STARTS`. The shared cache is a bucket in the model's simulated store, and is empty at first."""
    source = Task(model, "s3").source
    shared = model.parents[1] / "shared"
    shutil.rmtree(shared, ignore_errors=True)
    shared.mkdir()
    sharing = {"WEIGHTLIFT_SHARED_CACHE": f"s3://{shared.name}"}
    outcomes: list[Outcome] = []
    with store.serving(shared.parent, "s3", seed) as url:
        with new_machine(url) as machine:
            outcomes.append(vllm_alone(source, machine))
        with new_machine(url) as machine:
            outcomes.append(serve(source, machine | sharing, "miss", shared))
        with new_machine(url) as machine:
            outcomes.append(serve(source, machine | sharing, "shared", shared))
            outcomes.append(serve(source, machine | sharing, "local", shared))
        with new_machine(url) as machine:
            outcomes.append(vllm_with_plugin(source, machine | sharing))
    shutil.rmtree(shared)
    return dict(zip(STARTS, outcomes, strict=True))


def race_starts(model: Path, runs: int) -> None:
    # Each start depends on those before it, so the first entrant's turn makes the whole round.
    round_of = functools.cache(functools.partial(one_round, model))

    def outcome(name: str, seed: int) -> Outcome:
        return round_of(seed)[name]

    race(
        "vLLM, default flags, launch to first token", {name: functools.partial(outcome, name) for name in STARTS}, runs
    )
