"""Calls the functions of a module in an environment of its own, each in a fork of a process that has imported it.

So the tests pay for its imports once. Run as a program, this is the other end.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

HERE = Path(__file__).parent
# What the CPU build of vLLM needs to stay small and on loopback.
VLLM = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
# What SGLang needs to run on a CPU with none of its compiled kernels, and on loopback.
SGLANG = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "engines/sglang_stand_ins"), os.environ.get("PYTHONPATH")])),
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
SGLANG_ARGS = ["--device", "cpu", "--attention-backend", "torch_native", "--disable-overlap-schedule"]
SGLANG_ARGS += ["--context-length", "256"]
# How the names start of the variables that each call takes from the test.
PASSED_ON = ("AWS_", "HF_", "TMPDIR")


def program(engine, name="python"):
    path = HERE.parent / ".engines" / engine / "bin" / name
    assert path.exists(), f"run scripts/install-engines {engine}"
    return path


class Failed(Exception):
    """Holds the traceback from the other process."""


class Forks:
    def __init__(self, python, path, home, **variables):
        """`path` is the module's, from this folder."""
        module, folder = Path(path).stem, (HERE / path).parent
        environment = {**os.environ, "HOME": str(home), **variables}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        arguments = [python, __file__, module]
        self._process = subprocess.Popen(arguments, env=environment, start_new_session=True, **pipes)

    def __getattr__(self, function):
        def call(*arguments, **options):
            variables = {name: value for name, value in os.environ.items() if name.startswith(PASSED_ON)}
            print(
                json.dumps([function, arguments, options, variables], default=str), file=self._process.stdin, flush=True
            )
            succeeded, result = json.loads(self._process.stdout.readline())
            if not succeeded:
                raise Failed(result)
            return result

        return call

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def serve(name):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module = importlib.import_module(name)
    for line in sys.stdin:
        function, arguments, options, variables = json.loads(line)
        reply = os.fdopen(os.memfd_create("reply"), "w+")
        if not (child := os.fork()):
            os.environ.update(variables)
            try:
                json.dump([True, getattr(module, function)(*arguments, **options)], reply)
            except BaseException:
                json.dump([False, traceback.format_exc()], reply)
            reply.flush()
            sys.exit()
        status = os.waitpid(child, 0)[1]
        reply.seek(0)
        print(reply.read() or json.dumps([False, f"the process ended with status {status}"]), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
