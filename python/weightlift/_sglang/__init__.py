"""The plugin behind `sglang serve SOURCE --load-format weightlift`."""

import sys

FORMAT = "weightlift"


def register() -> None:
    """Adds the load format. SGLang calls this once in each of its processes, whatever the load format.

    SGLang's modules read variables as they are imported, so this imports none that the process has not.
    """
    from sglang.srt.server_args import add_load_format_choices

    from .._serve import reports
    from . import arguments

    add_load_format_choices([FORMAT])
    arguments.install()
    if reports.has_manager() and "sglang.srt.managers.scheduler" in sys.modules:
        from . import startup

        startup.install()
