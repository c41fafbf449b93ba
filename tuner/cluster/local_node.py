"""A private single-node Ray instance, which starts in the background and ends with the driver.

A supervisor process starts Ray in a new process group. When its standard input closes, as it also
does if the driver is killed, it kills that group. The driver's side does not import Ray.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tuner.errors import StudyError

if TYPE_CHECKING:
    from tuner.spec.schema import Resources

LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    # With clusters enabled, Ray replaces 127.0.0.1 by the routable address, which it finds by
    # connecting to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray reads the token once per process, so all local instances use the same one.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_AUTH_MODE": "token",
}
_NODE_ENVIRONMENT = {
    # Ray's default of 15 starves the workers on a busy machine.
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    # Otherwise each worker leaves the supervisor's process group.
    "RAY_process_group_cleanup_enabled": "0",
    # Tune's setting for trainables that use Lightning.
    "PL_DISABLE_FORK": "1",
}
_SUPERVISOR_SCRIPT = (
    f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    "from tuner.cluster.local_node import run_supervisor; run_supervisor(*sys.argv[1:])"
)


class LocalNode:
    """Starts Ray on loopback without waiting for it. Leaving the context kills all its processes.

    Args:
        resources: The CPUs and GPUs that Ray may use, and the threads of one worker.
        prestart_workers: Whether to start workers and import torch in them before any task exists.
    """

    def __init__(self, resources: Resources, prestart_workers: bool = True) -> None:
        environment = os.environ | LOCAL_ENVIRONMENT | _NODE_ENVIRONMENT
        if prestart_workers:
            # Ray would set this only when a task arrives, which is after the import.
            environment.setdefault("OMP_NUM_THREADS", str(resources.threads))
        options = {
            "cpu_count": resources.cpus,
            "gpu_count": resources.gpus,
            "prestart_thread_count": resources.threads if prestart_workers else None,
        }
        # TMPDIR is not used, because its path may be too long for a Unix socket.
        self._directory = Path(tempfile.mkdtemp(prefix="tuner-ray-", dir="/tmp"))
        with (self._directory / "supervisor.log").open("w") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", _SUPERVISOR_SCRIPT, self._directory, json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=environment,
                text=True,
                start_new_session=True,
            )

    @cached_property
    def address(self) -> str:
        """Ray's HOST:PORT. The first access waits for Ray, and raises StudyError if it failed."""
        for line in self._process.stdout or ():
            if line.startswith("address "):
                return line.split()[1]
        log_text = (self._directory / "supervisor.log").read_text(errors="replace")
        last_line = log_text.strip().rpartition("\n")[2]
        raise StudyError(
            f"the local Ray instance did not start: {last_line}; "
            "to train without Ray, set resources.executor to in_process"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process, suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        shutil.rmtree(self._directory, ignore_errors=True)


def run_supervisor(directory: str, options_json: str) -> None:
    """Start Ray and print its address. When standard input closes, kill this process group."""

    def wait_for_driver_exit() -> None:
        sys.stdin.read()
        shutil.rmtree(directory, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    (watcher := threading.Thread(target=wait_for_driver_exit)).start()
    try:
        from tuner.cluster.ray_compat import start_head_node

        # Ray makes its directory world-writable, so it gets one inside the private directory.
        address = start_head_node(f"{directory}/ray", **json.loads(options_json))
        print(f"address {address}", flush=True)
        watcher.join()
    except Exception:
        traceback.print_exc()
        os.killpg(0, signal.SIGKILL)
