"""Every use of a private or undocumented part of Ray. Review this module when Ray is upgraded."""

import json
import logging
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import node, parameter, ray_constants, services, utils, worker
from ray.experimental import internal_kv

from tuner.cluster.failures import classify_error_text
from tuner.protocols import FailureCause

# Each prestarted worker holds torch in memory, and a small study may never use it.
_MAX_PRESTARTED_WORKERS = 8
_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_NODE_FAILURE_TEXTS = ("node has died", "node died", "preempted", "unavailable", "sigterm")


def init_ray(**options: Any) -> None:
    """Call `ray.init` without publishing the command line or replacing the SIGTERM handler."""
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        # Ray lists the command line as the job's entrypoint, and it may hold a database password.
        # It also prints the raylets' warnings, about events that tuner reports, to standard output.
        with (
            mock.patch.object(utils, "get_entrypoint_name", lambda: "tuner"),
            mock.patch.object(worker, "listen_error_messages"),
        ):
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)


def start_head_node(
    directory: str, cpu_count: int | None, gpu_count: int | None, prestart_thread_count: int | None
) -> str:
    """Start the processes of a single-node Ray on loopback, and return its address.

    This patches Ray and the environment permanently, so only a supervisor process calls it.

    Args:
        directory: The directory for Ray's sockets and logs.
        cpu_count: The number of CPUs, or None for all.
        gpu_count: The number of GPUs, or None for all.
        prestart_thread_count: The CPUs of one worker, or None to start workers only on demand.
    """
    start_process = services.start_ray_process

    def start_process_with_prestart(command: list[str], *arguments: Any, **options: Any) -> Any:
        flags = dict(argument.partition("=")[::2] for argument in command)
        if resource_list := flags.get("--static_resource_list"):
            amounts = dict(batched(resource_list.split(","), 2, strict=True))
            limit = int(float(amounts.get("GPU", 0))) or _MAX_PRESTARTED_WORKERS
            count = min(int(float(amounts["CPU"])) // (prestart_thread_count or 1), limit)
            command = [*command, f"--num_prestart_python_workers={count}"]
        return start_process(command, *arguments, **options)

    if prestart_thread_count:
        os.environ |= {
            "RAY_enable_worker_prestart": "1",
            "RAY_preload_python_modules": "torch,ray.tune",
        }
        mock.patch.object(services, "start_ray_process", start_process_with_prestart).start()
    # Even with usage statistics disabled, the API server queries clouds' metadata addresses.
    mock.patch.object(node.Node, "start_api_server").start()
    # Without the dashboard's dependencies, the node's agent loads none of its modules.
    mock.patch.object(utils, "get_dashboard_dependency_error", ImportError).start()
    parameters = parameter.RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=cpu_count,
        num_gpus=gpu_count,
        object_store_memory=2**27,
        temp_dir=directory,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]  # Ray annotates this flag as str.
        no_monitor=True,
    )
    # Ray's fixed 30 s start-up timeout expires on a busy machine. This clock extends it to 300 s.
    slow_clock = mock.Mock(wraps=time, monotonic=lambda: time.monotonic() / 10)
    with mock.patch.object(node, "time", slow_clock):
        head = node.Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False)
    return str(head.gcs_address)


@contextmanager
def connect_to_loopback(address: str) -> Iterator[None]:
    """Connect to the Ray instance at the loopback `address`, without using any other address."""
    from ray.tune.execution import class_cache

    with (
        # This process read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER when it imported Ray.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # An actor with a runtime environment cannot use a prestarted worker. Local workers
        # inherit the variables that Tune would put in it.
        mock.patch.multiple(class_cache, DEFAULT_ENV_VARS={}, ENV_VARS_TO_PROPAGATE=()),
    ):
        try:
            init_ray(address=address, _node_ip_address="127.0.0.1")
            yield
        finally:
            ray.shutdown()


