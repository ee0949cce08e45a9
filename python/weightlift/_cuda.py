"""Loads tensors to a GPU. torch allocates them on the caller's thread, and the native upload fills them."""

from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any

from . import _frameworks, _native
from ._errors import invalid, make_error
from ._requests import ReadRequest

AHEAD_ON_GPU = 256 << 20
"""How many bytes a stream reads ahead on a GPU that also holds a model. More is read ahead in pinned host memory."""


def gpu_of(options: Mapping[str, Any]) -> int | None:
    """The index of the GPU that `device` names, or None for the CPU."""
    device = options.get("device")
    text = f"cuda:{device}" if type(device) is int else str(device or "cpu").strip().lower()
    kind, colon, number = text.partition(":")
    if kind == "cpu":
        return None
    if kind != "cuda":
        raise make_error("unsupported", f"cannot load to the device {text!r}", "load to 'cpu', and call `.to`")
    if colon and not number.isdecimal():
        raise invalid(f"the device is {text!r}", "write 'cuda' or 'cuda:N'")
    if options.get("framework") == "numpy":
        raise invalid("numpy's arrays cannot be on a GPU", "leave out `framework` or `device`")
    torch = _frameworks.import_torch()
    if torch.version.hip:
        raise make_error("unsupported", "this torch is for ROCm, and only CUDA is supported", "load to 'cpu'")
    if not torch.version.cuda:
        raise make_error("device", f"torch {torch.__version__} was built without CUDA", "install a CUDA build of it")
    if not torch.cuda.is_available():
        hint = (
            "check `nvidia-smi` and CUDA_VISIBLE_DEVICES; a container needs the GPU, as `docker run --gpus all` gives"
        )
        raise make_error("device", f"there is no {text}: torch sees no GPU", hint)
    index: int = int(number) if colon else torch.cuda.current_device()
    if index >= (found := torch.cuda.device_count()):
        message = f"there is no {text}: this process sees {found} GPU{'s' * (found != 1)}"
        raise make_error("device", message, "GPUs count from zero; check CUDA_VISIBLE_DEVICES")
    return index


def has_room_to_stream(gpu: int, largest: int, total: int) -> bool:
    """Whether the GPU has enough free memory to stream `total` bytes of tensors, none larger than `largest`.

    The margin allows for an engine that holds one tensor while the next arrives, and may copy it.
    """
    free: int = _frameworks.import_torch().cuda.mem_get_info(gpu)[0]
    return free > 2 * min(AHEAD_ON_GPU, total) + 3 * largest


def stream_beside_a_model(checkpoint: _native.Checkpoint, gpu: int, request: ReadRequest) -> _native.Upload:
    """Starts an upload to a GPU that holds a model. It uses little GPU memory, and none once it has ended."""
    # GPUDirect Storage is off by default, because cuFile keeps its buffers on the GPU until the process ends.
    upload = checkpoint.upload(gpu, False, replace(request, gds=request.gds or "off"))
    upload.limit_ahead(AHEAD_ON_GPU)
    return upload


def receive(
    upload: _native.Upload, gpu: int, target_for: Callable[[str], Any] = lambda name: None
) -> Generator[tuple[str, Any], None, None]:
    """Gives `upload` its GPU memory, and yields each name and tensor once the tensor is complete.

    `target_for` is called with each name, in the same order. It returns the tensor to fill, or None to allocate one.
    """
    torch = _frameworks.import_torch()
    pending: deque[Any] = deque()
    try:
        while True:
            addresses = []
            for name, dtype, shape, _ in (wanted := upload.wanted()):
                if (target := target_for(name)) is None:
                    target = torch.empty(shape, dtype=_frameworks.torch_dtype(torch, dtype), device=f"cuda:{gpu}")
                pending.append(target)
                addresses.append(target.data_ptr())
                del target
            if addresses:
                # The allocator hands out blocks that this stream's earlier work may still be using.
                upload.give(addresses, torch.cuda.current_stream(gpu).cuda_stream)
            if (completed := upload.next()) is None:
                return
            yield completed, pending.popleft()
    except torch.cuda.OutOfMemoryError:
        needed = sum(nbytes for *_, nbytes in wanted)
    finally:
        # Close first, so that no tensor is freed while a copy to it is in progress.
        upload.close()
        pending.clear()
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(gpu)[0]
    message = f"the tensors need {needed / 2**30:.2f} GiB, and torch cannot get that of the {free / 2**30:.2f} GiB"
    hint = "use `shard`, `select` or a smaller `dtype`, or free the GPU's memory"
    raise make_error("out_of_memory", f"{message} free on cuda:{gpu}", hint)
