"""The command line of a worker."""

import argparse
from pathlib import Path


def new_parser(engine: str) -> argparse.ArgumentParser:
    """A parser with the arguments that the manager gives every worker."""
    parser = argparse.ArgumentParser(engine, allow_abbrev=False, add_help=False, usage=argparse.SUPPRESS)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--served-model-name", required=True)
    parser.add_argument("--uds", required=True)
    return parser


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("it is not a whole number")
    return int(text)


def positive_number(text: str) -> int:
    if not (number := whole_number(text)):
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number
