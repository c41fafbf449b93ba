"""docker/tuner.sbatch under real SLURM. The slower cases are in slurm_faults.py."""

import re
import stat
from pathlib import Path

import tuner


def test_two_node_job_resumes_after_time_limit_and_kill(cluster, workspace, expected_trials):
    workspace.gate_file.touch()
    job = workspace.submit_job("--nodes=2")
    job.wait_until(lambda: workspace.get_training_hosts() == {"node1", "node2"})
    for node in cluster.nodes.values():
        (raylet_pid,) = node.find_processes(r"raylet .*CPU,1\b")
        command_line = Path(f"/proc/{raylet_pid}/cmdline").read_text()
        ray_directory = Path(re.search(r"--raylet_socket_name=(/tmp/[^/]+)", command_line)[1])
        assert stat.S_IMODE(ray_directory.stat().st_mode) == 0o700
    assert not list(workspace.home.glob("*-wal"))

    # SLURM sends USR1 at its next check, since under 120 s remain.
    job.set_time_limit(minutes=int(job.get_field("RunTime").split(":")[1]) + 2)
    job.wait_for_restart(1)
    job.set_time_limit(minutes=60)
    assert "its time limit is near" in job.read_log()
    assert tuner.status("tiny", home=workspace.home)["state"] == "interrupted"

    job.kill_process(r"scripts start .*--head")
    job.wait_for_restart(2)
    assert "it was killed (retry 1 of 5)" in job.read_log()

    workspace.gate_file.unlink()
    job.wait_for_exit(0)
    assert tuner.export("tiny", "csv", home=workspace.home) == expected_trials
    assert not list(workspace.local_directory.iterdir())
    assert not list(workspace.home.glob("studies.db.lease/*"))


def test_job_with_unknown_study_is_not_requeued(workspace):
    job = workspace.submit_job(study="nosuch")
    job.wait_for_exit(2)
    assert "nosuch" in job.read_log()
    assert job.get_field("Restarts") == "0"
