"""Tests and times weightlift on this machine's GPU, and writes one report in Markdown."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import gpu_races, measure, models

KIT = Path(__file__).parents[1]
SECONDS = 440
"""For all the steps together. Each may use what earlier ones left of their own limits."""


@dataclass(frozen=True)
class Step:
    name: str
    seconds: int
    run: Callable[[Path, int, float], None]
    """Takes the model's folder, the most rounds, and the seconds that it may take. It prints its part of the report."""


def command(words: list[str], seconds: float) -> None:
    """Prints the output, and raises if the command fails or takes too long."""
    with subprocess.Popen(
        words, cwd=KIT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate(timeout=5)[0]}\nstopped after {seconds:.0f} s"
    print(f"\n```text\n{output.strip()}\n```")
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)


def doctor(folder: Path, _: int, seconds: float) -> None:
    command([sys.executable, "-m", "weightlift", "doctor", str(folder)], seconds)


def tests(_folder: Path, _: int, seconds: float) -> None:
    workers = min(8, len(os.sched_getaffinity(0)))
    command([sys.executable, "-m", "pytest", "tests/cuda", "-q", "--tb=short", f"-n{workers}"], seconds)


STEPS = (
    Step("doctor", 15, doctor),
    Step("tests", 70, tests),
    Step("standby", 25, lambda folder, _, seconds: gpu_races.standby(folder, 1, seconds)),
    Step("from_pretrained", 45, gpu_races.from_pretrained),
    Step("s3", 45, partial(gpu_races.tensors, "s3")),
    Step("hot", 110, partial(gpu_races.tensors, "hot")),
    Step("cold", 130, partial(gpu_races.tensors, "cold")),
)


def run_steps(steps: list[Step], folder: Path, runs: int, deadline: float) -> list[str]:
    """Returns the names of the steps that failed."""
    failed = []
    for index, step in enumerate(steps):
        began = time.monotonic()
        limit = (deadline - began) * step.seconds / sum(later.seconds for later in steps[index:])
        print(f"{step.name}: at most {limit:.0f} s", file=sys.stderr)
        print(f"\n## {step.name}")
        try:
            step.run(folder, runs, limit)
        except Exception as error:
            failed.append(step.name)
            print("\nFailed:", *traceback.format_exception_only(error), end="")
        print(f"\nThis step took {time.monotonic() - began:.0f} s of {limit:.0f}.", flush=True)
    return failed


def main() -> None:
    names = [step.name for step in STEPS]
    parser = argparse.ArgumentParser("run", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("weightlift-gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--step", action="append", choices=names, help="may be repeated; default: all")
    parser.add_argument("--gib", type=float, default=14.9, help="the model's size; default: %(default)s, or 16 GB")
    parser.add_argument("--runs", type=int, default=3, help="the most rounds of each race; default: %(default)s")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all the steps; default: %(default)s")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds

    measure.isolate()
    steps = [step for step in STEPS if step.name in (arguments.step or names)]
    with arguments.report.open("w") as report, contextlib.redirect_stdout(report):
        print(f"# weightlift {(KIT / 'COMMIT').read_text().strip()}\n\n{measure.machine()}")
        folder = models.model(KIT / "bench/models", "dense", arguments.gib)
        failed = run_steps(steps, folder, arguments.runs, deadline)
    print(f"wrote {arguments.report}", file=sys.stderr)
    if failed:
        sys.exit(f"error: these steps failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
