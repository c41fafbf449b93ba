import csv
import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import tuner
from tests.studies import TINY, run_in_process
from tests.training.pipelines import DROPOUT_NETWORK
from tuner.data.dataset import Dataset
from tuner.report.export import format_label_issues_csv
from tuner.spec.loader import load_study

NAMES = ["=cmd()", "<b>one", "NA", "007"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """The same digits as class directories, as a table and as arrays."""
    root, digits = tmp_path_factory.mktemp("data"), load_digits(n_class=4)
    images, rows = (digits.images * 15).astype(np.uint8), [("file", "label")]
    for index, (image, label) in enumerate(zip(images, digits.target, strict=True)):
        file = root / "photos" / NAMES[label] / f"-{index}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
        rows.append((file.relative_to(root), NAMES[label]))
    with (root / "photos.csv").open("w", newline="") as table:
        csv.writer(table).writerows(rows)
    np.savez(root / "photos.npz", x_train=images, y_train=np.array(NAMES)[digits.target])
    return root


def make_study(source, **keys):
    training = {"epochs": 6, "batch_size": 32}
    return TINY | {"data": {"source": str(source)}, "model": "mlp", "training": training} | keys


def load_dataset(home):
    return Dataset.load(next(home.glob("studies/*/dataset.npz")))


def test_run_gives_equal_trials_for_directory_table_and_npz(photos, tmp_path):
    exports = set()
    for source in ("photos", "photos.csv", "photos.npz"):
        run_in_process(make_study(photos / source), tmp_path / source)
        exports.add(tuner.export("tiny", "csv", home=tmp_path / source))
    assert len(exports) == 1


@pytest.mark.parametrize("kind", ["mlp", "own", "frozen", "fine-tuned"])
def test_load_model_reproduces_the_reported_accuracy(photos, tmp_path, kind):
    study = make_study(photos / "photos", losses=["ce"], noise=None)
    study["training"]["augment"] = "none"
    if kind == "own":
        (tmp_path / "net.py").write_text(DROPOUT_NETWORK)
        study["model"] = f"{tmp_path}/net.py:build"
    elif kind == "frozen":
        study["model"] = "timm/resnet10t"
        study["training"] |= {"frozen": True, "pretrained": False}
    elif kind == "fine-tuned":
        study["model"] = "timm/test_resnet"
        study["training"] |= {"pretrained": False, "optimizer": "adamw", "augment": "resized_crop"}
    run_in_process(study, tmp_path)
    metadata = tuner.save_model("tiny", tmp_path / "model", home=tmp_path)
    (tmp_path / "net.py").unlink(missing_ok=True)

    model, data = (
        tuner.load_model((tmp_path / "model").rename(tmp_path / "moved")),
        load_dataset(tmp_path),
    )
    predicted = model.predict(photos / "photos" / data.names[row] for row in data.test.indices)
    is_correct = np.array(predicted) == np.array(data.classes)[data.test.labels]
    assert metadata.trained["test"] == pytest.approx(100 * is_correct.mean())
    assert is_correct.mean() > 0.5
    assert model.predict(data.load_images()[data.test.indices]) == predicted


def test_save_model_retrains_on_all_data(tmp_path):
    run_in_process(TINY, tmp_path)
    best_seed = tuner.save_model("tiny", tmp_path / "kept", home=tmp_path)
    retrained = tuner.save_model("tiny", tmp_path / "again", retrain=True, home=tmp_path)
    model, data = tuner.load_model(tmp_path / "again"), load_dataset(tmp_path)
    is_correct = (
        model.probabilities(data.load_images()[data.test.indices]).argmax(1).numpy()
        == data.test.labels
    )
    assert retrained.trained["test"] == pytest.approx(100 * is_correct.mean())
    assert retrained.trained["test"] > best_seed.trained["test"] - 5
    steps = model.state_dict()["network.2.num_batches_tracked"]
    assert steps == retrained.trained["epoch"] * ((1149 + 288) // 128)


def test_labels_finds_flipped_labels_and_escapes_formulas(photos, tmp_path):
    run_in_process(
        make_study(photos / "photos", noise={"rate": 0.2}),
        tmp_path,
        overrides=["data.test_labels=noisy"],
    )
    issues, data = tuner.labels("tiny", home=tmp_path), load_dataset(tmp_path)
    splits = (data.train, data.validation, data.test)
    flipped = {row for s in splits for row in s.indices[s.labels != s.source_labels]}
    listed = {issue.row for issue in issues}
    assert len(listed & flipped) > 0.9 * len(listed | flipped)
    assert [issue.score for issue in issues] == sorted(
        (issue.score for issue in issues), reverse=True
    )
    assert all(issue.file.startswith(issue.suggested) for issue in issues[:50])
    assert len(tuner.labels("tiny", everything=True, home=tmp_path)) == len(data.names)
    cells = {
        cell for row in csv.reader(io.StringIO(format_label_issues_csv(issues))) for cell in row
    }
    assert "'=cmd()" in cells and not any(cell.startswith(("=", "-")) for cell in cells)


def test_starter_describes_the_data_in_a_valid_study(photos, tmp_path):
    text = tuner.starter(photos / "photos.csv", tmp_path)
    assert "720 images (720 train) in 4 classes" in text
    (tmp_path / "study.yaml").write_text(text)
    study = load_study(tmp_path / "study.yaml")
    assert (study.name, study.data.source) == ("photos", str(photos / "photos.csv"))
    assert 'name: "week-2"' in tuner.starter(photos / "photos.csv", tmp_path, ["name=week-2"])


@pytest.mark.parametrize("override", ["training.epochs=3", "model=mlp", "noise.rate=0.2"])
def test_starter_rejects_an_override_that_it_would_not_write(override):
    with pytest.raises(tuner.InputError, match=f"--set {override}: tuner init sets only name and"):
        tuner.starter("digits", overrides=["data.limit=100", override])


def test_load_model_rejects_a_directory_without_a_model(tmp_path):
    with pytest.raises(tuner.InputError, match="holds no readable model"):
        tuner.load_model(tmp_path)


@pytest.mark.parametrize("image_count", [90, 200])
def test_starter_writes_a_runnable_study_for_few_images(tmp_path, image_count):
    digits = load_digits(n_class=3)
    images = (digits.images[:image_count] * 15).astype(np.uint8)
    np.savez(tmp_path / "few.npz", x_train=images, y_train=digits.target[:image_count])
    (tmp_path / "study.yaml").write_text(tuner.starter(tmp_path / "few.npz", tmp_path))
    result = run_in_process(tmp_path / "study.yaml", tmp_path / "home", overrides=["losses=[ce]"])
    assert result.best.test.mean > 80


def test_load_model_preprocesses_files_as_training_did(tmp_path):
    digits = load_digits(n_class=3)
    for index, (image, label) in enumerate(zip(digits.images[:150], digits.target, strict=False)):
        (directory := tmp_path / "scans" / str(label)).mkdir(parents=True, exist_ok=True)
        wide_10_bit_image = np.pad(image * 63, ((0, 0), (0, 32))).astype(np.uint16)
        Image.fromarray(wide_10_bit_image).save(directory / f"{index}.png")
    study = make_study(tmp_path / "scans", losses=["ce"], noise=None)
    run_in_process(study, tmp_path / "home", overrides=["data.image_size=24"])
    tuner.save_model("tiny", tmp_path / "model", home=tmp_path / "home")
    model, dataset = tuner.load_model(tmp_path / "model"), load_dataset(tmp_path / "home")
    from_files = model.preprocess(tmp_path / "scans" / name for name in dataset.names)
    assert from_files.equal(model.preprocess(dataset.load_images()))
