"""What a rank does only under the manager: it reports its phases, meets the others in private, and keeps to its share.

This is a part of the plugin because a rank that SGLang has spawned knows nothing of the manager's adapter.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed import bootstrap
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_context, get_device, get_parallel, get_schedule

from .._serve import reports

# Set by the manager's driver if `--mem-fraction-static` is meant as a fraction of the whole GPU.
_WHOLE_GPU_VARIABLE = "_WEIGHTLIFT_FRACTION_OF_WHOLE_GPU"
_MAX_FRACTION = 0.95


def install() -> None:
    _before("init_model_worker", _begin)
    _before("init_memory_pools", lambda: reports.phase("warm_up"))
    _before("init_all_cuda_graphs", lambda: reports.phase("compile"))
    _before("get_init_info", lambda: reports.phase("done"))
    bootstrap._resolve_dist_init_method = functools.partial(_meet_in_a_file, bootstrap._resolve_dist_init_method)


def _before(method: str, step: Callable[[], None]) -> None:
    original = getattr(Scheduler, method)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        step()
        return original(*arguments, **options)

    setattr(Scheduler, method, wrapper)


def _meet_in_a_file(usual: Callable[..., str], *, dist_port: int) -> str:
    """torch's TCP store would listen on every address, with no authentication, even for a single rank."""
    method = usual(dist_port=dist_port)
    if get_parallel().dist_init_addr or not method.startswith("tcp://"):
        return method
    if get_device().device == "cpu":
        # The ranks name their shared memory after this address.
        bootstrap._set_shm_master_env(method)
    return f"file://{reports.private_folder()}/ranks-{dist_port}"


def _begin() -> None:
    reports.phase("weights")
    if os.environ.get(_WHOLE_GPU_VARIABLE):
        _keep_to_share()


def _keep_to_share() -> None:
    """SGLang takes its fraction of what is free now, of which other models have left less than the whole GPU."""
    free, total = torch.cuda.mem_get_info()
    least_free = torch.tensor(free / total, device="cpu")
    # SGLang goes by the fullest GPU, and every rank must come to the same size.
    if (world := get_parallel().world_group).world_size > 1:
        torch.distributed.all_reduce(least_free, torch.distributed.ReduceOp.MIN, world.cpu_group)
    fraction = min(get_schedule().mem_fraction_static / float(least_free), _MAX_FRACTION)
    get_context().override("weightlift", mem_fraction_static=fraction)
