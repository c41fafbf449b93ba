"""Faults, without Ray: the scheduler's requests are run, or failed, in this process."""

import itertools
import multiprocessing
import os
import random
import signal
from collections import Counter

import pytest
import sqlalchemy as sql

import tuner
from tests.cluster.fault_study import get_study_snapshot, run_without_faults, write_study
from tests.postgres import postgres, postgres_url  # noqa: F401
from tests.studies import DIGITS, TINY, patch_executor, run_in_process, run_tasks_in_process
from tuner.data.dataset import Dataset
from tuner.driver.scheduler import MAX_INFRASTRUCTURE_FAILURES
from tuner.report.console import render_status
from tuner.store.database import Database
from tuner.training.backend import run_pack
from tuner.training.inputs import InputPipeline
from tuner.trial import ProgressUpdate

STUDY = TINY | {"resources": {"checkpoint_seconds": 0, "retries": 0}}


@pytest.fixture(autouse=True)
def update_every_epoch(monkeypatch):
    monkeypatch.setattr("tuner.training.backend._UPDATE_INTERVAL_SECONDS", 0)


@pytest.fixture(scope="module")
def fault_free_result(tmp_path_factory):
    home = tmp_path_factory.mktemp("fault-free")
    run_in_process(STUDY, home)
    return get_study_snapshot(Database(home=home), "tiny")


def run_with_executor(run_tasks, home, overrides=()):
    with patch_executor(run_tasks):
        tuner.run(STUDY, overrides, home=home)
    return get_study_snapshot(Database(home=home), "tiny")


def iter_updates(request):
    return run_pack(
        InputPipeline(request.study, Dataset.load(request.directory.dataset), request.cache),
        request,
    )


def make_failing_executor(cause, should_fail=lambda request: True, requests=None):
    """Return an executor that fails each request that `should_fail`, before its first epoch."""

    def run_tasks(source):
        while not source.is_finished:
            request = source.get_next_request(1, False)
            if requests is not None:
                requests.append(request)
            if should_fail(request):
                source.on_pack_finished(request, "injected error", cause)
            else:
                for update in iter_updates(request):
                    source.on_update(request, update)
                source.on_pack_finished(request, None)

    return run_tasks


@pytest.mark.parametrize("seed", range(4))
def test_random_faults_on_three_workers_do_not_change_results(fault_free_result, tmp_path, seed):
    rng, causes, crash_counts = random.Random(seed), [], Counter()

    def run_tasks(source):
        packs = []
        while not source.is_finished:
            while len(packs) < 3 and (request := source.get_next_request(3, False)):
                packs.append((request, iter_updates(request)))
            request, updates = packs[index := rng.randrange(len(packs))]
            if (update := next(updates, None)) and rng.random() < 0.7:
                source.on_update(request, update)
                continue
            del packs[index]
            # A third crash would count against the trial.
            is_exempt = crash_counts[request.tasks[0].key] == 2
            causes.append(
                update
                and rng.choice(
                    ["worker_crash", "out_of_memory", "node_failure", "node_failure"][is_exempt:]
                )
            )
            crash_counts[request.tasks[0].key] += causes[-1] == "worker_crash"
            source.on_pack_finished(request, update and "lost", causes[-1])
            for file in request.directory.checkpoints.glob("*.npz"):
                if rng.random() < 0.1:
                    file.write_bytes(file.read_bytes()[:-100])

    assert run_with_executor(run_tasks, tmp_path) == fault_free_result
    assert len(list(filter(None, causes))) >= 5
    assert not list(tmp_path.glob("studies/*/checkpoints"))


def test_crashing_task_fails_alone_with_its_reason(tmp_path):
    file = write_study(tmp_path)
    snapshot = run_without_faults(file, tmp_path / "home")
    assert snapshot["state"] == "finished" and snapshot["rows"].count("FAIL") == 1
    status = tuner.status("tricky", home=tmp_path / "home")
    assert [(failure["params"], failure["reason"]) for failure in status["failed"]] == [
        ({"q": 0.25}, "ValueError: this setting always crashes")
    ]
    assert "always crashes" in render_status(status)
    with patch_executor():
        tuner.run(file, ["resources.pack_size=1"], home=tmp_path / "alone")
    assert get_study_snapshot(Database(home=tmp_path / "alone")) == snapshot


@pytest.mark.parametrize(
    ("cause", "retries", "attempt_count"),
    [("trial", 0, 1), ("trial", 3, 4), ("worker_crash", 0, 3)],
)
def test_retries_are_bounded(tmp_path, cause, retries, attempt_count):
    def has_target_task(request):
        return any(task.args == {"q": 0.75} and not task.is_confirmation for task in request.tasks)

    requests = []
    snapshot = run_with_executor(
        make_failing_executor(cause, has_target_task, requests),
        tmp_path,
        [f"resources.retries={retries}"],
    )
    assert snapshot["rows"].count("FAIL") == 1
    assert (
        sum(len(request.tasks) == 1 for request in requests if has_target_task(request))
        == attempt_count
    )


def test_checkpoint_resets_the_crash_count(tmp_path):
    def run_tasks(source):
        while not source.is_finished:
            request = source.get_next_request(1, False)
            source.on_update(request, next(iter_updates(request)))
            source.on_pack_finished(request, "its worker died", "worker_crash")

    snapshot = run_with_executor(run_tasks, tmp_path, ["training.epochs=6", "losses=[ce]"])
    assert set(snapshot["rows"]) == {"COMPLETE"}


