import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
from ray.exceptions import RayActorError
from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial

import tuner
from tests.cluster.fault_study import write_study
from tuner.cluster.tune_executor import PackSearcher, TuneEventForwarder
from tuner.cluster.worker import WorkerMessage

CRASH_TEXT = "The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR"
DONE = WorkerMessage(is_done=True)


class FakeSource:
    is_finished = False

    def __init__(self, *requests):
        self.requests, self.finished_packs = list(requests), []

    def get_next_request(self, worker_count, use_gpu):
        return self.requests.pop(0) if self.requests else None

    def on_update(self, request, update):
        pass

    def on_pack_finished(self, request, error_message, cause):
        self.finished_packs.append((request, error_message, cause))


def make_capacity(worker_count, slot_count=None):
    return SimpleNamespace(
        use_gpu=False,
        count_workers=lambda: worker_count,
        count_slots=lambda: slot_count or worker_count,
        describe_worker=lambda: "1 CPU",
    )


@pytest.fixture
def clock():
    with mock.patch("tuner.cluster.tune_executor.time") as time:
        time.monotonic.return_value = 0
        yield time.monotonic


def test_searcher_keeps_an_idle_actor_for_the_next_pack(clock):
    searcher = PackSearcher(source := FakeSource("first"), make_capacity(2))
    searcher.suggest("a")
    assert not searcher.handle_message("a", DONE)
    source.requests.append("second")
    assert searcher.suggest("b") is None
    assert searcher.handle_message("a", DONE)
    assert pickle.loads(searcher.suggest("b")["request"]).pack == "second"


def test_searcher_frees_an_idle_actor_and_warns_when_a_pack_stays_pending(clock):
    searcher = PackSearcher(FakeSource("first", "second"), make_capacity(2))
    assert searcher.suggest("a") and searcher.suggest("b")
    assert not searcher.handle_message("a", DONE)
    clock.return_value = 100
    assert searcher.handle_message("a", DONE)
    with mock.patch("tuner.cluster.tune_executor.logger") as logger:
        searcher.suggest("c")
    assert "Waiting for a worker" in logger.warning.call_args[0][0]


def test_searcher_frees_an_idle_actor_at_once_for_a_pack_without_a_slot(clock):
    searcher = PackSearcher(FakeSource("first", "second"), make_capacity(2, slot_count=1))
    assert searcher.suggest("a") and searcher.suggest("b")
    assert searcher.handle_message("a", DONE)


@pytest.mark.parametrize(
    ("is_training", "error_text", "expected_cause"),
    [
        (True, CRASH_TEXT, "worker_crash"),
        (False, CRASH_TEXT, "node_failure"),
        (True, "The actor is dead because its node has died.", "node_failure"),
        (True, "Task was killed due to the node running low on memory.", "out_of_memory"),
    ],
)
def test_handle_worker_exit_reports_the_cause(is_training, error_text, expected_cause):
    searcher = PackSearcher(source := FakeSource("pack"), make_capacity(1))
    searcher.suggest("a")
    searcher.handle_message("a", WorkerMessage(is_training=is_training))
    searcher.handle_worker_exit("a", error_text)
    expected_message = f"the worker process exited: {error_text}"
    assert source.finished_packs == [("pack", expected_message, expected_cause)]


def test_on_trial_error_reports_an_error_that_is_not_in_tune_storage_yet(tmp_path, monkeypatch):
    # The staging directory is otherwise in the session directory of a running Ray.
    monkeypatch.setattr(StorageContext, "experiment_driver_staging_path", str(tmp_path / "staging"))
    trial = Trial("pack", stub=True, storage=StorageContext(str(tmp_path / "storage"), "packs"))
    trial.init_local_path()
    trial.handle_error(RayActorError(error_msg=CRASH_TEXT))
    assert trial.get_error() is None

    searcher = PackSearcher(source := FakeSource("pack"), make_capacity(1))
    searcher.suggest(trial.trial_id)
    searcher.handle_message(trial.trial_id, WorkerMessage(is_training=True))
    TuneEventForwarder(searcher).on_trial_error(0, [trial], trial)
    expected_message = f"the worker process exited: {CRASH_TEXT}"
    assert source.finished_packs == [("pack", expected_message, "worker_crash")]


def test_run_stops_at_once_if_a_worker_cannot_use_its_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with (
        mock.patch("tuner.cluster.capacity.WorkerCapacity.use_gpu", True),
        pytest.raises(tuner.StudyError, match=r"set-up failed on .*resources\.gpus"),
    ):
        tuner.run(write_study(tmp_path, cpus=1))
