"""The `weightlift` command."""

import os
import signal
import sys

from . import _native


def main() -> int:
    # Let Ctrl-C end the process: Python's own handler would not run until the native command had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # `serve` looks for its engines in this interpreter's environment first.
    os.environ["_WEIGHTLIFT_PYTHON"] = sys.executable
    return _native.main(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
