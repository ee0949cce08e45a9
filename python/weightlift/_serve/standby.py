"""A process that has done an engine's imports, and forks a child for each start. It holds no model and no device."""

import contextlib
import ctypes
import json
import os
import selectors
import signal
import socket
import sys
import threading
from pathlib import Path

# The device files of AMD, Intel, Google, AWS and Huawei. NVIDIA's are left out, because NVML opens them too and
# survives a fork.
_DEVICES = ("/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/vfio/", "/dev/neuron", "/dev/davinci")
_CUDA_NOT_INITIALIZED = 3


def open_device() -> str | None:
    """Names an accelerator that this process has opened, and that a child of it therefore could not use."""
    torch = sys.modules.get("torch")
    if torch and any(hasattr(torch, kind) and getattr(torch, kind).is_initialized() for kind in ("cuda", "xpu")):
        return "a GPU"
    # Any library may have started the driver without torch knowing, even by counting the GPUs.
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED:
            return "a GPU"
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if (path := os.readlink(descriptor)).startswith(_DEVICES):
                return path
    return None


def prepare() -> None:
    """Readies this process to be forked. If that is unsafe it exits, and the manager does without a standby."""
    if device := open_device():
        sys.exit(f"the imports have opened {device}, which a forked process could not use")
    if others := [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]:
        sys.exit(f"the imports have started threads, which a fork would lose: {', '.join(others)}")


def fork_on_request(control: socket.socket) -> socket.socket:
    """Forks a child for each request on `control`. Returns only in a child, with its channel to the manager.

    A request has a process group's id, and the descriptors of the channel and of the child's output. The parent sends
    the child's exit status on that channel, and exits when `control` closes.
    """
    children: dict[int, socket.socket] = {}
    wakeup_writer, wakeup_reader = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    with control, wakeup_writer, wakeup_reader, selectors.PollSelector() as selector:
        selector.register(control, selectors.EVENT_READ)
        selector.register(wakeup_reader, selectors.EVENT_READ)
        while True:
            if selector.select()[0][0].fileobj is wakeup_reader:
                wakeup_reader.recv(4096)
                _reap(children)
                continue
            group, files, _, _ = socket.recv_fds(control, 4, 2)
            if not group:
                # A child that ends during the exit must not find the socket closed.
                signal.set_wakeup_fd(-1)
                sys.exit()
            channel = socket.socket(fileno=files[0])
            output = files[1]
            if (pid := os.fork()) == 0:
                for other in children.values():
                    other.close()
                _become_engine(int.from_bytes(group, "little"), output)
                return channel
            os.close(output)
            children[pid] = channel


def _reap(children: dict[int, socket.socket]) -> None:
    """Collects each child that has ended, and sends its wait status on its channel."""
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with children.pop(pid) as channel, contextlib.suppress(OSError):
                channel.sendall(json.dumps({"ended": status}).encode() + b"\n")


def _become_engine(group: int, output: int) -> None:
    """Sets up a new child: resets its signals, joins `group`, redirects its output and reseeds its generators."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        os.setpgid(0, group)
    except OSError:
        os._exit(1)  # The manager cancelled the start while the imports went on.
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    # Otherwise every start would sample the same text.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
