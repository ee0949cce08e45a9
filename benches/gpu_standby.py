"""Shows that a process forked from a standby can use the GPU. Run as a program, this is the standby."""

import json
import os
import socket
import subprocess
import sys
import time

import torch

from . import gpu
from .loaders import Task
from .measure import Figures


def start(task: Task) -> Figures:
    """Plays the manager. Measures from the request for a fork to the first logits, with the start of CUDA."""
    gpu.prepare(task)
    (control, theirs), (channel, childs) = socket.socketpair(), socket.socketpair()
    with subprocess.Popen([sys.executable, "-m", __name__, task.source], stdin=theirs.fileno()), control:
        theirs.close()
        if not control.recv(1):
            raise RuntimeError("the standby did not start")
        began = time.perf_counter()
        socket.send_fds(control, [os.getpgrp().to_bytes(4, "little")], [childs.fileno(), sys.stderr.fileno()])
        childs.close()
        if (reply := json.loads(channel.makefile().readline())) != "logits":
            raise RuntimeError(f"the forked process failed: {reply}")
        return {"seconds": time.perf_counter() - began}


def _stand_by(source: str) -> None:
    from weightlift._serve import standby, transformers
    from weightlift.transformers import from_pretrained

    control = socket.socket(fileno=os.dup(0))
    transformers.load()
    transformers.preload()
    standby.prepare()
    control.sendall(b"\n")
    channel = standby.fork_on_request(control)
    gpu.start_cuda()
    with torch.no_grad():
        from_pretrained(source, device=gpu.DEVICE)(torch.tensor([[1]], device=gpu.DEVICE)).logits.cpu()
    channel.sendall(b'"logits"\n')
    os._exit(0)


if __name__ == "__main__":
    _stand_by(sys.argv[1])
