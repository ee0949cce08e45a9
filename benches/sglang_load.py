"""The weights phase inside SGLang. Run as a program, in SGLang's own environment, it makes one measurement."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

from . import engines, measure, store
from .measure import Figures, Outcome

VARIABLES = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "TORCHDYNAMO_DISABLE": "1"}
# A load calls none of SGLang's compiled kernels, which PyPI has only for CUDA.
STAND_INS = engines.ROOT / "tests/engines/sglang_stand_ins"


def run(loader: str, source: str, size: int, url: str) -> Outcome:
    python = engines.ROOT / ".engines/sglang/bin/python"
    if not python.exists():
        return "run scripts/install-engines sglang"
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, **engines.VARIABLES, **VARIABLES, **store.client_environment(url)}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STAND_INS), os.environ.get("PYTHONPATH")]))
        environment["SGLANG_CACHE_DIR"] = environment["TMPDIR"] = scratch
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/ranks"
        arguments = [str(python), "-m", __name__, loader, source, str(size)]
        done = subprocess.run(arguments, cwd=engines.ROOT, env=environment, capture_output=True, text=True)
    figures: Outcome = (
        done.stderr.splitlines()[-1][:100] if done.returncode else json.loads(done.stdout.splitlines()[-1])
    )
    return figures


def _measure(load_format: str, source: str, size: int) -> None:
    """Starts a rank in this process. It measures from when the model has been built until that has its weights."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_loader import loader
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import PortArgs, ServerArgs

    build = loader._initialize_model
    meter = ExitStack()
    measured: list[Figures] = []

    def build_and_begin(*arguments: Any, **options: Any) -> Any:
        model = build(*arguments, **options)
        # On a GPU the parameters are there already. Here, their first touch would be measured too.
        for parameter in model.parameters():
            parameter.data.zero_()
        measure.warm_up(size)
        measured.append(meter.enter_context(measure.metered()))
        return model

    def end(*_: Any) -> None:
        meter.close()
        print(json.dumps(measured[0]), flush=True)
        os._exit(0)

    loader._initialize_model = build_and_begin
    loader.DefaultModelLoader.postprocess_weights = staticmethod(end)
    load_plugins()
    options = {"device": "cpu", "attention_backend": "torch_native", "skip_tokenizer_init": True, "context_length": 128}
    server_args = ServerArgs(model_path=source, load_format=load_format, **options)
    server_args.resolve_once()
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    Scheduler(server_args, PortArgs.init_new(server_args))


if __name__ == "__main__":
    _measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))
