"""Checks of a cluster's nodes for problems that would otherwise fail or hang a study later."""

import logging
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tuner.cluster.capacity import WorkerCapacity
from tuner.errors import InputError, StudyError
from tuner.spec.loader import get_referenced_path, iter_path_fields
from tuner.spec.schema import Study

logger = logging.getLogger(__name__)

_PACKAGES = ("tuner", "torch", "numpy")
_PROBE_TIMEOUT_SECONDS = 60.0
_LOW_DISK_BYTES = 2**30


def check_cluster(study: Study, home: Path) -> int:
    """Check every node that has the resources to train `study`, and return their number.

    Args:
        study: The study whose resources and files the nodes need.
        home: The value of TUNER_HOME.

    Raises:
        InputError: If a node has another package version, or cannot access `home` or a file.
        StudyError: If a node does not respond.
    """
    nodes = WorkerCapacity(study.resources).list_eligible_nodes()
    paths = {
        str(get_referenced_path(fields[key]))
        for name, fields, key in iter_path_fields(study.model_dump())
        # Only the driver reads the data source. Workers read the decoded copy in TUNER_HOME.
        if not name.startswith(("data.", "noise."))
    }
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=".preflight-", dir=home) as marker:
        results = _probe_nodes(nodes, marker.name, sorted(paths))
    for node, result in zip(nodes, results, strict=True):
        _validate_probe_result(_describe_node(node), result, home)
    return len(nodes)


def _probe_nodes(
    nodes: list[dict[str, Any]], marker_path: str, paths: list[str]
) -> list[dict[str, Any]]:
    # A nested function is pickled by value, so it also runs on a node that lacks tuner.
    def probe_node(packages: tuple[str, ...]) -> dict[str, Any]:
        return {
            "versions": {
                name: next((package.version for package in metadata.distributions(name=name)), "")
                for name in packages
            },
            "is_shared": Path(marker_path).exists(),
            "is_writable": os.access(Path(marker_path).parent, os.W_OK),
            "unreadable_paths": [path for path in paths if not os.access(path, os.R_OK)],
            "free_bytes": shutil.disk_usage(tempfile.gettempdir()).free,
        }

    task = ray.remote(num_cpus=0)(probe_node)
    strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    futures = [task.options(scheduling_strategy=item).remote(_PACKAGES) for item in strategies]
    ray.wait(futures, num_returns=len(futures), timeout=_PROBE_TIMEOUT_SECONDS)
    results = []
    for node, future in zip(nodes, futures, strict=True):
        try:
            results.append(ray.get(future, timeout=1))
        except ray.exceptions.RayError as error:
            raise StudyError(
                f"{_describe_node(node)} did not respond ({type(error).__name__}); "
                "restart it, or remove it from the cluster"
            ) from None
    return results


def _validate_probe_result(node: str, result: dict[str, Any], home: Path) -> None:
    for package, version in result["versions"].items():
        # The local version label is ignored, so that a CPU build can drive CUDA builds.
        expected_version = metadata.version(package).partition("+")[0]
        if version.partition("+")[0] != expected_version:
            installed = f"{package} {version}" if version else f"no {package}"
            raise InputError(f"{node} has {installed}; install {package}=={expected_version} there")
    if not result["is_shared"]:
        raise InputError(
            f"TUNER_HOME is {home}, which {node} does not share; "
            "use a directory that every node mounts at the same path"
        )
    if not result["is_writable"]:
        raise InputError(f"TUNER_HOME is {home}, which {node} cannot write; grant its user access")
    if result["unreadable_paths"]:
        raise InputError(
            f"{node} cannot read {result['unreadable_paths'][0]}; "
            "move the file to a shared directory, or upload it with tuner submit"
        )
    if result["free_bytes"] < _LOW_DISK_BYTES:
        free_megabytes = result["free_bytes"] // 2**20
        logger.warning("The temporary directory of %s has %d MB free.", node, free_megabytes)


def _describe_node(node: dict[str, Any]) -> str:
    return f"the node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
