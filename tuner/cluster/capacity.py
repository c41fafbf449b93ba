"""The resources of one worker, and the number of workers to request from a cluster."""

import logging
import math
import time
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from tuner.cluster import ray_compat
from tuner.errors import InputError
from tuner.spec.schema import Resources

logger = logging.getLogger(__name__)

_RECOUNT_SECONDS = 2.0
_MIN_GROWTH_WORKERS = 4
# A cluster that has not grown for this long is assumed to be at its maximum size.
_GROWTH_TIMEOUT_SECONDS = 600.0
# The first updates after a request can predate it.
_REJECTION_UPDATE_COUNT = 3
# (driver's node ID, resources) pairs, so that the executor does not repeat the preflight's wait.
_rejected_requests: set[tuple[str, str]] = set()


class WorkerCapacity:
    """The number of workers on the connected cluster, as its nodes join and leave.

    On an autoscaling cluster, the constructor waits until a node can run a worker.

    Attributes:
        bundle: The CPUs and GPUs of one worker.

    Raises:
        InputError: If the cluster can never satisfy `resources`.
    """

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._is_autoscaling = ray_compat.is_autoscaling()
        gpu_count = int(ray.cluster_resources().get("GPU", 0))
        if (resources.gpus or 0) > gpu_count and not self._is_autoscaling:
            raise InputError(
                f"resources.gpus is {resources.gpus}, but the cluster has {gpu_count}; "
                "lower or remove resources.gpus"
            )
        self.bundle: dict[str, float] = {"CPU": resources.threads}
        if resources.gpus != 0:
            self.bundle["GPU"] = resources.gpus_per_trial
        has_node = self._wait_for_node()
        if not has_node and self.use_gpu and not gpu_count and not resources.gpus:
            del self.bundle["GPU"]
            has_node = self._wait_for_node()
        if not has_node:
            settings = f"resources.threads is {resources.threads}"
            if resources.gpus_per_trial != 1:
                settings += f" and resources.gpus_per_trial is {resources.gpus_per_trial:g}"
            raise InputError(
                f"{settings}, but no node has {self.describe_worker()}; "
                "change resources, or add such a node"
            )
        self._slot_count, self._count_time, self._growth_time = 0, -math.inf, time.monotonic()

    @property
    def use_gpu(self) -> bool:
        """Whether workers train on GPUs."""
        return "GPU" in self.bundle

    def describe_worker(self) -> str:
        """Return the resources of one worker as text, such as "4 CPUs and 1 GPU"."""
        return " and ".join(
            f"{count:g} {name}{'s' * (count != 1)}" for name, count in self.bundle.items()
        )

    def list_eligible_nodes(self) -> list[dict[str, Any]]:
        """Return the live nodes that have the resources for at least one worker."""
        return [node for node in ray.nodes() if node["Alive"] and self._count_node_slots(node)]

    def count_slots(self) -> int:
        """Return how many workers fit on the live nodes. It is cached for _RECOUNT_SECONDS."""
        if time.monotonic() - self._count_time > _RECOUNT_SECONDS:
            slot_count = sum(map(self._count_node_slots, self.list_eligible_nodes()))
            if slot_count != self._slot_count:
                self._growth_time = time.monotonic()
            self._slot_count, self._count_time = slot_count, time.monotonic()
        return self._slot_count

    def count_workers(self) -> int:
        """Return the number of packs to run at once, which is at least 1.

        On an autoscaling cluster this exceeds the slot count, because the autoscaler adds nodes
        for the packs that are pending. Packs shrink as the count grows, so the excess drops to one
        pack when the cluster's size has stopped changing.
        """
        worker_count, resources = self.count_slots(), self._resources
        if self._is_autoscaling:
            is_growing = time.monotonic() - self._growth_time < _GROWTH_TIMEOUT_SECONDS
            worker_count += max(worker_count, _MIN_GROWTH_WORKERS) if is_growing else 1
        limits = {"CPU": resources.cpus or math.inf, "GPU": resources.gpus or math.inf}
        return max(self._count_bundles(limits, worker_count), 1)

    def _count_node_slots(self, node: dict[str, Any]) -> int:
        return self._count_bundles(node["Resources"])

    def _count_bundles(self, amounts: dict[str, float], limit: float = math.inf) -> int:
        # A fractional request cannot span two GPUs.
        counts = (
            amounts.get(name, 0) / size if size >= 1 else amounts.get(name, 0) * int(1 / size)
            for name, size in self.bundle.items()
        )
        return int(min(limit, *counts))

    def _wait_for_node(self) -> bool:
        """Return whether a node can run a worker, after asking any autoscaler to add one."""
        if self.list_eligible_nodes() or not self._is_autoscaling:
            return bool(self.list_eligible_nodes())
        description = self.describe_worker()
        request = (ray.get_runtime_context().get_node_id(), description)
        if request in _rejected_requests:
            return False
        logger.info("Waiting for the autoscaler to add a node with %s.", description)
        # Unlike request_resources, a placement group does not outlive a killed driver.
        group, update_ids = placement_group([self.bundle]), set[float]()
        try:
            while not self.list_eligible_nodes():
                update_id, is_rejected = ray_compat.get_autoscaler_decision(self.bundle)
                update_ids = {*update_ids, update_id} if is_rejected else set()
                if len(update_ids) >= _REJECTION_UPDATE_COUNT:
                    logger.info("The autoscaler cannot add a node with %s.", description)
                    _rejected_requests.add(request)
                    return False
                time.sleep(0.5)
        finally:
            remove_placement_group(group)
        return True
