"""`tuner predict` and the ONNX export."""

import csv
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageOps
from sklearn.datasets import load_digits

import tuner
from tests.studies import TINY, run_in_process


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with `photos`, a study of them in `home`, and its cross-entropy `model`."""
    root, digits = tmp_path_factory.mktemp("prediction"), load_digits(n_class=3)
    for index, (image, label) in enumerate(zip(digits.images[:240], digits.target, strict=False)):
        (class_directory := root / "photos" / f"={label}").mkdir(parents=True, exist_ok=True)
        pixels = (image[..., None] * [15, 10, 5]).astype(np.uint8)
        Image.fromarray(pixels).resize((30, 20)).save(class_directory / f"{index}.png")
    data = {"source": str(root / "photos"), "image_size": 12}
    study = TINY | {"data": data, "noise": None, "model": "mlp", "training": {"epochs": 5}}
    run_in_process(study, root / "home")
    metadata = tuner.save_model("tiny", root / "model", family="ce", onnx=True, home=root / "home")
    assert metadata.trained["loss"] == "ce"
    return root


def test_predict_continues_after_an_unreadable_file(directory, tmp_path):
    (tmp_path / "bad.png").write_text("not an image")
    paths = [tmp_path / "bad.png", directory / "photos" / "=1"]
    command = [sys.executable, "-m", "tuner", "predict", directory / "model", *paths]
    process = subprocess.run([*command, "-o", tmp_path / "out.csv"], capture_output=True, text=True)
    assert process.returncode == 0 and "bad.png cannot be read" in process.stderr
    header, unreadable, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["file", "prediction", "probability"] and unreadable[1:] == ["", ""]
    assert len(rows) == len(list(paths[1].iterdir()))
    assert np.mean([row[1] == "'=1" for row in rows]) > 0.9


def test_predict_rejects_paths_without_a_readable_input(directory, tmp_path):
    with pytest.raises(tuner.InputError, match="no readable input"):
        tuner.predict(directory / "model", [tmp_path, tmp_path / "missing.png"])


def test_onnx_runtime_matches_predict_with_the_stated_preprocessing(directory):
    metadata = json.loads((directory / "model" / "model.json").read_text())
    assert "image.resize((12, 12), Image.Resampling.BICUBIC)" in " ".join(metadata["onnx"]["steps"])
    expected = tuner.predict(directory / "model", directory / "photos")
    images = [ImageOps.exif_transpose(Image.open(row.file)) for row in expected]
    pixels = np.stack([image.resize((12, 12), Image.Resampling.BICUBIC) for image in images])
    inputs = ((pixels / 255 - metadata["mean"]) / metadata["std"]).transpose(0, 3, 1, 2)
    session = onnxruntime.InferenceSession(directory / "model" / "model.onnx")
    (logits,) = session.run(None, {"input": inputs.astype(np.float32)})
    assert [metadata["classes"][i] for i in logits.argmax(1)] == [r.prediction for r in expected]


def test_save_model_rejects_an_unknown_family(directory, tmp_path):
    with pytest.raises(tuner.InputError, match="did you mean alpha"):
        tuner.save_model("tiny", tmp_path / "model", family="alpah", home=directory / "home")


@pytest.mark.parametrize("model", [None, "mlp"])
def test_in_memory_features_give_a_model_and_label_issues(tmp_path, model):
    features, labels = load_digits(return_X_y=True)
    features = features * np.geomspace(1e-3, 1e3, 64) + 100
    study = TINY | {"data": {"source": (features, labels)}, "model": model, "training": {}}
    result = run_in_process(study, tmp_path / "home")
    assert result.best.test.mean > 85 and "<table" in result._repr_html_()
    assert len(tuner.labels("tiny", home=tmp_path / "home")) > 300
    tuner.save_model("tiny", tmp_path / "model", home=tmp_path / "home")
    np.save(tmp_path / "rows.npy", features)
    predictions = tuner.predict(tmp_path / "model", tmp_path / "rows.npy")
    assert np.mean([int(row.prediction) for row in predictions] == labels) > 0.8
