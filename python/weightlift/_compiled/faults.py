"""What a fault of a compile cache means for a start."""

import contextlib
import logging
import os
from collections.abc import Iterator

from .._errors import Error

CACHE_FAULTS = (Error, OSError, ValueError)


def must_store() -> bool:
    """Whether this is `serve --compile`, for which a start has failed unless its entry is stored."""
    return bool(os.environ.get("_WEIGHTLIFT_COMPILE_AHEAD"))


@contextlib.contextmanager
def warn_of_faults(logger: logging.Logger, failure: str) -> Iterator[None]:
    """Logs a fault of the local or the shared cache and goes on, since it costs only a compile."""
    try:
        yield
    except CACHE_FAULTS as error:
        logger.warning("weightlift %s a compile cache: %s", failure, str(error).replace("\nhint: ", "; "))
