"""The weights phase of vLLM's own models and loaders, on real ranks, without the rest of an engine's start.

Run as a program in vLLM's environment, it imports vLLM once, and forks the ranks for each job on its input.
"""

import json
import os
import subprocess
import sys
import tempfile
import traceback
import zlib
from pathlib import Path
from typing import Any

from . import engines, measure, store
from .measure import Figures, Outcome

Job = dict[str, Any]


class Ranks:
    """Fails a run whose parameters differ from those that vLLM's default loader gives."""

    def __init__(self) -> None:
        python, environment = engines.ROOT / ".engines/vllm/bin/python", {**os.environ, **engines.VARIABLES}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(
            [python, "-m", __name__], cwd=engines.ROOT, env=environment, text=True, **pipes
        )
        self._expected: dict[str, list[int]] = {}

    def close(self) -> None:
        self._process.communicate()

    def run(
        self, folder: Path, source: str, loader: str, arguments: Job, url: str = "", touched: bool = False, **extra: Any
    ) -> Outcome:
        """`arguments` are vLLM's, and `extra` is the loader's extra config.

        With `touched`, the parameters are written once before the load, which leaves their page faults out of it.
        """
        measure.set_page_cache(folder.iterdir(), hot=True)
        variables = store.client_environment(url) if url else {}
        job = {"size": measure.size_of(folder), "touched": touched, "variables": variables}
        if (key := repr((folder, arguments))) not in self._expected:
            ranks = self._ask({**job, "arguments": {**arguments, "model": str(folder)}})
            self._expected[key] = [rank.get("checksum", -1) for rank in ranks]
        given = {"model": source, "load_format": loader, "model_loader_extra_config": extra}
        ranks = self._ask({**job, "arguments": {**arguments, **given}})
        if errors := [rank["error"] for rank in ranks if "error" in rank]:
            return str(errors[0])
        if [rank["checksum"] for rank in ranks] != self._expected[key]:
            return "wrong parameters"
        return {name: max(rank[name] for rank in ranks) for name in ranks[0].keys() - {"checksum"}}

    def _ask(self, job: Job) -> list[dict[str, Any]]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(job), file=self._process.stdin, flush=True)
        ranks: list[dict[str, Any]] = json.loads(self._process.stdout.readline())
        return ranks


def _load(job: Job, rank: int, ranks: int, scratch: str) -> Figures:
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    from weightlift._vllm import loader as plugin

    # As vLLM does on a CPU, each rank keeps to its own cores.
    os.sched_setaffinity(0, cores := sorted(os.sched_getaffinity(0))[rank::ranks])
    torch.set_num_threads(len(cores))
    # Ranks that differ in VLLM_DIST_IDENT do not set up shared memory, which a load does not use.
    os.environ.update(job["variables"], VLLM_DIST_IDENT=str(rank))
    handed: list[int] = []
    plugin._log_read = lambda checkpoint, taken: handed.append(taken)
    arguments = EngineArgs(skip_tokenizer_init=True, enforce_eager=True, max_model_len=128, **job["arguments"])
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(ranks, rank, f"file://{scratch}/ranks", rank, "gloo")
        ensure_model_parallel_initialized(arguments.tensor_parallel_size, arguments.pipeline_parallel_size)
        drafts = [config.speculative_config.draft_model_config] if config.speculative_config else []
        loader = get_model_loader(config.load_config)
        models = [(loader.create_model(config, each), each) for each in (config.model_config, *drafts)]
        parameters = [parameter.data for model, _ in models for parameter in model.parameters()]
        for parameter in parameters if job["touched"] else ():
            parameter.zero_()
        measure.warm_up(job["size"] // ranks // (2 if job["touched"] else 1))
        torch.distributed.barrier()
        with measure.metered() as figures:
            for model, model_config in models:
                get_model_loader(config.load_config).load_weights(model, model_config)
        torch.distributed.barrier()
    checksum = 0
    for parameter in parameters:
        checksum = zlib.crc32(parameter.contiguous().view(-1).view(torch.uint8).numpy(), checksum)
    return {**figures, "checksum": checksum, **({"handed": sum(handed) / job["size"]} if handed else {})}


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import vllm.engine.arg_utils  # noqa: F401
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for job in map(json.loads, sys.stdin):
        ranks = job["arguments"].get("tensor_parallel_size", 1) * job["arguments"].get("pipeline_parallel_size", 1)
        with tempfile.TemporaryDirectory() as scratch:
            for rank in range(ranks):
                if not os.fork():
                    try:
                        outcome: dict[str, Any] = _load(job, rank, ranks, scratch)
                    except Exception:
                        outcome = {"error": traceback.format_exc().splitlines()[-1][:100]}
                    Path(scratch, str(rank)).write_text(json.dumps(outcome))
                    os._exit(0)
            for _ in range(ranks):
                os.wait()
            outcomes = [json.loads(Path(scratch, str(rank)).read_text()) for rank in range(ranks)]
        print(json.dumps(outcomes), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
