"""The process that the GPU's tests run in. With the stand-in, torch's allocator and streams are put on top of that."""

import contextlib
import ctypes
import gc
import importlib
import os
import types
import warnings
import weakref
from ctypes import byref, c_long, c_size_t, c_void_p
from pathlib import Path

if IS_STAND_IN := "STAND_IN" in os.environ:
    # torch would bring its own libcufile, which then answers to that name.
    cuda, cufile = (ctypes.CDLL(name) for name in ("libcuda.so.1", "libcufile.so.0"))

import pytest
import torch
from support import eventually

import weightlift


class StandIn(torch.overrides.TorchFunctionMode):
    """Its attributes are the libraries' counters. Tensors on its GPUs are host tensors that say otherwise."""

    recycles = False
    """Whether new tensors are blocks that the current stream has yet to finish with, as torch's may be."""

    def __init__(self):
        super().__init__()
        assert cuda.cuInit(0) == 0
        self.contexts, self.streams = [c_void_p(), c_void_p()], [c_void_p(), c_void_p()]
        for index, (context, stream) in enumerate(zip(self.contexts, self.streams, strict=True)):
            assert cuda.cuDevicePrimaryCtxRetain(byref(context), 100 + index) == 0
            assert self.call(index, cuda.cuStreamCreate, byref(stream), 1) == 0
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
        torch.cuda.current_device, torch.cuda.empty_cache = lambda: 0, lambda: None
        torch.cuda.current_stream = lambda index: types.SimpleNamespace(cuda_stream=self.streams[index].value)
        torch.cuda.mem_get_info, torch.cuda.synchronize = self.memory, lambda: None

    def counter(self, name):
        return c_long.in_dll(cufile, f"stand_in_{name}")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self.counter(name).value

    def call(self, index, function, *arguments):
        cuda.cuCtxPushCurrent_v2(self.contexts[index])
        try:
            return function(*arguments)
        finally:
            cuda.cuCtxPopCurrent_v2(byref(c_void_p()))

    def memory(self, index):
        self.call(index, cuda.cuMemGetInfo_v2, byref(free := c_size_t()), byref(total := c_size_t()))
        return free.value, total.value

    def allocate(self, index, like):
        if self.call(index, cuda.cuMemAlloc_v2, byref(address := c_void_p()), c_size_t(like.nbytes)):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        if self.recycles:
            self.call(index, cuda.stand_in_scribble, address, self.streams[index])
        memory = (ctypes.c_char * like.nbytes).from_address(address.value)
        weakref.finalize(memory, self.call, index, cuda.cuMemFree_v2, address)
        return torch.frombuffer(memory, dtype=torch.uint8).view(like.dtype).view(like.shape)

    def move(self, tensor, index, dtype):
        tensor = tensor.to(dtype=dtype)
        is_there = cuda.stand_in_gpu_of(c_void_p(tensor.data_ptr())) == index
        return tensor if is_there or not tensor.numel() else self.allocate(index, tensor).copy_(tensor)

    def __torch_function__(self, function, kinds, arguments=(), options=None):
        options = dict(options or {})
        options.pop("pin_memory", None)
        if function == torch.Tensor.device.__get__ and type(arguments[0]) is torch.Tensor:
            index = cuda.stand_in_gpu_of(c_void_p(arguments[0].data_ptr()))
            return torch.device("cuda", index) if index >= 0 else function(*arguments)
        if function is torch.Tensor.to:
            device = torch._C._nn._parse_to(*arguments[1:], **options)[0]
            if device and device.type == "cuda":
                return self.move(arguments[0], device.index or 0, options.get("dtype"))
        if str(options.get("device")).startswith("cuda"):
            index = torch.device(options.pop("device")).index or 0
            if function is torch.empty and (like := function(*arguments, **options, device="meta")).numel():
                return self.allocate(index, like)
            options["device"] = "cpu"
        return function(*arguments, **options)

    @contextlib.contextmanager
    def pausing(self):
        """No copy ends meanwhile."""
        self.counter("paused").value = 1
        try:
            yield
        finally:
            self.counter("paused").value = 0

    def assert_clean(self):
        """Only torch's own two contexts and streams are left."""
        gc.collect()
        assert self.violations == 0
        eventually(lambda: (self.objects, self.holds, self.files) == (2, 2, 0), 10)


def run(module, test, driver, arguments, **variables):
    """Returns the reason, if the test skips."""
    warnings.simplefilter("error", weightlift.LoadWarning)
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "GLOO_SOCKET_IFNAME": "lo", **variables}
    arguments = {name: Path(value) if name == "tmp_path" else value for name, value in arguments.items()}
    stand_in = StandIn() if IS_STAND_IN else None
    try:
        with stand_in or contextlib.nullcontext():
            getattr(importlib.import_module(module), test)(**arguments, **{driver: stand_in})
    except pytest.skip.Exception as skipped:
        return skipped.msg
    if stand_in:
        stand_in.assert_clean()
