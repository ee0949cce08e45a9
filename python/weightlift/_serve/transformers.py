"""The launcher's adapter for `transformers serve`."""

import functools
import importlib
import multiprocessing
import os
import sys
from typing import Any

from .launcher import import_any
from .standby import open_device

_COMMAND = "transformers.cli.transformers"
_PRELOADED_MODULES = (
    "accelerate",
    "uvicorn",
    "transformers.cli.serving.chat_completion",
    "transformers.cli.serving.completion",
    "transformers.cli.serving.response",
    "transformers.cli.serving.server",
    "transformers.cli.serving.systemone",
    "transformers.cli.serving.transcription",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.processing_auto",
    # This imports what nearly every architecture shares.
    "transformers.models.llama.modeling_llama",
)


def load() -> None:
    # Otherwise asking torch whether there is a GPU starts the driver, after which no fork can use one.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    importlib.import_module(_COMMAND)
    import_any(["transformers.cli.serving.model_manager"])


def preload() -> None:
    import_any(_PRELOADED_MODULES)
    if manager := sys.modules.get("transformers.cli.serving.model_manager"):
        vars(manager)["multiprocessing"] = _ForkingMultiprocessing()


class _ForkingMultiprocessing:
    """Replaces `multiprocessing` in the server, so that it forks the model's process unless a device is open.

    A spawned process would import everything again.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(multiprocessing, name)

    def get_context(self, method: str | None = None) -> Any:
        return multiprocessing.get_context(method if open_device() else "fork")


def _listen_on(path: str) -> None:
    """Makes every uvicorn server in this process take the Unix socket in place of its host and port."""
    config = importlib.import_module("uvicorn").Config
    config.__init__ = functools.partialmethod(config.__init__, uds=path)


def check(args: list[str]) -> None:
    """Runs the command with nothing behind it. The parser is made from the signature of `Serve`, so that is kept."""
    serve = importlib.import_module("transformers.cli.serve").Serve
    serve.__init__ = functools.wraps(serve.__init__)(lambda *_, **__: None)
    run(args)


def run(args: list[str]) -> None:
    """Runs the command. `args` end with `--uds PATH`, which is handled here because the command has no such flag."""
    *args, _, path = args
    _listen_on(path)
    # Its `main` would first ask the network whether there is a newer version.
    sys.argv = ["transformers", *args]
    sys.modules[_COMMAND].app()
