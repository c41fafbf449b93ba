"""A real Ray head and worker, and a real PostgreSQL, on machines made of namespaces."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import yaml

import tuner
from tests import postgres
from tests.cluster.fault_injector import FaultInjector
from tests.cluster.fault_study import (
    LossController,
    get_study_snapshot,
    run_without_faults,
    write_study,
)
from tests.cluster.machines import (
    HEAD_IP,
    JOBS_URL,
    RAY_ADDRESS,
    Cluster,
    get_child_pid,
    need_namespaces,
    wait_until,
)
from tests.dependencies import require_dependency
from tuner.store.database import Database

LIST_JOBS_SCRIPT = (
    f"from ray.job_submission import JobSubmissionClient as C; print(C('{JOBS_URL}').list_jobs())"
)


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    return LossController(tmp_path_factory.mktemp("controller"))


@pytest.fixture(scope="module")
def cluster(controller):
    need_namespaces()
    require_dependency(postgres.PROGRAMS, "PostgreSQL")
    with Cluster(LOSS_CONTROL_DIRECTORY=controller.directory) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def fault_free_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fault_free_result")
    return run_without_faults(write_study(directory), directory / "home")


def test_submit_without_the_token_is_rejected(cluster):
    for settings in ({"RAY_AUTH_TOKEN": "", "RAY_AUTH_MODE": ""}, {"RAY_AUTH_TOKEN": "wrong"}):
        output = cluster.worker.run(
            "tuner", "submit", "quickstart", "--address", JOBS_URL, exit_code=1, **settings
        )
        assert "RAY_AUTH_TOKEN" in output and "Traceback" not in output
    output = cluster.worker.run("tuner", "logs", "quickstart", "--address", JOBS_URL, exit_code=2)
    assert "no job for quickstart" in output


def test_submitted_study_uses_both_nodes_and_resumes_after_stop_and_kill(
    cluster, controller, fault_free_result
):
    # The study is on the worker's private disk, so the head gets the loss only by the submission.
    directory, url = cluster.private_directory / "project", cluster.postgres.new_database()
    write_study(cluster.worker.get_host_path(directory))
    host_url = cluster.postgres.from_outside(url)

    def run_tuner(*arguments, exit_code=0):
        return cluster.worker.run(
            "tuner", *arguments, cwd=directory, exit_code=exit_code, TUNER_DB=url
        )

    controller.reset(step_limit=1)
    output = run_tuner("submit", "study.yaml", "--address", JOBS_URL)
    assert "tricky is running on 2 nodes" in output
    wait_until(lambda: set(controller.steps) == {"h", "w"})
    holder = tuner.status("tricky", db=host_url)["driver"]
    assert holder.endswith("on head") and holder in run_tuner("run", "study.yaml", exit_code=1)
    assert holder in run_tuner("delete", "tricky", exit_code=1)

    assert "Stopped" in run_tuner("stop", "tricky")
    assert tuner.status("tricky", db=host_url)["state"] == "interrupted"
    output += run_tuner("submit", "study.yaml", "--address", JOBS_URL)
    processes = cluster.head.list_processes()
    os.kill(next(pid for pid in processes if "-m tuner run" in processes[pid]), signal.SIGKILL)
    controller.set_step_limit()
    output += run_tuner("logs", "tricky", "--follow")
    assert "killed by SIGKILL" in output
    assert get_study_snapshot(Database(host_url)) == fault_free_result

    output += (
        run_tuner("export", "tricky")
        + cluster.head.run("python", "-c", LIST_JOBS_SCRIPT)
        + str(processes)
    )
    assert cluster.postgres.password not in output
    grep_command = (
        "grep",
        "-rlF",
        cluster.postgres.password,
        cluster.private_directory,
        cluster.shared_directory,
    )
    cluster.head.run(*grep_command, "--devices=skip", exit_code=1)
    run_tuner("delete", "tricky")
    assert not list(cluster.head.get_host_path(cluster.shared_directory / "home").glob("[su]*/*"))


def test_run_rejects_a_home_that_a_node_does_not_share(cluster):
    home = cluster.private_directory / "home"
    output = cluster.head.run(
        "tuner", "run", "quickstart", "--address", RAY_ADDRESS, exit_code=2, TUNER_HOME=home
    )
    assert "the node worker" in output and "every node mounts" in output
    assert not list(cluster.head.get_host_path(home).iterdir())


def test_submit_rejects_sqlite_in_the_job_directory(cluster):
    arguments = ("submit", "quickstart", "--address", JOBS_URL, "--db", "sqlite:///studies.db")
    assert "would be lost" in cluster.head.run("tuner", *arguments, exit_code=2)


def test_run_reports_an_address_without_ray(cluster):
    output = cluster.head.run(
        "tuner", "run", "quickstart", "--address", f"{HEAD_IP}:9", exit_code=1
    )
    assert f"cannot connect to Ray at {HEAD_IP}:9" in output and "Traceback" not in output


def test_run_with_faults_equals_the_fault_free_run(
    cluster, controller, fault_free_result, tmp_path
):
    injector = FaultInjector(
        cluster, controller, write_study(tmp_path), seed=0, log_path=tmp_path / "log"
    )
    faults = ["worker_crash", "node_failure", "out_of_memory", "database_outage", "disk_full"]
    injector.run_with_faults([*faults, "sigterm"], step_count=100)
    assert get_study_snapshot(injector.database) == fault_free_result
    assert not list(injector.host_home.glob("studies/*/checkpoints"))
    job_listing = cluster.head.run("python", "-c", LIST_JOBS_SCRIPT)
    assert cluster.postgres.password not in job_listing + injector.log_path.read_text()


@pytest.mark.slow
def test_trainable_study_resumes_after_sigkill_with_the_fault_free_result(cluster, tmp_path):
    for name in ("train.py", "train.yaml"):
        shutil.copy(Path(__file__).parents[2] / "docs/examples" / name, tmp_path)
    study_path, url = tmp_path / "train.yaml", cluster.postgres.new_database()
    search = {"confirm_seeds": 2, "extra_seeds": 0, "max_trials": 6}
    settings = yaml.safe_load(study_path.read_text())
    study_path.write_text(yaml.safe_dump(settings | {"search": settings["search"] | search}))
    home = cluster.shared_directory / "trainable"
    command = ("tuner", "run", study_path, "--address", RAY_ADDRESS, "--db", url)

    driver = cluster.head.start(*command, TUNER_HOME=home)
    host_home = cluster.head.get_host_path(home)
    wait_until(lambda: driver.poll() is not None or list(host_home.glob("studies/*/results/*.npz")))
    assert driver.poll() is None, driver.communicate()[0]
    os.kill(get_child_pid(driver), signal.SIGKILL)
    driver.communicate()
    assert "running on 2 nodes" in cluster.head.run(*command, TUNER_HOME=home)

    snapshot = get_study_snapshot(Database(cluster.postgres.from_outside(url)), "train")
    assert snapshot == run_without_faults(study_path, tmp_path / "fault_free")
