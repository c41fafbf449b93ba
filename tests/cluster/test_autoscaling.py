"""Studies under Ray's autoscaler, with its fake multi-node provider, in a network namespace."""

import contextlib
import json
import os
import secrets
import tempfile
from pathlib import Path

import pytest

from tests.cluster.fault_study import (
    LossController,
    get_study_snapshot,
    run_without_faults,
    write_study,
)
from tests.cluster.machines import (
    ACTOR_TITLE,
    HEAD_IP,
    RAY_ADDRESS,
    Machine,
    need_namespaces,
    wait_until,
)
from tuner.store.database import Database

# The fake provider requires this ID.
HEAD_NODE_ID = "f" * 51 + "00000"
OBJECT_STORE_BYTES = 2**27


@contextlib.contextmanager
def start_autoscaling_cluster(directory, version, head_cpu_count, worker_resources):
    """Yield a machine that runs a Ray head and up to three autoscaled worker nodes."""
    need_namespaces()
    worker_type = {"resources": worker_resources | {"object_store_memory": OBJECT_STORE_BYTES}}
    config = {
        "cluster_name": "test",
        "max_workers": 3,
        "idle_timeout_minutes": 0.2,
        "upscaling_speed": 10.0,
        "provider": {
            # The type fake_multinode needs a file of defaults that Ray's wheel lacks.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": version == 2,
            "head_node_id": HEAD_NODE_ID,
            "gcs_address": RAY_ADDRESS,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {
                "resources": {"CPU": head_cpu_count},
                "node_config": {},
                "max_workers": 0,
            },
            "worker": worker_type | {"node_config": {}, "min_workers": 0, "max_workers": 3},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    for name in (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ):
        config[f"{name}_commands"] = []
    (directory / "autoscaler.yaml").write_text(json.dumps(config))
    with tempfile.TemporaryDirectory(prefix="c-", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # Without this dependency of the dashboard, each node's agent starts several times faster.
        Path(home, "aiohttp_cors.py").write_text("raise ModuleNotFoundError")
        environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), home])),
            "HOME": home,
            "RAY_TMPDIR": home,
            "TUNER_HOME": directory / "home",
            "LOSS_CONTROL_DIRECTORY": directory / "controls",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
        }
        with contextlib.closing(Machine("head", environment)) as machine:
            machine.run("ip", "address", "add", f"{HEAD_IP}/32", "dev", "lo")
            machine.run(
                *("ray", "start", "--head", f"--node-ip-address={HEAD_IP}", "--num-gpus=0"),
                *(f"--num-cpus={head_cpu_count}", f"--object-store-memory={OBJECT_STORE_BYTES}"),
                *(f"--autoscaling-config={directory}/autoscaler.yaml", "--include-dashboard=false"),
                RAY_FAKE_CLUSTER=1,
                AUTOSCALER_UPDATE_INTERVAL_S=1,
                RAY_enable_autoscaler_v2=version - 1,
                RAY_CLOUD_INSTANCE_ID=HEAD_NODE_ID,
                RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_NODE_ID,
            )
            yield machine


def count_processes(machine, text):
    return sum(text in title for title in machine.list_processes().values())


def count_worker_nodes(machine):
    return count_processes(machine, "--raylet_socket_name") - 1


@pytest.mark.slow
def test_run_grows_a_cluster_from_zero_to_three_nodes_and_releases_them(tmp_path):
    study_path, controller = write_study(tmp_path, epochs=2), LossController(tmp_path / "controls")
    controller.reset(step_limit=1)
    with start_autoscaling_cluster(tmp_path, 2, 0, {"CPU": 1}) as machine:
        assert count_worker_nodes(machine) == 0
        driver = machine.start("tuner", "run", study_path, "--address", RAY_ADDRESS)
        wait_until(
            lambda: (
                driver.poll() is not None
                or (len(controller.steps) >= 2 and count_processes(machine, ACTOR_TITLE) == 3)
            )
        )
        assert driver.poll() is None, driver.communicate()[0]
        assert count_worker_nodes(machine) == 3
        controller.set_step_limit()
        output = driver.communicate(timeout=400)[0]
        assert driver.returncode == 0, output
        assert "cannot add a node with 1 CPU and 1 GPU" in output
        assert "Waiting for the autoscaler to add a node with 1 CPU." in output
        wait_until(lambda: count_worker_nodes(machine) == 0)
    expected = run_without_faults(study_path, tmp_path / "fault_free")
    assert get_study_snapshot(Database(home=tmp_path / "home")) == expected


CAPACITY_SCRIPT = f"""
import ray, tuner
from tuner.cluster.capacity import WorkerCapacity
from tuner.spec.schema import Resources

ray.init("{RAY_ADDRESS}")
for resources in (Resources(), Resources(gpus=3)):
    capacity = WorkerCapacity(resources)
    print(capacity.describe_worker(), capacity.count_workers())
try:
    WorkerCapacity(Resources(threads=2))
except tuner.InputError as error:
    print(error)
"""


@pytest.mark.parametrize("version", [1, 2])
def test_worker_capacity_waits_for_a_gpu_group_at_zero(tmp_path, version):
    with start_autoscaling_cluster(tmp_path, version, 1, {"CPU": 1, "GPU": 1}) as machine:
        output = machine.run("python", "-c", CAPACITY_SCRIPT)
    assert "1 CPU and 1 GPU 5\n1 CPU and 1 GPU 3\n" in output
    assert "resources.threads is 2, but no node has 2 CPUs and 1 GPU" in output
