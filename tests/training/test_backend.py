import tracemalloc

import numpy as np
import pytest

from tests.training.pipelines import (
    create_pipeline,
    create_task,
    iter_updates,
    run_tasks,
    write_model,
)
from tuner.artifacts import StudyDirectory
from tuner.fileio import read_archive
from tuner.training import backend

PIPELINE_SETTINGS = {
    "mlp": {},
    "mlp with relabel and mixup": {"method": "relabel", "mixup_alpha": 1, "augment": "crop"},
    "dropout with AugMix, AdamW, ELR and an average": {
        "augmix": True,
        "optimizer": "adamw",
        "method": "elr",
        "ema_decay": 0.9,
    },
}


@pytest.fixture(params=PIPELINE_SETTINGS)
def pipeline(request, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_UPDATE_INTERVAL_SECONDS", 0)
    keys = {"training": {"epochs": 4, "batch_size": 64}, "resources": {"checkpoint_seconds": 0}}
    keys["data"] = {"source": "digits", "limit": 400}
    keys["training"] |= PIPELINE_SETTINGS[request.param]
    if request.param.startswith("dropout"):
        keys["model"] = write_model(tmp_path)
    return create_pipeline(tmp_path, **keys)


def create_trial(pipeline, key="trial", **options):
    return create_task(pipeline, key, "gce", {"q": 0.7}, **{"seed": 3, "confirm": True} | options)


def read_files(directory, key="trial"):
    """Return a confirm trial's result and weights, without its timings."""
    arrays, metadata = read_archive(StudyDirectory(directory).get_result_path(key))
    weights, _ = read_archive(StudyDirectory(directory).get_weights_path(key))
    contents = {name: array.tobytes() for name, array in (arrays | weights).items()}
    return contents, metadata | {"seconds": 0, "epoch_seconds": 0}


def test_result_is_identical_alone_in_a_pack_and_after_resuming(pipeline, tmp_path):
    trial = create_trial(pipeline)
    diverging = create_task(pipeline, "diverging", "gce", {"q": -60.0}, seed=3)
    other = create_task(pipeline, "other", "moments", {"lambdas": [1, -0.5]}, 3, confirm=True)
    assert run_tasks(pipeline, tmp_path / "alone", trial)["trial"].state == "complete"

    results = run_tasks(pipeline, tmp_path / "packed", diverging, other, trial)
    assert results["diverging"].state == "diverged"
    assert read_files(tmp_path / "packed") == read_files(tmp_path / "alone")

    interrupted = iter_updates(pipeline, tmp_path / "resumed", trial)
    assert [next(interrupted).epochs for _ in range(2)] == [{"trial": 1}, {"trial": 2}]
    # The resumed member waits until the new member has reached its epoch.
    resumed = iter_updates(pipeline, tmp_path / "resumed", other, trial)
    assert [update.epochs.get("trial") for update in resumed] == [None, None, 3, 4]
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "alone")
    assert not list((tmp_path / "resumed/checkpoints").iterdir())


def test_pack_of_mixed_seeds_and_settings_gives_each_task_its_solo_result(pipeline, tmp_path):
    variants = [
        {},
        {"seed": 4},
        {"batch_size": 32, "epochs": 2},
        {"lr": 0.001, "weight_decay": 0.1, "keep": "last"},
        {"augment": "flip_crop", "sampling": "balanced", "optimizer": "adamw"},
    ]
    tasks = [create_trial(pipeline, str(i), **variant) for i, variant in enumerate(variants)]
    results = run_tasks(pipeline, tmp_path / "packed", *tasks)
    assert [results[task.key].epochs for task in tasks] == [4, 4, 2, 4, 4]
    for task in tasks:
        run_tasks(pipeline, tmp_path / "alone", task)
        assert read_files(tmp_path / "packed", task.key) == read_files(tmp_path / "alone", task.key)
    assert len({str(read_files(tmp_path / "packed", task.key)) for task in tasks}) == len(tasks)


def test_corrupt_checkpoint_restarts_its_trial(pipeline, tmp_path):
    trial = create_trial(pipeline)
    run_tasks(pipeline, tmp_path / "intact", trial)
    next(iter_updates(pipeline, tmp_path / "corrupt", trial))
    checkpoint = StudyDirectory(tmp_path / "corrupt").get_checkpoint_path("trial")
    content = bytearray(checkpoint.read_bytes())
    content[len(content) // 2] ^= 1
    checkpoint.write_bytes(content)
    run_tasks(pipeline, tmp_path / "corrupt", trial)
    assert read_files(tmp_path / "corrupt") == read_files(tmp_path / "intact")


def test_stored_result_is_returned_without_training(pipeline, tmp_path):
    expected = run_tasks(pipeline, tmp_path, create_trial(pipeline))
    (update,) = iter_updates(pipeline, tmp_path, create_trial(pipeline))
    assert (update.results, update.epochs) == (expected, {})


def test_search_trials_skip_test_evaluation(pipeline, tmp_path):
    assert run_tasks(pipeline, tmp_path, create_task(pipeline))["ce"].test is None
    arrays, _ = read_archive(tmp_path / "results/ce.npz")
    assert not any(name.startswith("test") for name in arrays)


def test_keep_best_stops_cross_entropy_early_and_keep_last_does_not(tmp_path):
    pipeline = create_pipeline(tmp_path)
    tasks = [create_task(pipeline, keep, confirm=True, keep=keep) for keep in ("best", "last")]
    results = run_tasks(pipeline, tmp_path, *tasks)
    best, last = results["best"], results["last"]
    curve = read_archive(tmp_path / "results/best.npz")[0]["curve"]
    assert best.validation == curve.max() == curve[best.kept_epoch - 1]
    assert (last.kept_epoch, last.validation, last.test) == (30, curve[-1], best.test_last)
    assert best.test > last.test + 10


def test_corruptions_give_an_error_for_each_kind_and_severity(tmp_path):
    keys = {"corruptions": "generate", "search": {"images": "corrupted"}, "training": {"epochs": 3}}
    pipeline = create_pipeline(tmp_path, data={"source": "digits", "test_limit": 60}, **keys)
    result = run_tasks(pipeline, tmp_path, create_trial(pipeline))["trial"]
    errors = read_archive(tmp_path / "results/trial.npz")[0]["corruption_error"]
    assert errors.shape == (15, 5)
    assert result.mce == errors.mean() > 100 - result.test
    samples, indices = pipeline.get_split_samples("validation")
    clean_images = pipeline.images[pipeline.dataset.validation.indices]
    assert not np.array_equal(samples.take(indices), clean_images)


def test_host_memory_per_epoch_is_linear_in_samples_with_1000_classes(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(5000, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x_train=images, y_train=np.arange(5000) % 1000)
    data = {"source": str(tmp_path / "data.npz")}
    pipeline = create_pipeline(tmp_path, data=data, noise=None, model="mlp")
    peak_bytes = []
    for epoch_count in (1, 1, 5):
        task = create_task(pipeline, str(len(peak_bytes)), epochs=epoch_count, batch_size=1024)
        tracemalloc.start()
        run_tasks(pipeline, tmp_path, task)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # One dense confusion matrix of int32 would take 4 MB.
    assert peak_bytes[2] - peak_bytes[1] < 500_000
    assert (tmp_path / "results/2.npz").stat().st_size < 200_000
