"""The launcher's adapter for `vllm serve`."""

import importlib
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from .launcher import import_any
from .standby import open_device

_START_METHOD_VARIABLE = "VLLM_WORKER_MULTIPROC_METHOD"
_COMMAND = "vllm.entrypoints.cli.main"
_SERVE_COMMAND = "vllm.entrypoints.cli.serve"
_PRELOADED_MODULES = (
    *(f"vllm.entrypoints.cli.{name}" for name in ("benchmark.main", "collect_env", "launch", "openai", "run_batch")),
    *(f"vllm.entrypoints.cli.{name}" for name in ("download_kernels", "preload", "snapshot")),
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    # This imports what nearly every architecture shares.
    "vllm.model_executor.models.llama",
)
# The variable in which vLLM lists a rank's cores for each OpenMP library, and the pattern of its value.
_AFFINITY_PATTERNS = {
    "GOMP_CPU_AFFINITY": r"(\d[\d ]*)",
    "KMP_AFFINITY": r".*proclist=\[(\d[\d,]*)\]",
    "OMP_PLACES": r"\{(\d[\d,]*)\}",
}

# The function that `_call_inspect` runs. A forked child inherits it, so it need not be pickled.
_inspect: Callable[[], Any] = lambda: None  # noqa: E731


def load() -> None:
    importlib.import_module(_COMMAND)
    import_any([_SERVE_COMMAND])


def preload() -> None:
    is_cpu = importlib.import_module("vllm.platforms").current_platform.is_cpu()
    import_any([*_PRELOADED_MODULES, "vllm.v1.worker.cpu_worker" if is_cpu else "vllm.v1.worker.gpu_worker"])
    if os.environ.get(_START_METHOD_VARIABLE) != "spawn":
        _fork_children()
        _fork_to_inspect()
    if is_cpu:
        os.register_at_fork(after_in_child=_follow_thread_settings)


def _fork_children() -> None:
    """Makes vLLM fork its processes unless that is unsafe.

    vLLM asks for `spawn` as a precaution, and each spawned process imports everything again.
    """
    utils = vars(importlib.import_module("vllm.utils.system_utils"))
    check = utils["_maybe_force_spawn"]

    def fork_unless_unsafe() -> None:
        os.environ[_START_METHOD_VARIABLE] = "spawn" if open_device() else "fork"
        check()  # It has more reasons to go back to `spawn`, such as Ray and NUMA binding.

    utils["_maybe_force_spawn"] = fork_unless_unsafe


def _call_inspect() -> Any:
    return _inspect()


def _fork_to_inspect() -> None:
    """Makes vLLM inspect a model's class in a forked child, unless a device is open.

    vLLM imports a model's class in a new interpreter the first time, to keep its own process clean.
    """
    registry = vars(importlib.import_module("vllm.model_executor.models.registry"))
    in_new_interpreter = registry["_run_in_subprocess"]

    def in_child(inspect: Callable[[], Any]) -> Any:
        global _inspect
        if open_device():
            return in_new_interpreter(inspect)
        _inspect = inspect
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(_call_inspect).result()

    registry["_run_in_subprocess"] = in_child


def _follow_thread_settings() -> None:
    """Applies the cores that vLLM has chosen for a CPU worker to a forked child.

    vLLM passes them in environment variables, which OpenMP read before the fork and does not read again.
    """
    for name, form in _AFFINITY_PATTERNS.items():
        if found := re.fullmatch(form, os.environ.get(name, "")):
            cores = [int(core) for core in re.findall(r"\d+", found[1])]
            os.sched_setaffinity(0, cores)
            sys.modules["torch"].set_num_threads(len(cores))


def _check_parser_names(settings: Any) -> None:
    """Has vLLM look up the parsers for tool calls and reasoning, which it does just before it listens."""
    server = sys.modules.get("vllm.entrypoints.launchers.launcher")
    validate = getattr(server, "validate_api_server_args", None)
    # The names that a plugin adds are unknown until its code has run.
    if validate and not settings.tool_parser_plugin and not settings.reasoning_parser_plugin:
        if settings.reasoning_parser:
            settings.structured_outputs_config.reasoning_parser = settings.reasoning_parser
        validate(settings)


def check(args: list[str]) -> None:
    """Runs the command up to the point where it would serve."""
    # With this flag, vLLM hands over to another package before it parses anything.
    if "--omni" not in args:
        importlib.import_module(_SERVE_COMMAND).ServeSubcommand.cmd = staticmethod(_check_parser_names)
        run(args)


def prefetch(args: list[str]) -> None:
    from .._vllm.prefetch import for_command

    for_command(args)


def run(args: list[str]) -> None:
    sys.argv = ["vllm", *args]
    sys.modules[_COMMAND].main()
