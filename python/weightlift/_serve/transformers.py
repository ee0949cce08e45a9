"""The launcher's adapter for `transformers serve`."""

import functools
import importlib
import json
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


def _sample_when_asked() -> None:
    """Makes a request's `temperature` and `top_p` count, even for a model that does not sample by default."""
    handler = getattr(sys.modules.get("transformers.cli.serving.utils"), "BaseHandler", None)
    if handler is None or not (build := getattr(handler, "_build_generation_kwargs", None)):
        return

    def build_with_sampling(self: object, body: dict[str, Any], *args: object, **kwargs: object) -> Any:
        settings = build(self, body, *args, **kwargs)
        temperature = body.get("temperature")
        is_asked = body.get("top_p") not in (None, 1) if temperature is None else float(temperature) > 0
        if is_asked and "do_sample" not in json.loads(body.get("generation_config") or "{}"):
            settings["do_sample"] = True
        return settings

    handler._build_generation_kwargs = build_with_sampling


def check(args: list[str]) -> None:
    """Runs the command with nothing behind it. The parser is made from the signature of `Serve`, so that is kept."""
    serve = importlib.import_module("transformers.cli.serve").Serve
    serve.__init__ = functools.wraps(serve.__init__)(lambda *_, **__: None)
    run(args)


def run(args: list[str]) -> None:
    """Runs the command. `args` end with `--uds PATH`, which is handled here because the command has no such flag."""
    *args, _, path = args
    _listen_on(path)
    _sample_when_asked()
    # Its `main` would first ask the network whether there is a newer version.
    sys.argv = ["transformers", *args]
    sys.modules[_COMMAND].app()
