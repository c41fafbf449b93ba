import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import tuner
from tests.studies import TINY, create_digits_pipeline, run_in_process
from tuner import fileio
from tuner.data.dataset import Dataset
from tuner.errors import InputError, StudyError

STUDY = TINY | {"losses": ["ce"], "search": {"confirm_seeds": 1, "extra_seeds": 0}}
LAYERS = "from torch import nn\nActivation = nn.ReLU\n"
NETWORK = """
import torch
from torch import nn
from layers import Activation
STATE = torch.load({checkpoint!r})
def build(classes):
    backbone = nn.Linear(64, 32)
    backbone.load_state_dict(STATE)
    return nn.Sequential(nn.Flatten(), backbone, Activation(), nn.Linear(32, classes))
"""


def write_backbone(directory, seed):
    generator = torch.Generator().manual_seed(seed)
    state = {"weight": torch.randn(32, 64, generator=generator) / 8, "bias": torch.zeros(32)}
    torch.save(state, directory / "backbone.pt")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def code_directory(tmp_path):
    directory = tmp_path / "code"
    directory.mkdir()
    (directory / "layers.py").write_text(LAYERS)
    (directory / "net.py").write_text(NETWORK.format(checkpoint=str(directory / "backbone.pt")))
    write_backbone(directory, seed=0)
    return directory


@pytest.fixture
def frozen_study(code_directory):
    training = {"epochs": 3, "frozen": True, "pretrained": False}
    return STUDY | {"model": f"{code_directory}/net.py:build", "training": training}


@pytest.fixture
def home(tmp_path):
    run_in_process(STUDY, tmp_path / "home")
    return tmp_path / "home"


@pytest.mark.parametrize("change", ["initial weights", "edited"])
def test_changed_user_model_is_refused_and_gets_new_features(
    tmp_path, code_directory, frozen_study, change
):
    home = tmp_path / "home"
    run_in_process(frozen_study, home)
    if change == "edited":
        (code_directory / "layers.py").write_text(LAYERS.replace("ReLU", "Tanh"))
    else:
        write_backbone(code_directory, seed=1)
    with pytest.raises(InputError, match=change):
        tuner.save_model("tiny", tmp_path / "model", home=home)
    with pytest.raises(InputError, match="other settings"):
        run_in_process(frozen_study, home)
    for each_home in (home, tmp_path / "fresh"):
        run_in_process(frozen_study | {"name": "second"}, each_home)
    cached, fresh = (
        json.loads(tuner.export("second", "json", home=each))["best"]
        for each in (home, tmp_path / "fresh")
    )
    assert cached == fresh


def test_exported_model_loads_without_the_original_files(tmp_path, code_directory, frozen_study):
    run_in_process(frozen_study, tmp_path / "home")
    metadata = tuner.save_model("tiny", tmp_path / "model", home=tmp_path / "home")
    shutil.rmtree(code_directory)
    (tmp_path / "model").rename(tmp_path / "moved")
    dataset = Dataset.load(next(tmp_path.glob("home/studies/*/dataset.npz")))
    np.save(tmp_path / "images.npy", dataset.load_images()[dataset.test.indices])
    script = (
        "import numpy, tuner; print(*tuner.load_model('moved').predict(numpy.load('images.npy')))"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(tuner.__file__).parent.parent)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    is_correct = np.array(output.split(), int) == dataset.test.labels
    assert metadata.trained["test"] == pytest.approx(100 * is_correct.mean())


def test_save_model_names_a_file_that_cannot_be_exported(tmp_path, code_directory, frozen_study):
    (code_directory / "config.txt").write_text("1")
    read_config = f"open({str(code_directory / 'config.txt')!r}).close()\n"
    (code_directory / "layers.py").write_text(LAYERS + read_config)
    run_in_process(frozen_study, tmp_path / "home")
    with pytest.raises(InputError, match=r"config\.txt"):
        tuner.save_model("tiny", tmp_path / "model", home=tmp_path / "home")
    assert not (tmp_path / "model").exists()


