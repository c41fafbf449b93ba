"""The Python API. Functions import heavy modules when called, so that commands start quickly.

Functions that open stored studies take two keywords:
    db: A SQLite or PostgreSQL URL. The default is `TUNER_DB`, or else `studies.db` in `home`.
    home: The directory of the studies' files. The default is `TUNER_HOME`, or else `tuner-runs`.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from search_spaces import Axis as Axis
from search_spaces import Family as Family

HomeDirectory = str | Path | None


class _StderrHandler(logging.Handler):
    """Prints each distinct message once, to `sys.stderr` as the progress display replaces it."""

    def __init__(self) -> None:
        super().__init__()
        self._messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._messages:
            self._messages.add(message)
            print(message, file=sys.stderr, flush=True)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the records of the logger `tuner`, unless the program has set its level."""
    logger, handler = logging.getLogger("tuner"), _StderrHandler()
    if logger.level != logging.NOTSET:
        yield
        return
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
