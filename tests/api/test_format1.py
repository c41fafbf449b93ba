"""What format 1 stored opens, resumes with its own settings, and is flagged if it is wrong."""

import csv
import io
import json

import numpy as np
import pytest

import tuner
from tests.format1 import copy_fixture, edit_headers
from tests.studies import patch_executor, run_in_process, sweep_in_process
from tuner import fileio, user_code
from tuner.data.corruptions import datasets
from tuner.data.dataset import Dataset
from tuner.store import audit, reader
from tuner.store.database import Database


@pytest.fixture
def home(tmp_path):
    return copy_fixture(tmp_path)


def read_trials(home, name):
    return list(csv.DictReader(io.StringIO(tuner.export(name, "csv", home=home))))


def read_snapshot(home):
    return reader.get_study(Database(home=home), "finished")


def list_codes(home):
    return [warning["code"] for warning in audit.list_warnings(read_snapshot(home))]


def test_finished_study_exports_its_stored_results(home, tmp_path):
    expected = json.loads((tmp_path / "finished.json").read_text())
    actual = json.loads(tuner.export("finished", home=home))
    assert actual["format"] == 1 and expected.keys() <= actual.keys()
    for key in ("loss", "params", "validation", "test"):
        assert actual["best"][key] == expected["best"][key]
    assert tuner.load_loss(tmp_path / "finished.json").name == "ce"
    assert list_codes(home) == []


def test_finished_study_resumes_without_training(home, tmp_path):
    trials, fingerprint = read_trials(home, "finished"), read_snapshot(home).metadata.fingerprint
    for _ in range(2):
        with patch_executor(lambda *_: pytest.fail("a trial was trained")):
            spec = tuner.run(tmp_path / "finished.yaml", home=home).spec
        assert (spec["training"]["augment"], spec["data"]["resize"]) == ("flip_crop", "crop")
    assert read_trials(home, "finished") == trials
    assert read_snapshot(home).metadata.fingerprint == fingerprint


def test_interrupted_study_resumes_and_keeps_its_finished_trials(home, tmp_path):
    assert tuner.status("interrupted", home=home)["state"] == "interrupted"
    (directory,) = home.glob("studies/interrupted-*")
    (checkpoint,) = directory.glob("checkpoints/*")
    results = {path: path.stat().st_mtime_ns for path in directory.glob("results/*")}
    assert run_in_process(tmp_path / "interrupted.yaml", home).state == "finished"
    assert len(results) == 2 and results == {path: path.stat().st_mtime_ns for path in results}
    # The finished study has the same settings, and was not interrupted.
    (expected_path,) = home.glob(f"studies/finished-*/results/{checkpoint.name}")
    actual, expected = (
        fileio.read_archive(path)[0]["validation_label_probability"]
        for path in (directory / "results" / checkpoint.name, expected_path)
    )
    assert actual == pytest.approx(expected, rel=1e-2)


def test_explicit_change_of_a_later_key_is_refused(home, tmp_path):
    with pytest.raises(tuner.InputError, match=r"data\.resize was crop, is stretch"):
        run_in_process(tmp_path / "finished.yaml", home, overrides=["data.resize=stretch"])


def test_model_with_a_local_module_resumes_only_while_it_is_unedited(home, tmp_path):
    network, module = tmp_path / "net.py", tmp_path / "fixture_layers.py"
    source = network.read_text()
    network.write_text("from fixture_layers import build\n")
    source_digest = user_code.compute_source_digest(f"{network}:build", include_modules=False)
    edit_headers(home, {"identity.model": f"build, from the source {source_digest}"})
    edited = source.replace("nn.Flatten()", "nn.Sequential(nn.Flatten(), nn.Threshold(99, 0))")

    module.write_text(edited)
    assert list_codes(home) == ["unverified_modules"]
    with pytest.raises(tuner.InputError, match="finished cannot be continued"):
        run_in_process(tmp_path / "finished.yaml", home)
    module.write_text(source)
    assert run_in_process(tmp_path / "finished.yaml", home).state == "finished"
    module.write_text(edited)
    with pytest.raises(tuner.InputError, match="model was build"):
        run_in_process(tmp_path / "finished.yaml", home)


def test_sweep_uses_the_stored_settings(home):
    sweep_in_process("finished", home, [0.1], 1)
    database = Database(home=home)
    (name,) = reader.list_study_names(database, "finished/sweep/")
    spec = reader.get_study(database, name).metadata.spec
    assert (spec["training"]["augment"], spec["data"]["resize"]) == ("flip_crop", "crop")


def test_stored_and_new_model_exports_keep_their_accuracy(home, tmp_path):
    tuner.save_model("finished", tmp_path / "again", home=home)
    with np.load(tmp_path / "images.npz") as arrays:
        images, labels = arrays["x_test"][..., None], arrays["y_test"]
    for directory in ("model", "again"):
        predictions = tuner.load_model(tmp_path / directory).predict(images)
        assert (np.array(predictions, int) == labels).sum() == 34


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"data.classes": ["test", "train", "valid"]}, "splits_as_classes"),
        ({"data.classes": ["#N/A", "cat", "dog"]}, "unlabelled_as_class"),
        ({"data.classes": ["-1", "0", "1"]}, "unlabelled_as_class"),
        (
            {
                "families.alpha.source": "digest",
                "families.alpha.axes": [{"name": "lr", "scale": "log", "searched": True}],
            },
            "loss_parameter_misrouted",
        ),
    ],
)
def test_wrong_result_is_readable_flagged_and_never_extended(home, tmp_path, values, code):
    edit_headers(home, values)
    assert list_codes(home) == [code]
    assert tuner.result("finished", home=home).best.loss == "ce"
    with pytest.raises(tuner.InputError, match="finished cannot be continued"):
        run_in_process(tmp_path / "finished.yaml", home)
    with pytest.raises(tuner.InputError, match="finished cannot be continued"):
        sweep_in_process("finished", home, [0.1], 1, retune=True)


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ({"spec.noise": None}, ["test_labels_assumed_clean"]),
        ({"spec.training.frozen": True, "spec.training.augment": "none"}, ["unverified_features"]),
        ({"data.classes": ["-1", "1"]}, []),
        ({"spec.search.images": "corrupted"}, []),
    ],
)
def test_possibly_sound_result_is_not_marked_wrong(home, values, codes):
    edit_headers(home, values)
    assert list_codes(home) == codes
    assert not any(finding.is_wrong for finding in audit.audit_record(read_snapshot(home)))


def test_misread_table_is_flagged(home, tmp_path):
    (table := tmp_path / "labels.csv").write_text("filename,X,Y,is_valid\n")
    edit_headers(home, {"spec.data.source": str(table), "data.classes": ["0", "1"]})
    assert list_codes(home) == ["split_column_ignored", "one_hot_table"]


@pytest.mark.parametrize(
    ("split", "codes"), [("train", ["wrong_validation_images"]), ("validation", [])]
)
def test_corrupted_validation_cache_is_checked(home, split, codes):
    edit_headers(home, {"spec.search.images": "corrupted"})
    dataset = Dataset.load(read_snapshot(home).directory.dataset)
    path = home / "cache/corrupted-validation" / f"{fileio.hash_json([dataset.digest, 1, 0])}.npy"
    path.parent.mkdir()
    np.save(
        path,
        datasets.corrupt_validation_images(
            dataset.load_images()[dataset.get_split(split).indices[:30]], 0
        ),
    )
    assert list_codes(home) == codes
