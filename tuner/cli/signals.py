"""Handling of SIGINT and SIGTERM, which always end a command with exit code 130 or 143.

Raising an exception from a signal handler is not sufficient. Libraries catch or convert it, Ray
installs other handlers when it starts, and no handler runs while a call into Ray is blocked.
"""

import os
import signal
import sys
import threading
import time
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# An immediate exit loses no data, so cleanup is limited to this time.
_GRACE_SECONDS = 15
INTERRUPT_MESSAGE = "Interrupted. The same command continues from here."


class Interrupted(BaseException):
    """Raised on a signal in place of KeyboardInterrupt, which typer would handle itself."""


class SignalHandler:
    """Raises `Interrupted` in the main thread, and exits the process after a grace period."""

    def __init__(self) -> None:
        self._signal_number: int | None = None
        self._has_raised = self._is_closed = False
        self._main_thread_id = threading.get_ident()
        # Python writes each signal's number to this pipe, whichever handler is installed.
        self._wakeup_descriptor, write_descriptor = os.pipe()
        os.set_blocking(write_descriptor, False)
        signal.set_wakeup_fd(write_descriptor)
        for number in _SIGNALS:
            signal.signal(number, self._handle_signal)
        threading.Thread(target=self._enforce_shutdown, daemon=True).start()

    def close(self) -> int | None:
        """Stop raising `Interrupted`, and return the exit code if a signal was received."""
        self._is_closed = True
        return self._signal_number and 128 + self._signal_number

    def _handle_signal(self, number: int, _: FrameType | None) -> None:
        self._signal_number = self._signal_number or number
        is_cleaning_up = self._has_raised and sys.exception() is not None
        if not is_cleaning_up and not self._is_closed:
            self._has_raised = True
            raise Interrupted

    def _enforce_shutdown(self) -> None:
        """After a signal, send it again every second, and exit after _GRACE_SECONDS."""
        while (number := os.read(self._wakeup_descriptor, 1)[0]) not in _SIGNALS:
            pass
        self._signal_number = self._signal_number or number
        for _ in range(_GRACE_SECONDS):
            time.sleep(1)
            if not self._is_closed and signal.getsignal(number) == self._handle_signal:
                signal.pthread_kill(self._main_thread_id, number)
        print(INTERRUPT_MESSAGE, file=sys.stderr, flush=True)
        os._exit(128 + self._signal_number)
