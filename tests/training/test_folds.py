from dataclasses import replace

import numpy as np
import pytest

import tuner
from tests.studies import TINY, patch_executor, run_in_process
from tests.training.pipelines import create_pipeline, create_task, iter_updates, run_tasks
from tuner.driver import validation
from tuner.fileio import read_archive
from tuner.spec.loader import load_study
from tuner.training import backend

SMALL_STUDY = {"data": {"source": "digits", "limit": 240}, "model": "linear"}


@pytest.fixture
def pipeline(tmp_path):
    keys = {"training": {"epochs": 4, "batch_size": 32}, "resources": {"checkpoint_seconds": 0}}
    return create_pipeline(tmp_path, search={"cross_validate": True}, **SMALL_STUDY, **keys)


def test_rotations_validate_each_sample_once_and_divide_no_group(pipeline):
    dataset = pipeline.dataset
    group_ids = np.arange(len(dataset.names))
    group_ids[dataset.train.indices] = np.repeat(dataset.train.indices[::3], 3)
    folds = [dataset, *replace(dataset, group_ids=group_ids).rotations]
    expected = sorted((dataset.train + dataset.validation).indices)
    assert sorted(np.concatenate([fold.validation.indices for fold in folds])) == expected
    for fold in folds:
        assert sorted((fold.train + fold.validation).indices) == expected
        assert 50 <= len(fold.validation.indices) <= 70
        assert not set(group_ids[fold.train.indices]) & set(group_ids[fold.validation.indices])
        assert fold.test is dataset.test


def test_curve_pools_the_curves_of_separately_trained_folds(pipeline, tmp_path):
    def read_curve(fold_pipeline, directory):
        run_tasks(fold_pipeline, directory, create_task(fold_pipeline))
        return read_archive(directory / "results/ce.npz")[0]["curve"]

    actual = read_curve(pipeline, tmp_path / "pooled")
    folds, curves = [pipeline, *pipeline.rotations], []
    for index, fold in enumerate(folds):
        fold.study, fold.rotations = load_study(fold.study, ["search.cross_validate=false"]), []
        curves.append(read_curve(fold, tmp_path / str(index)))
    sizes = [len(fold.dataset.validation.labels) for fold in folds]
    assert actual == pytest.approx(np.average(curves, axis=0, weights=sizes))


def test_result_is_identical_in_a_pack_and_after_resuming(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_UPDATE_INTERVAL_SECONDS", 0)
    task = create_task(pipeline, confirm=True, ema_decay=0.9, mixup_alpha=1.0)
    run_tasks(pipeline, tmp_path / "alone", task)
    assert any(u.epochs == {"ce": 2} for u in iter_updates(pipeline, tmp_path / "resumed", task))
    other = create_task(pipeline, "other", "gce", {"q": 0.7}, seed=1, epochs=2)
    run_tasks(pipeline, tmp_path / "resumed", other, task)
    expected, actual = (
        read_archive(tmp_path / name / "results/ce.npz")[0] for name in ("alone", "resumed")
    )
    assert actual["fold_top_class"].shape == (240, 10)
    np.testing.assert_equal(actual, expected)


def test_small_linear_study_cross_validates_by_default_and_resumes(tmp_path):
    result = run_in_process(TINY | SMALL_STUDY, tmp_path)
    assert result.spec["search"]["cross_validate"]
    assert "small_validation" not in [warning["code"] for warning in result.warnings]
    assert result.noise["estimate"]["low"] < 0.4 < result.noise["estimate"]["high"]
    with patch_executor(lambda *_: pytest.fail("a trial was trained")):
        assert tuner.run(TINY | SMALL_STUDY, home=tmp_path).best == result.best
    with pytest.raises(tuner.InputError, match=r"search\.cross_validate was True"):
        run_in_process(TINY | SMALL_STUDY, tmp_path, overrides=["search.cross_validate=false"])


def test_cross_validation_refuses_clean_validation_labels(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("train", "checked"):
        np.savez(tmp_path / name, x_train=rng.normal(size=(99, 4)), y_train=np.arange(99) % 3)
    data = {"source": str(tmp_path / "train.npz"), "validation": str(tmp_path / "checked.npz")}
    with pytest.raises(tuner.InputError, match=r"search\.cross_validate needs"):
        run_in_process({"data": data, "search": {"cross_validate": True}}, tmp_path)


def test_default_is_one_split_if_a_group_holds_the_training_split(pipeline):
    dataset, study = pipeline.dataset, tuner.Study(**SMALL_STUDY)
    grouped = replace(dataset, group_ids=np.zeros(len(dataset.names), int))
    assert validation._apply_data_defaults(study, dataset).search.cross_validate
    assert not validation._apply_data_defaults(study, grouped).search.cross_validate
