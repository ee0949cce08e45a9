"""Lets vLLM load LoRA adapters from any source."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from .._folder import PrivateFolder
from .._plugin.files import Location


def install(locate: Callable[[str], Location]) -> None:
    """Patches vLLM to load through weightlift each adapter that is not a local folder.

    Only a worker that loads its model through weightlift calls this.
    """
    import msgspec
    from vllm.lora.worker_manager import WorkerLoRAManager

    original = getattr(WorkerLoRAManager._load_adapter, "__wrapped__", WorkerLoRAManager._load_adapter)

    @functools.wraps(original)
    def load_adapter(manager: Any, request: Any) -> Any:
        if os.path.isdir(os.path.expanduser(request.lora_path)):
            return original(manager, request)
        with _in_memory(locate(request.lora_path)) as folder:
            return original(manager, msgspec.structs.replace(request, lora_path=folder))

    WorkerLoRAManager._load_adapter = load_adapter


@contextlib.contextmanager
def _in_memory(location: Location) -> Iterator[str]:
    """A folder with the adapter's config, and a link to a file in memory that holds its weights."""
    import safetensors.torch

    folder = PrivateFolder(uuid.uuid4().hex)
    try:
        with location.open() as checkpoint, open(os.memfd_create("adapter"), "wb") as file:
            checkpoint._pull_small_files(folder.path)
            file.write(safetensors.torch.save(checkpoint.load()))
            file.flush()
            (folder.path / "adapter_model.safetensors").symlink_to(f"/proc/self/fd/{file.fileno()}")
            yield str(folder.path)
    finally:
        folder.release()
