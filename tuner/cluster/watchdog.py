"""Detection of a pack that hangs, in the process of its worker."""

import faulthandler
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import FrameType
from typing import BinaryIO

# Until an epoch has been timed, one call may compile a network or download weights.
SETUP_TIMEOUT_SECONDS = 1800.0
MIN_TIMEOUT_SECONDS = 600.0
TIMEOUT_EPOCH_COUNT = 10
_POLL_SECONDS = 0.25
_PACKAGE_PREFIX = f"{Path(__file__).parent.parent}{os.sep}"


def monitor_progress[T](
    reports: Iterator[T],
    timeout_seconds: float | None,
    traceback_path: Path,
    is_user_function: bool = False,
) -> Iterator[T]:
    """Yield from `reports`, and end this process if computing an item stops making progress.

    Time spent in the consumer does not count. On a timeout, the stack of each thread is written
    to `traceback_path`. `timeout_seconds` overrides the result of `compute_timeout`. With
    `is_user_function`, the first item has no default timeout, because it may be a whole training.
    """
    longest_interval = None
    with traceback_path.open("wb") as traceback_file:
        while True:
            start_time = time.monotonic()
            try:
                timeout = timeout_seconds or compute_timeout(longest_interval)
                is_exempt = is_user_function and not timeout_seconds and longest_interval is None
                with nullcontext() if is_exempt else exit_on_stall(timeout, traceback_file):
                    report = next(reports)
            except StopIteration:
                return
            longest_interval = max(longest_interval or 0, time.monotonic() - start_time)
            yield report


def compute_timeout(longest_interval: float | None) -> float:
    """Return the default timeout, given the longest time between reports (an epoch or more)."""
    if longest_interval is None:
        return SETUP_TIMEOUT_SECONDS
    return max(MIN_TIMEOUT_SECONDS, TIMEOUT_EPOCH_COUNT * longest_interval)


@contextmanager
def exit_on_stall(timeout_seconds: float, traceback_file: BinaryIO) -> Iterator[None]:
    """End this process if the calling thread makes no progress for `timeout_seconds`.

    The timer is faulthandler's, which fires even if the stalled call holds the GIL.
    """
    thread_id, stop_event = threading.get_ident(), threading.Event()

    def restart_timer() -> None:
        faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=traceback_file)

    def poll_stack() -> None:
        offsets: list[int] = []
        while not stop_event.wait(min(_POLL_SECONDS, timeout_seconds / 4)):
            previous_offsets = offsets
            is_active, offsets = _sample_stack(sys._current_frames().get(thread_id))
            if is_active or offsets != previous_offsets:
                restart_timer()

    restart_timer()
    poller = threading.Thread(target=poll_stack, daemon=True)
    poller.start()
    try:
        yield
    finally:
        stop_event.set()
        poller.join()
        faulthandler.cancel_dump_traceback_later()


def read_timeout_reason(traceback_path: Path) -> str | None:
    """Return the failure reason if `traceback_path` records a timeout, and remove the file."""
    text = ""
    with suppress(OSError):
        text = traceback_path.read_text("utf-8", errors="replace")
        traceback_path.unlink()
    if not (timeout := re.match(r"Timeout \((.+)\)!", text)):
        return None
    # Threads are listed newest first, so a user's training function precedes the monitored thread.
    pattern = re.compile(r" in (run_function|monitor_progress)$", re.MULTILINE)
    stack = next(filter(pattern.search, text.split("\n\n")), "")
    frame = re.search(r"File (.+)", stack)
    return (
        f"timeout: no progress for {timeout[1]} (h:mm:ss){f' at {frame[1]}' if frame else ''}; "
        "if one call needs longer, raise resources.timeout_seconds"
    )


def _sample_stack(frame: FrameType | None) -> tuple[bool, list[int]]:
    """Return whether the stack shows activity, and the bytecode offsets of this package's frames.

    Activity is a new call made by this package (such as the next step's loss), a new import, or
    a wait for a file lock, whose holder has its own timer. A loop inside a call is not activity.
    """
    is_active, offsets = False, []
    while frame is not None:
        caller = frame.f_back
        if frame.f_code.co_filename.startswith(_PACKAGE_PREFIX):
            offsets.append(frame.f_lasti)
        if caller and caller.f_code.co_filename.startswith((_PACKAGE_PREFIX, "<frozen importlib")):
            # The flag marks a frame as sampled: ids are reused, and a reference to the frame
            # would keep its tensors alive.
            is_active |= frame.f_trace_lines
            frame.f_trace_lines = False
        is_active |= frame.f_globals.get("__package__") == "filelock"
        frame = caller
    return is_active, offsets
