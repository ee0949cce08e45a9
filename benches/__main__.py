"""Times weightlift beside other loaders, and prints the medians as Markdown tables."""

import argparse
import math
from pathlib import Path

from . import measure
from .suites import SUITES, Bench

SHAPES = ["dense", "moe"]


def main() -> None:
    listed = "\n".join(f"  {name:20}{suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "scripts/bench", description=__doc__, epilog=f"suites:\n{listed}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
    parser.add_argument("--dir", type=Path, default=Path("target/bench"), help="for the models; its disk is measured")
    parser.add_argument("--gib", type=float, default=2, help="the size of each model")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--race-limit", type=float, metavar="SECONDS", help="make fewer runs of a longer race")
    parser.add_argument("--only", action="append", default=[], metavar="LOADER", help="may be repeated")
    parser.add_argument("--shape", choices=SHAPES, help="few large tensors or thousands of small ones; default: both")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the results of `disk` and `s3` there")
    arguments = parser.parse_args()
    if arguments.chart and (arguments.shape == "moe" or not {"disk", "s3"} & set(arguments.suites or SUITES)):
        parser.error("--chart needs the suite `disk` or `s3`, and the dense model")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}; there are {', '.join(SUITES)}")

    measure.isolate()
    measure.race_limit = arguments.race_limit or math.inf
    print(machine := f"{measure.machine()}; medians of {arguments.runs} runs")
    shapes = [arguments.shape] if arguments.shape else SHAPES
    bench = Bench(arguments.dir.resolve(), arguments.gib, arguments.runs, arguments.only, shapes)
    for name in arguments.suites or SUITES:
        SUITES[name](bench)
    bench.scratch().rmdir()
    if arguments.chart:
        from .chart import draw

        draw(bench.raced, machine, arguments.chart)


if __name__ == "__main__":
    main()