def is_autoscaling() -> bool:
    """Return whether the connected cluster has an autoscaler that may add nodes."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    # On a fixed cluster, version 1 reports each node as a type of its own, named node_ID.
    node_types = _read_autoscaler_v1_status().get("autoscaler_report", {}).get("active_nodes", {})
    return is_autoscaler_v2(True) or any(not name.startswith("node_") for name in node_types)


def get_autoscaler_decision(bundle: dict[str, float]) -> tuple[float, bool]:
    """Return the ID of the autoscaler's last update, and whether it adds no node for `bundle`.

    The caller must hold a pending placement group that consists of `bundle`.
    """
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated.autoscaler_pb2 import (  # type: ignore[attr-defined]
        GetClusterStatusReply,
    )

    if is_autoscaler_v2(True):
        reply = internal_kv.internal_kv_get_gcs_client().get_cluster_status(timeout_s=30)
        state = GetClusterStatusReply.FromString(reply).autoscaling_state
        infeasible_bundles = [
            dict(request.resources_bundle)
            for group in state.infeasible_gang_resource_requests
            for request in group.requests
        ]
        return state.last_seen_cluster_resource_state_version, bundle in infeasible_bundles
    # Version 1 does not report infeasible requests, only launches and attempts that failed.
    status = _read_autoscaler_v1_status()
    report = status.get("autoscaler_report", {})
    attempts = report.get("node_availability_summary", {}).get("node_availabilities", {})
    has_failed = any(not attempt["is_available"] for attempt in attempts.values())
    is_launching = report.get("pending_nodes") or report.get("pending_launches") or has_failed
    return status.get("time", 0), not is_launching


def _read_autoscaler_v1_status() -> dict[str, Any]:
    return dict(
        json.loads(internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    )


@contextmanager
def override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables` temporarily. Ray reads many of its settings only from the environment."""
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous_values.keys():
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def create_jobs_client(address: str) -> Any:
    """Return a `JobSubmissionClient` for `address` whose requests time out, unlike Ray's."""
    from ray.job_submission import JobSubmissionClient

    class TimeoutClient(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            read_timeout = 10 if endpoint == "/api/version" else 300
            return super()._do_request(method, endpoint, timeout=(5, read_timeout), **options)

    # Ray prefers this variable, and RAY_ADDRESS, to the constructor's argument.
    with override_environment({"RAY_API_SERVER_ADDRESS": address}):
        return TimeoutClient(address)


def pop_job_metadata(*private_keys: str) -> dict[str, str]:
    """Return the metadata of the current Ray job, and trim the config that its driver inherits.

    The driver's config loses `private_keys`, and the runtime environment, which Ray would
    otherwise copy to every node.
    """
    config = json.loads(os.environ[_JOB_CONFIG_VARIABLE])
    metadata: dict[str, str] = config["metadata"]
    inherited = {key: value for key, value in metadata.items() if key not in private_keys}
    trimmed_config = config | {"metadata": inherited, "runtime_env": {}}
    os.environ[_JOB_CONFIG_VARIABLE] = json.dumps(trimmed_config)
    return metadata


def get_working_directory_digest() -> str:
    """Return the content digest by which Ray names the current job's working directory."""
    return Path.cwd().name.removeprefix("_ray_pkg_")


def remove_ray_log_lines(job_log: str) -> list[str]:
    """Return the lines of `job_log` that the job printed, without those that Ray added."""
    pattern = re.compile(r"Running entrypoint for job |\d{4}-\d\d-\d\d \S+\s+INFO ")
    return [line for line in job_log.splitlines() if not pattern.match(line)]


def parse_worker_exit(error_text: str, was_training: bool) -> tuple[str, FailureCause]:
    """Return a one-line summary and the cause of a worker's exit, given Ray's error text.

    Tune keeps only the text of such an error, and Ray raises one exception type, ActorDiedError,
    both for a crashed process and for a lost node.
    """
    last_line = error_text.strip().rpartition("\n")[2] or "no reason"
    summary = re.split(r" (?:Worker exit detail|Some common causes)", last_line)[0][:300]
    is_crash = was_training and not any(text in error_text.lower() for text in _NODE_FAILURE_TEXTS)
    default_cause: FailureCause = "worker_crash" if is_crash else "node_failure"
    return summary, classify_error_text(error_text) or default_cause
