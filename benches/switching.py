"""Times a switch between two fine-tunes that do not fit in memory together."""

import json
import shutil
import time
from pathlib import Path

from safetensors.torch import load_file, save_file

from . import measure, store
from .measure import Figures
from .serving import WEIGHTLIFT, ask, first_token, home, listening


def write_fine_tune(base: Path, folder: Path) -> None:
    """A model with the same config and tensors as `base`, and other values in each."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors", "weightlift.json", "SHA256SUMS", ".*"))
    for path in base.glob("*.safetensors"):
        save_file({name: tensor * 0.98 for name, tensor in load_file(path).items()}, folder / path.name)


def switch(sources: tuple[str, str], args: list[str], cache: Path, swaps: bool, url: str) -> Figures:
    """From a request for the second model, while the first is running, to its first token.

    The node cache has both, and the standby is ready. Compile caches in `cache` are kept from run to run.
    """
    table = f'engine = "vllm", args = {json.dumps(args)}, memory = "4GiB"'
    config = f"""
        server = {{cache_dir = {json.dumps(str(cache))}, memory = "7GiB", swap_weights = {json.dumps(swaps)}}}
        engines.vllm.path = {json.dumps(str(home("vllm")))}
        models.first = {{source = {json.dumps(sources[0])}, {table}}}
        models.second = {{source = {json.dumps(sources[1])}, {table}}}
    """
    cache.mkdir(exist_ok=True)
    (path := cache / "weightlift.toml").write_text(config)
    with listening([*WEIGHTLIFT, "serve", "--config", path, "--port"], store.client_environment(url)) as port:
        first_token(port, "second")
        first_token(port, "first")
        measure.warm_up(2 << 30)
        began = time.perf_counter()
        first_token(port, "second")
        seconds = time.perf_counter() - began
        start = ask(port, "/api/models/second")["starts"][-1]
    assert (start["weight_swap"], start["standby"]) == (swaps, not swaps)
    return {"seconds": seconds, "ready": max(span["end"] for span in start["phases"])}
