from unittest import mock

import pytest

import tuner
from tuner.cluster import capacity
from tuner.spec.schema import Resources


@pytest.fixture(autouse=True)
def is_autoscaling(monkeypatch):
    """Replace Ray by a cluster of three live nodes, and return the mock of `is_autoscaling`."""
    node_resources = [{"CPU": 3}, {"CPU": 5, "GPU": 4}, {"CPU": 16, "GPU": 2}]
    nodes = [{"Alive": True, "Resources": amounts} for amounts in node_resources]
    monkeypatch.setattr(capacity, "ray", ray := mock.Mock())
    ray.nodes.return_value = [*nodes, {"Alive": False, "Resources": node_resources[2]}]
    ray.cluster_resources.return_value = {"CPU": 24, "GPU": 6}
    monkeypatch.setattr(capacity.ray_compat, "is_autoscaling", mock.Mock(return_value=False))
    return capacity.ray_compat.is_autoscaling


def count_workers(**resources):
    return capacity.WorkerCapacity(Resources(**resources)).count_workers()


@pytest.mark.parametrize(
    ("resources", "expected_count"),
    [
        ({}, 6),
        ({"threads": 2}, 4),
        ({"gpus": 1}, 1),
        ({"gpus": 0, "threads": 2}, 11),
        ({"gpus": 0, "cpus": 5, "threads": 2}, 2),
        ({"gpus_per_trial": 0.4}, 9),
        ({"gpus_per_trial": 0.25, "gpus": 2}, 8),
        ({"gpus_per_trial": 3}, 1),
    ],
)
def test_count_workers_sums_over_live_nodes(resources, expected_count):
    assert count_workers(**resources) == expected_count


@pytest.mark.parametrize(("key", "value"), [("gpus", 7), ("threads", 17), ("gpus_per_trial", 5)])
def test_worker_capacity_rejects_an_unsatisfiable_request(key, value):
    with pytest.raises(tuner.InputError, match=f"resources.{key} is {value}.* but"):
        count_workers(**{key: value})


def test_count_workers_exceeds_the_slots_of_an_autoscaling_cluster(is_autoscaling, monkeypatch):
    is_autoscaling.return_value = True
    assert [count_workers(), count_workers(gpus=8), count_workers(gpus=2)] == [12, 8, 2]
    monkeypatch.setattr(capacity, "_GROWTH_TIMEOUT_SECONDS", 0)
    assert count_workers() == 7