def test_save_model_refuses_weights_that_change_the_predictions(tmp_path, home):
    for path in home.glob("studies/*/weights/*.npz"):
        arrays, notes = fileio.read_archive(path)
        fileio.write_archive(path, arrays | {"1.weight": -arrays["1.weight"]}, notes)
    with pytest.raises(InputError, match="does not reproduce"):
        tuner.save_model("tiny", tmp_path / "model", home=home)
    assert not (tmp_path / "model").exists()


def test_save_model_explains_a_missing_weights_file(tmp_path, home):
    shutil.rmtree(next(home.glob("studies/*/weights")))
    with pytest.raises(StudyError, match="tuner run"):
        tuner.save_model("tiny", tmp_path / "model", home=home)
    run_in_process(STUDY, home)
    assert tuner.save_model("tiny", tmp_path / "model", home=home).trained["test"] > 50


def test_save_model_replaces_only_the_same_study(tmp_path, home):
    directory = tmp_path / "model"
    tuner.save_model("tiny", directory, home=home)
    assert tuner.save_model("tiny", directory, retrain=True, home=home).trained["on_all_data"]
    expected = read_files(directory)
    run_in_process(STUDY | {"seed": 1}, tmp_path / "other-home")
    with pytest.raises(InputError, match="another study"):
        tuner.save_model("tiny", directory, home=tmp_path / "other-home")
    assert read_files(directory) == expected
    (directory / "model.json").unlink()
    with pytest.raises(InputError, match=r"holds model\.safetensors"):
        tuner.save_model("tiny", directory, home=home)
    with pytest.raises(InputError, match="study store"):
        tuner.save_model("tiny", home / "cache" / "model", home=home)


@pytest.mark.parametrize("method", ["write_bytes", "rename"])
def test_save_model_keeps_the_old_model_when_a_write_fails(tmp_path, home, monkeypatch, method):
    tuner.save_model("tiny", tmp_path / "model", home=home)
    expected, original = read_files(tmp_path / "model"), getattr(Path, method)

    def fail_for_new_weights(path, argument):
        if path.match("new/model.safetensors"):
            raise OSError(28, "No space left on device")
        return original(path, argument)

    monkeypatch.setattr(Path, method, fail_for_new_weights)
    with pytest.raises(StudyError, match="No space left"):
        tuner.save_model("tiny", tmp_path / "model", retrain=True, home=home)
    assert read_files(tmp_path / "model") == expected


def test_save_model_respects_the_umask(tmp_path, home):
    previous_umask = os.umask(0o027)
    try:
        tuner.save_model("tiny", tmp_path / "model", home=home)
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "model").iterdir()} == {0o640}


def test_retrain_and_labels_refuse_corrected_data(tmp_path):
    digits, source, home = load_digits(n_class=3), tmp_path / "data.npz", tmp_path / "home"
    images, labels = (digits.images * 15).astype(np.uint8), digits.target
    np.savez(source, x_train=images, y_train=labels)
    run_in_process(STUDY | {"data": {"source": str(source)}, "model": "mlp"}, home)
    assert tuner.labels("tiny", home=home)
    labels[0] = 1
    np.savez(source, x_train=images, y_train=labels)
    with pytest.raises(InputError, match="1 relabelled"):
        tuner.labels("tiny", home=home)
    with pytest.raises(InputError, match="1 relabelled"):
        tuner.save_model("tiny", tmp_path / "model", retrain=True, home=home)


def test_dry_run_caches_no_corrupted_validation_set(tmp_path):
    tuner.dry_run(STUDY | {"search": {"images": "corrupted"}}, home=tmp_path)
    assert not list(tmp_path.glob("cache/corrupted-validation/*.npy"))


def test_corrupted_validation_cache_is_keyed_by_the_validation_indices(tmp_path):
    full, truncated = (
        create_digits_pipeline(tmp_path, search={"images": "corrupted"}) for _ in range(2)
    )
    object.__setattr__(truncated.dataset.validation, "indices", full.dataset.train.indices[:8])
    assert len(truncated.get_split_samples("validation")[0].array) == 8
    assert len(full.get_split_samples("validation")[0].array) == len(
        full.dataset.validation.indices
    )


def test_dry_run_refuses_a_study_that_run_refuses(home):
    with pytest.raises(InputError, match=r"training\.epochs was 3"):
        tuner.dry_run(STUDY, ["training.epochs=4"], home=home)
