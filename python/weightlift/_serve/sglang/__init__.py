"""The launcher's adapter for `sglang serve`. Its arguments end with `--uds PATH`, which SGLang has no flag for."""

import importlib
import os
import sys
from typing import Any

from ..._sglang.arguments import accept_name
from .. import reports
from ..launcher import import_any
from . import compile_cache, forking, listening

_COMMAND = "sglang.launch_server"
_SERVER = "sglang.srt.entrypoints.http_server"
_PRELOADED_MODULES = (
    "sglang.srt.arg_groups.pipeline",
    "sglang.srt.entrypoints.openai.serving_responses",
    # This imports every architecture.
    "sglang.srt.models.registry",
    "sglang.srt.managers.tp_worker",
    "weightlift._sglang.loader",
)


def load() -> None:
    # Otherwise asking torch whether there is a GPU starts the driver, after which no fork can use one.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    with forking.noting_variables():
        importlib.import_module(_COMMAND)
        importlib.import_module(_SERVER)


def preload() -> None:
    with forking.noting_variables():
        import_any(_PRELOADED_MODULES)
    forking.install(compile_cache.FOLDERS)


def prefetch(args: list[str]) -> None:
    compile_cache.prefetch(args)


def check(args: list[str]) -> None:
    _parse(args)


def run(args: list[str]) -> None:
    server_args = _parse(args)
    accept_name(server_args.served_model_name)
    cache = compile_cache.restore(args)
    server = sys.modules[_SERVER]
    listening.listen_on(args[-1], server, server_args)
    _end_plainly()
    _follow_warm_up(server, cache)
    sys.modules[_COMMAND].run_server(server_args)


def _parse(args: list[str]) -> Any:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    server_args = prepare_server_args([*args[:-2], "--host", "127.0.0.1", "--port", str(listening.unused_port())])
    listening.refuse_other_servers(server_args)
    return server_args


def _follow_warm_up(server: Any, cache: compile_cache.KernelCache | None) -> None:
    """The server sends itself a first request. Once that is answered, the kernels that a start needs are compiled."""
    warm_up = server._wait_and_warmup
    mark_up = server._mark_server_up

    def begin(*arguments: Any, **options: Any) -> None:
        reports.phase("warm_up")
        warm_up(*arguments, **options)

    def end(*arguments: Any) -> None:
        if cache:
            cache.store()
        reports.phase("done")
        mark_up(*arguments)

    server._wait_and_warmup = begin
    server._mark_server_up = end


def _end_plainly() -> None:
    """Makes SGLang exit at once, and with a status, when it is stopped or a rank fails."""
    # It would send itself SIGKILL, and the manager would blame a watchdog and not read the log.
    process = importlib.import_module("psutil").Process
    kill = process.kill
    process.kill = lambda target: os._exit(1) if target.pid == os.getpid() else kill(target)
    # The manager has drained it already, and signals the ranks too, which it would take for a crash.
    sys.modules["sglang.srt.managers.tokenizer_manager"].SignalHandler.sigterm_handler = lambda *_: os._exit(0)
    # It would hold the GPUs for a minute after a crash, to dump their state.
    for name in ("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH"):
        os.environ.setdefault(name, "0")
