"""`tuner run` on a local Ray instance in an isolated network namespace."""

import ipaddress
import os
import re
import shutil
import signal
import site
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import tuner
from tests.cluster.fault_study import (
    STUDY_NAME,
    LossController,
    get_study_snapshot,
    run_without_faults,
    write_study,
)
from tests.cluster.machines import Machine, get_child_pid, need_namespaces, wait_until
from tests.dependencies import require_dependency
from tuner.cli.signals import INTERRUPT_MESSAGE
from tuner.cluster.local_node import LocalNode
from tuner.cluster.runtime import connect_to_ray, start_local_ray
from tuner.spec.schema import Resources
from tuner.store.database import Database

MACHINE_IP = "10.99.0.7"
LISTEN_AND_CONNECT_SCRIPT = f"""
import socket
with socket.create_server(("0.0.0.0", 4000)):
    socket.create_connection(("{MACHINE_IP}", 4000)).close()
"""


def test_start_local_ray_keeps_the_priority_and_home_and_uses_a_private_directory():
    import ray

    @ray.remote
    def get_settings():
        return os.nice(0), Path.home(), site.getuserbase()

    with start_local_ray(cpus=1, gpus=0):
        assert ray.get(get_settings.remote()) == (os.nice(0), Path.home(), site.getuserbase())
        directory = Path(ray.nodes()[0]["RayletSocketName"]).parents[3]
        assert directory.stat().st_mode & 0o777 == 0o700
    assert not directory.exists()


def test_tune_actor_runs_in_a_prestarted_worker():
    import ray
    from ray.tune.execution.class_cache import _ActorClassCache

    class Probe:
        def get_pid(self):
            return os.getpid()

    with LocalNode(Resources(cpus=1, gpus=0)) as node, connect_to_ray(node):
        prestarted_pids = [process.pid for process in psutil.Process().children(recursive=True)]
        actor = _ActorClassCache().get(Probe).remote()
        assert ray.get(actor.get_pid.remote()) in prestarted_pids


def test_local_node_reports_a_failed_start():
    with (
        LocalNode(SimpleNamespace(cpus="many", gpus=0, threads=1)) as node,
        pytest.raises(tuner.StudyError, match=r"did not start: \w+Error.*in_process"),
    ):
        assert node.address


@pytest.fixture
def machine(tmp_path):
    need_namespaces()
    (tmp_path / "user").mkdir()
    environment = {"TUNER_HOME": tmp_path / "home", "HOME": tmp_path / "user"}
    machine = Machine("laptop", environment | {"LOSS_CONTROL_DIRECTORY": tmp_path / "controls"})
    machine.run("ip", "address", "add", f"{MACHINE_IP}/32", "dev", "lo")
    yield machine
    machine.close()


def trace_network_calls(machine, log_path, *command):
    """Return the (system call, IP address) pairs of `command` and its child processes."""
    require_dependency(shutil.which("strace"), "strace")
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    machine.run("strace", "-f", "--seccomp-bpf", "-s0", "-e", calls, "-o", log_path, *command)
    pattern = r'^\d+ +(?:<\.\.\. )?(\w+).*(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    return set(re.findall(pattern, log_path.read_text(), re.MULTILINE))


def select_non_loopback(calls):
    calls = {(name, address.removeprefix("::ffff:")) for name, address in calls}
    return {call for call in calls if not ipaddress.ip_address(call[1]).is_loopback}


def test_trace_network_calls_detects_non_loopback_addresses(machine, tmp_path):
    command = ("sh", "-c", 'python -c "$0" & wait', LISTEN_AND_CONNECT_SCRIPT)
    calls = trace_network_calls(machine, tmp_path / "trace", *command)
    assert select_non_loopback(calls) == {("bind", "0.0.0.0"), ("connect", MACHINE_IP)}


def test_local_run_uses_only_loopback(machine, tmp_path):
    LossController(tmp_path / "controls")
    command = ("tuner", "run", write_study(tmp_path, cpus=1))
    calls = trace_network_calls(machine, tmp_path / "trace", *command)
    assert {name for name, _ in calls} >= {"bind", "connect"}
    assert select_non_loopback(calls) == set()
    assert not list((tmp_path / "user").rglob("*ray*"))


def test_local_run_exits_on_signals_and_resumes_to_the_fault_free_result(machine, tmp_path):
    study_path, controller = write_study(tmp_path, cpus=1), LossController(tmp_path / "controls")
    ray_directories = set()

    def get_process_titles():
        return " ".join(machine.list_processes().values())

    def list_ray_directories():
        return set(re.findall(r"/tmp/tuner-ray-\w+", get_process_titles()))

    for send_signal, signal_number, expected_exit_code, step_count in [
        (os.kill, signal.SIGTERM, 143, 0),
        (os.killpg, signal.SIGINT, 130, 0),
        (os.killpg, signal.SIGTERM, 143, 30),
        (os.kill, signal.SIGKILL, -signal.SIGKILL, 30),
    ]:
        controller.reset(step_limit=step_count)
        driver = machine.start("tuner", "run", study_path)
        ray_directories |= wait_until(list_ray_directories)
        controller.wait_for_steps(step_count)
        send_signal(get_child_pid(driver), signal_number)
        output = driver.communicate(timeout=120)[0]
        assert driver.returncode == expected_exit_code and "Traceback" not in output, output
        assert expected_exit_code < 0 or output.endswith(f"{INTERRUPT_MESSAGE}\n")
        wait_until(lambda: not list_ray_directories() and "ray::" not in get_process_titles(), 10)
        # Ray starts before the study is stored, so an earlier signal may leave no study.
        if step_count:
            assert "interrupted" in machine.run("tuner", "status", STUDY_NAME)

    controller.reset()
    machine.run("tuner", "run", study_path)
    expected = run_without_faults(study_path, tmp_path / "fault_free")
    assert get_study_snapshot(Database(home=tmp_path / "home")) == expected
    assert not any(map(os.path.exists, ray_directories))
    assert not list(tmp_path.glob("home/studies/*/scratch/*"))


@pytest.mark.slow
def test_kernel_oom_kills_halve_the_pack_and_fail_no_trial(machine, tmp_path):
    # The loss imitates the kernel: it increments the counter, and then sends SIGKILL.
    (counter_path := tmp_path / "vmstat").write_text("oom_kill 0")
    machine.run("mount", "--bind", counter_path, "/proc/vmstat")
    study_path = write_study(tmp_path, epochs=1, cpus=1, retries=0)
    (tmp_path / "loss.py").write_text(f"""
import os, pathlib, torch, tuner

def loss(logits, labels, q):
    path = pathlib.Path("{counter_path}")
    if len(labels) > 2 and (count := int(path.read_text().split()[1])) < 3:
        path.write_text(f"oom_kill {{count + 1}}")
        os.kill(os.getpid(), 9)
    return torch.nn.functional.cross_entropy(logits, labels)

family = tuner.Family(loss, (tuner.Axis("q", (0.5,), (0.1, 1.0)),))
""")
    output = machine.run("tuner", "run", study_path, "--set", "search.max_trials=2")
    assert "ran out of memory" in output and "worker process exited" not in output
    assert tuner.status(STUDY_NAME, home=tmp_path / "home")["failed"] == []
