"""The slower cases of docker/tuner.sbatch under real SLURM, which `make slurm` runs."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

import tuner

DRIVER = r"-Pm tuner run"
BATCH_SCRIPT = r"slurm_script"


@pytest.fixture
def node_local_flock(cluster, workspace):
    """Give node2 its own inode for the lock file, so that its flock excludes nobody on node1."""
    workspace.home.mkdir()
    files = [workspace.directory / "node2.loan", workspace.home / "studies.db.loan"]
    for file in files:
        file.touch()
    cluster.nodes["node2"].run_command("mount", "--bind", *files)


def is_signal_pending(pid, signal_number):
    mask = re.search(r"ShdPnd:\s+(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return bool(int(mask, 16) >> (signal_number - 1) & 1)


def start_blocked_job(workspace):
    """Return a job on node1 that is blocked in training and has published a snapshot."""
    workspace.gate_file.touch()
    job = workspace.submit_job("--nodelist=node1")
    job.wait_until(workspace.get_training_hosts)
    job.wait_until(lambda: tuner.names(home=workspace.home))
    return job


def test_time_limit_during_ray_startup_is_requeued_and_uses_no_kill_retry(cluster, workspace):
    workspace.gate_file.touch()
    job = workspace.submit_job("--nodelist=node1")
    job.wait_until(lambda: cluster.nodes["node1"].find_processes("gcs_server"))
    job.send_signal("USR1")
    for restart_count in range(1, 7):
        job.wait_for_restart(restart_count)
        job.kill_process(DRIVER)
    job.wait_for_exit(137)
    assert job.read_log().count("its time limit is near") == 1
    assert "retry 5 of 5" in job.read_log()
    assert "was killed 6 times and is not requeued" in job.read_log()


def test_driver_that_aborts_at_time_limit_is_requeued(cluster, workspace):
    """Ray aborts with exit code 134 only if SIGTERM arrives in a short part of its start-up."""
    job = workspace.submit_job("--nodelist=node1")
    (driver_pid,) = job.wait_until(lambda: cluster.nodes["node1"].find_processes(DRIVER))
    os.kill(driver_pid, signal.SIGSTOP)
    job.send_signal("USR1")
    # Once the script has handled USR1, its SIGTERM is pending for the stopped driver.
    job.wait_until(lambda: is_signal_pending(driver_pid, signal.SIGTERM))
    os.kill(driver_pid, signal.SIGABRT)
    os.kill(driver_pid, signal.SIGCONT)
    job.wait_for_restart(1)
    assert "Aborted" in job.read_log()
    assert "its time limit is near" in job.read_log()


@pytest.mark.usefixtures("node_local_flock")
def test_lease_refuses_second_job_and_fences_paused_job(cluster, workspace, expected_trials):
    first_job = start_blocked_job(workspace)
    assert tuner.status("tiny", home=workspace.home)["state"] == "running"
    with pytest.raises(tuner.StudyError, match=f"SLURM job {first_job.id}"):
        tuner.delete("tiny", home=workspace.home)
    # node1 is refused by flock, and node2 by the lease.
    for node_name in cluster.nodes:
        refused_job = workspace.submit_job(f"--nodelist={node_name}")
        refused_job.wait_for_exit(1)
        assert f"in use by SLURM job {first_job.id}" in refused_job.read_log()

    # The study's own lock must be node-local too, or the paused driver would still hold it.
    node2_locks = workspace.directory / "node2-locks"
    node2_locks.mkdir()
    shared_locks = workspace.home / "studies.db-locks"
    cluster.nodes["node2"].run_command("mount", "--bind", node2_locks, shared_locks)
    paused_pids = cluster.nodes["node1"].find_processes(f"{BATCH_SCRIPT}|{DRIVER}")
    for pid in paused_pids:
        os.kill(pid, signal.SIGSTOP)
    (lease_file,) = workspace.home.glob("studies.db.lease/*/lease.json")
    lease_file.write_text(json.dumps(json.loads(lease_file.read_text()) | {"expires_at": 0}))
    workspace.gate_file.unlink()
    workspace.submit_job("--nodelist=node2").wait_for_exit(0)
    snapshot = (workspace.home / "studies.db").read_bytes()

    for pid in paused_pids:
        os.kill(pid, signal.SIGCONT)
    first_job.wait_for_exit(1)
    assert "lost its lease" in first_job.read_log()
    assert (workspace.home / "studies.db").read_bytes() == snapshot
    assert tuner.export("tiny", "csv", home=workspace.home) == expected_trials


@pytest.mark.parametrize("action", ["requeue", "resubmit"])
def test_unexpired_lease_of_killed_job_is_taken_over(cluster, workspace, action):
    job = workspace.submit_job("--nodelist=node1")
    job.wait_until(lambda: cluster.nodes["node1"].find_processes(DRIVER))
    job.kill_process(BATCH_SCRIPT)
    job.wait_until(lambda: job.get_field("JobState") == "FAILED")
    (lease_file,) = workspace.home.glob("studies.db.lease/*/lease.json")
    assert json.loads(lease_file.read_text())["slurm_job_id"] == job.id
    # proctrack/linuxproc does not track orphans, which a cgroup would end with the job.
    for pid in cluster.nodes["node1"].find_processes(DRIVER):
        os.kill(pid, signal.SIGKILL)

    if action == "requeue":
        cluster.run_command("scontrol", "requeue", job.id)
    else:
        job = workspace.submit_job("--nodelist=node1")
    job.wait_until(lambda: cluster.nodes["node1"].find_processes(DRIVER))
    assert not lease_file.exists()


def test_cancelled_job_is_not_requeued(cluster, workspace):
    job = start_blocked_job(workspace)
    cluster.run_command("scancel", job.id)
    job.wait_until(lambda: job.get_field("JobState") == "CANCELLED")
    assert job.get_field("Restarts") == "0"
    assert tuner.status("tiny", home=workspace.home)["state"] == "interrupted"
    assert not list(workspace.home.glob("studies.db.lease/*"))
