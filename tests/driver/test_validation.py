"""Unset keys, stored settings and defaults that depend on the data."""

import numpy as np
import pytest
import torch

import tuner
from tests.studies import TINY, patch_executor, run_in_process, sweep_in_process
from tuner.cluster import submission
from tuner.driver import families, fingerprint, validation
from tuner.driver.validation import resolve_study
from tuner.spec import defaults
from tuner.spec.loader import load_study
from tuner.store import reader
from tuner.store.database import Database

LOSS_WITH_LR = """
import tuner
from torch.nn.functional import cross_entropy
def scaled(logits, labels, lr=1.0):
    return lr * cross_entropy(logits, labels)
family = tuner.Family(scaled, (tuner.Axis("lr", (0.5, 2), (0.5, 2)),))
"""


def test_unset_keys_stay_unset_through_load_and_submit(tmp_path):
    study = tuner.Study(data={"source": "digits"}, training={"epochs": 3})
    submitted = load_study(submission.write_bundle(study, tmp_path, tmp_path / "bundle.zip"))
    for copy in (study, load_study(study), submitted, study.with_defaults({"training.lr": 0.3})):
        assert sorted(copy.get_explicit_keys()) == ["data.source", "training.epochs"]
    assert load_study(study, ["model=cnn8"]).training.lr == 0.01
    training = study.with_defaults({"training.lr": 0.3, "training.epochs": 9}).training
    assert (training.lr, training.epochs) == (0.3, 3)


@pytest.mark.parametrize(
    ("source", "model", "expected"),
    [
        ("photos", "cnn8", "crop"),
        ("photos", "timm/resnet18", "scale_crop"),
        ("cifar10", "cnn8", "flip_crop"),
        ("cifar100", "timm/resnet18", "resized_crop"),
    ],
)
def test_only_cifar_is_mirrored_by_default(source, model, expected):
    assert tuner.Study(data={"source": source}, model=model).training.augment == expected


def test_stored_study_and_its_sweep_ignore_a_changed_default(tmp_path, monkeypatch, capsys):
    expected = run_in_process(TINY, tmp_path)
    log = capsys.readouterr().err
    assert "10 classes (0, 1, 2, 3, 4, 5, 6, 7, 8, 9); 1,149 training, 288 validation" in log
    monkeypatch.setitem(defaults._MLP_RECIPE, "lr", 0.5)
    assert load_study(TINY).training.lr == 0.5
    with patch_executor(lambda *_: pytest.fail("a trial was trained")):
        assert tuner.run(TINY, home=tmp_path).best == expected.best

    sweep_in_process("tiny", tmp_path, [0.1], 1)
    database = Database(home=tmp_path)
    metadata = reader.get_study(
        database, *reader.list_study_names(database, "tiny/sweep/")
    ).metadata
    assert (metadata.format, metadata.spec["training"]["lr"]) == (2, 0.05)
    assert "training.lr" not in metadata.explicit_keys
    with pytest.raises(tuner.InputError, match=r"training\.epochs was 3, is 30"):
        run_in_process(TINY | {"training": {}}, tmp_path)


def test_imbalanced_data_sets_only_unset_keys(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (1000, 8, 8), np.uint8)
    np.savez(tmp_path / "images.npz", x_train=images, y_train=(np.arange(1000) < 50).astype(int))
    keys, database = {"data": {"source": tmp_path / "images.npz"}}, Database(home=tmp_path)
    assert resolve_study(load_study(keys), database)[0].search.metric == "balanced_accuracy"
    explicit = load_study(keys, ["search.metric=accuracy"])
    assert resolve_study(explicit, database)[0].search.metric == "accuracy"


def test_loss_parameter_named_lr_reaches_the_loss(tmp_path):
    (tmp_path / "loss.py").write_text(LOSS_WITH_LR)
    reference = f"{tmp_path}/loss.py:family"
    study = load_study(TINY | {"losses": [reference]})
    task = fingerprint.create_task(study, reference, {"lr": 2.0}, trial_seed=0)
    assert (task.args, task.training.lr) == ({"lr": 2.0}, study.training.lr)
    with pytest.raises(tuner.InputError, match=r"lr is also in search\.tune"):
        families.resolve_families(
            load_study(study, ["search.strategy=adaptive", "search.tune=[lr]"]), 10
        )


def test_run_regenerates_missing_weights(tmp_path):
    run_in_process(TINY, tmp_path)
    path = min(tmp_path.glob("studies/*/weights/*"))
    with np.load(path) as arrays:
        expected = dict(arrays)
    path.unlink()
    run_in_process(TINY, tmp_path)
    with np.load(path) as arrays:
        np.testing.assert_equal(dict(arrays), expected)


def test_validate_config_refuses_a_gpu_that_torch_cannot_use(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "_GPU_DEVICE_FILES", [tmp_path])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(tuner.InputError, match=r"resources\.gpus: 0"):
        validation.validate_config(tuner.Study(data={"source": "digits"}), is_local=True)
    validation.validate_config(
        tuner.Study(data={"source": "digits"}, resources={"gpus": 0}), is_local=True
    )