def test_out_of_memory_halves_current_and_later_packs(fault_free_result, tmp_path):
    requests = []
    assert (
        run_with_executor(
            make_failing_executor(
                "out_of_memory", lambda request: len(request.tasks) > 1, requests
            ),
            tmp_path,
        )
        == fault_free_result
    )
    assert [len(request.tasks) for request in requests if len(request.tasks) > 1] == [3, 2]


def test_tasks_over_capacity_are_requeued_without_failure(fault_free_result, tmp_path):
    def run_tasks(source):
        request = source.get_next_request(1, False)
        source.on_update(request, ProgressUpdate(capacity=1))
        source.on_pack_finished(request, None)
        make_failing_executor("trial", lambda request: len(request.tasks) > 1)(source)

    assert run_with_executor(run_tasks, tmp_path) == fault_free_result
    assert tuner.status("tiny", home=tmp_path)["faults"] == []


@pytest.mark.parametrize(
    ("cause", "fix"),
    [("node_failure", "repair"), ("out_of_memory", "batch_size"), ("disk_full", "free some space")],
)
def test_persistent_infrastructure_failure_stops_the_study(fault_free_result, tmp_path, cause, fix):
    requests = []
    with pytest.raises(tuner.StudyError, match=f"injected error; .*{fix}"):
        run_with_executor(make_failing_executor(cause, requests=requests), tmp_path)
    assert len(requests) <= MAX_INFRASTRUCTURE_FAILURES
    status = tuner.status("tiny", home=tmp_path)
    assert (status["state"], status["failed"], status["faults"][-1]) == (
        "failed",
        [],
        "injected error",
    )
    assert run_with_executor(run_tasks_in_process, tmp_path) == fault_free_result


def test_failed_confirm_trial_fails_the_study_and_is_retried_on_resume(fault_free_result, tmp_path):
    with pytest.raises(tuner.StudyError, match=r"a confirm trial of .* failed: injected error"):
        run_with_executor(
            make_failing_executor(
                "trial", lambda request: any(task.seed == 2 for task in request.tasks)
            ),
            tmp_path,
        )
    assert (
        run_with_executor(run_tasks_in_process, tmp_path)["trials"] == fault_free_result["trials"]
    )


def run_until_killed(study, home, url, event_index):
    """Kill the process at one event: before a statement, a commit or an fsync."""
    event_counter, fsync = itertools.count(), os.fsync

    def count_event(*_):
        if next(event_counter) == event_index:
            os.kill(os.getpid(), signal.SIGKILL)

    sql.event.listen(sql.Engine, "before_cursor_execute", count_event)
    sql.event.listen(sql.Engine, "commit", count_event)
    os.fsync = lambda file: (count_event(), fsync(file))
    run_in_process(study, home, url)


def kill_until_finished(study, home, url, get_event_index):
    """Rerun `study`, killing run i at event `get_event_index(i)`. Return the number of kills."""
    for kill_count in itertools.count():
        arguments = (study, home, url, get_event_index(kill_count))
        driver = multiprocessing.get_context("fork").Process(
            target=run_until_killed, args=arguments
        )
        driver.start()
        driver.join()
        if driver.exitcode != -signal.SIGKILL:
            assert driver.exitcode == 0
            return kill_count


def test_default_search_resumes_after_sigkill_with_the_fault_free_result(tmp_path):
    data = {"source": "digits", "limit": 160}
    study = DIGITS | {"name": "tiny", "data": data, "model": "linear", "training": {"epochs": 2}}
    spec = run_in_process(study, tmp_path / "expected").spec
    assert (spec["search"]["strategy"], spec["search"]["cross_validate"]) == ("adaptive", True)
    assert kill_until_finished(study, tmp_path / "actual", None, lambda i: 130 + 17 * i) >= 5
    expected, actual = (Database(home=tmp_path / name) for name in ("expected", "actual"))
    assert get_study_snapshot(actual, "tiny") == get_study_snapshot(expected, "tiny")


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_resume_after_sigkill_matches_fault_free_result(
    fault_free_result, tmp_path, request, backend
):
    url = request.getfixturevalue("postgres_url") if backend == "postgresql" else None
    rng = random.Random(backend)
    # Each kill comes later, since every run must first read what the others did.
    assert kill_until_finished(STUDY, tmp_path, url, lambda i: 2 * i + rng.randrange(25)) >= 20
    assert get_study_snapshot(Database(url, tmp_path), "tiny") == fault_free_result
    assert not [*tmp_path.glob("studies/**/.*.partial"), *tmp_path.glob("studies/*/checkpoints")]
    with patch_executor(lambda *_: pytest.fail("a finished study trained")):
        tuner.run(STUDY, home=tmp_path, db=url)


@pytest.mark.parametrize(("use_gpu", "expected_sizes"), [(False, [4, 4]), (True, [4, 2])])
def test_only_cpu_stacks_split_a_round_evenly(tmp_path, use_gpu, expected_sizes):
    sizes = []

    def run_tasks(source):
        sizes.extend(len(source.get_next_request(2, use_gpu).tasks) for _ in range(2))
        raise KeyboardInterrupt

    overrides = ["losses=[{name: alpha, grid: {alpha: [2, 3, 4, 5, 6, 7, 8]}}]"]
    with pytest.raises(KeyboardInterrupt):
        run_with_executor(run_tasks, tmp_path, overrides)
    assert sizes == expected_sizes
