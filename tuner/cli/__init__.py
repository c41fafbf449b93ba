"""The command line: thin commands over the Python API, each importing only what it needs."""

import io
import sys

from tuner.cli.commands import app
from tuner.cli.signals import INTERRUPT_MESSAGE, SignalHandler
from tuner.errors import InputError, StudyError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr, a character that the locale cannot encode is escaped.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal_handler = SignalHandler()
    try:
        app(prog_name="tuner")
    except BaseException as error:
        # After a signal, any error is attributed to it, since it may have reached Ray too.
        if exit_code := signal_handler.close():
            _exit_with_message(INTERRUPT_MESSAGE, exit_code)
        if not isinstance(error, InputError | StudyError | OSError):
            raise
        _exit_with_message(f"error: {error}", 2 if isinstance(error, InputError) else 1)


def _exit_with_message(message: str, exit_code: int) -> None:
    print(message, file=sys.stderr)
    sys.exit(exit_code)
