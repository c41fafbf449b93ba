import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.data.samples import (
    NOISE,
    get_contents,
    get_notices,
    make_images,
    prepare_source,
    write_class_directories,
    write_npz,
    write_table,
)
from tuner.data.dataset import SPLITS, Dataset
from tuner.data.prepare import summarize_source
from tuner.errors import InputError
from tuner.spec.schema import Data


@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 8), (9, 140, 3)])
def test_prepare_dataset_is_independent_of_source_format(tmp_path, shape):
    images, labels = make_images(45, shape, classes=(2, 10, 1))
    images[40:] = images[:5]
    names = write_class_directories(tmp_path / "photos", images, labels)
    table = write_table(tmp_path / "photos/all.csv", "file,label", names[::-1], labels[::-1])
    shuffled = np.random.default_rng(1).permutation(45)
    arrays = write_npz(tmp_path / "all.npz", images[shuffled], np.array(labels)[shuffled])

    first, *others = (
        prepare_source(tmp_path, form, NOISE) for form in (tmp_path / "photos", table, arrays)
    )

    assert first.classes == ["1", "2", "10"]
    for other in others:
        assert other.digest == first.digest
        assert get_contents(other) == get_contents(first)


def test_digest_depends_on_pixels_labels_noise_and_seed(tmp_path):
    images, labels = make_images()
    plain = write_npz(tmp_path / "a.npz", images, labels)
    relabelled = write_npz(tmp_path / "b.npz", images, ["dog", *labels[1:]])
    images[0, 0, 0, 0] ^= 1
    edited = write_npz(tmp_path / "c.npz", images, labels)
    results = [prepare_source(tmp_path, source) for source in (plain, relabelled, edited)]
    results += [prepare_source(tmp_path, plain, NOISE), prepare_source(tmp_path, plain, seed=1)]
    assert len({dataset.digest for dataset in results}) == 5


@pytest.mark.parametrize("limit", [None, 7])
def test_test_labels_do_not_affect_splits(tmp_path, limit):
    images, labels = make_images(60)
    test_images, test_labels = make_images(15, seed=1)
    test_images[0] = images[0]
    before, after = (
        prepare_source(
            tmp_path,
            write_npz(tmp_path / "a.npz", images, labels, x_test=test_images, y_test=y_test),
            NOISE,
            test_limit=limit,
        )
        for y_test in (test_labels, ["OWL"] * 15)
    )
    assert get_contents(after, SPLITS[:2]) == get_contents(before, SPLITS[:2])
    assert np.array_equal(after.test.indices, before.test.indices)
    assert len(after.test.indices) == (limit or 15)


def test_noise_changes_training_and_validation_labels_only(tmp_path):
    clean, noisy = prepare_source(tmp_path, "digits"), prepare_source(tmp_path, "digits", NOISE)
    is_flipped = {
        name: noisy.get_split(name).labels != noisy.get_split(name).source_labels for name in SPLITS
    }
    for name in SPLITS:
        assert np.array_equal(noisy.get_split(name).indices, clean.get_split(name).indices)
        assert np.array_equal(noisy.get_split(name).source_labels, clean.get_split(name).labels)
    assert 0.37 < is_flipped["validation"].mean() <= 0.4
    assert 0.39 < is_flipped["train"].mean() <= 0.4
    assert not is_flipped["test"].any()
    assert (
        noisy.realised_noise
        == np.concatenate([is_flipped["train"], is_flipped["validation"]]).mean()
    )
    assert clean.realised_noise is None


def test_noise_skips_splits_declared_clean(tmp_path):
    def get_label_kinds(dataset):
        changed = [(s.labels != s.source_labels).any() for s in (dataset.validation, dataset.test)]
        assert changed == [dataset.validation_labels == "noisy", dataset.test_labels == "noisy"]
        return dataset.validation_labels, dataset.test_labels

    train_only = write_npz(tmp_path / "a.npz", *make_images(90))
    x, y = make_images(seed=1)
    with_validation = write_npz(tmp_path / "b.npz", *make_images(90), x_val=x, y_val=y)
    extra = write_npz(tmp_path / "c.npz", *make_images(seed=2))
    assert get_label_kinds(prepare_source(tmp_path, train_only, NOISE)) == ("noisy", "clean")
    assert get_label_kinds(prepare_source(tmp_path, train_only, NOISE, test_labels="noisy")) == (
        "noisy",
        "noisy",
    )
    assert get_label_kinds(prepare_source(tmp_path, with_validation, NOISE, test=extra)) == (
        "noisy",
        "clean",
    )
    replaced = prepare_source(tmp_path, with_validation, NOISE, validation=extra)
    assert get_label_kinds(replaced) == ("clean", "clean")
    assert "replaces" in get_notices(replaced)


def test_statistics_use_training_images(tmp_path):
    dataset = prepare_source(tmp_path, write_npz(tmp_path / "a.npz", *make_images()))
    train = dataset.load_images()[dataset.train.indices] / 255
    assert dataset.mean == pytest.approx(train.mean(axis=(0, 1, 2)))
    assert dataset.std == pytest.approx(train.std(axis=(0, 1, 2)))


def test_dataset_save_and_load_round_trip(tmp_path):
    dataset = prepare_source(tmp_path, "digits", NOISE)
    dataset.save(tmp_path / "dataset.npz")
    assert get_contents(Dataset.load(tmp_path / "dataset.npz")) == get_contents(dataset)


def test_prepare_dataset_imports_no_slow_library(tmp_path):
    script = (
        "import sys, pathlib; from tuner.data.prepare import prepare_dataset, Study\n"
        "prepare_dataset(Study(data={'source': 'digits'}), pathlib.Path(sys.argv[1]))\n"
        "print({'torch', 'torchvision', 'sklearn', 'scipy'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == ("set()\n", "")


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("gone", {}, "gone, which does not exist"),
        ("a.pdf", {}, "not a kind of source"),
        ("a.npz", {"group": "patient"}, "remove data.group"),
        ("a.npz", {"root": "photos"}, "remove data.root"),
        ("a.npz", {"test": "/no/such/folder"}, "data.test is /no/such/folder"),
    ],
)
def test_prepare_dataset_rejects_invalid_data_keys(tmp_path, name, keys, message):
    write_npz(tmp_path / "a.npz", *make_images())
    (tmp_path / "a.pdf").touch()
    with pytest.raises(InputError, match=message):
        prepare_source(tmp_path, tmp_path / name, **keys)


def test_source_test_split_is_noisy_by_default(tmp_path):
    x, y = make_images(seed=1)
    source = write_npz(tmp_path / "a.npz", *make_images(90), x_test=x, y_test=y)
    dataset = prepare_source(tmp_path, source)
    assert (dataset.test_labels, dataset.test_held_out) == ("noisy", False)
    assert prepare_source(tmp_path, source, test_labels="clean").test_labels == "clean"


def test_prepare_dataset_reports_or_skips_unreadable_images(tmp_path):
    names = write_class_directories(tmp_path / "a", *make_images(45, (32, 32, 3)))
    for name, size in zip(names[:3], (5, 900, 1500), strict=True):
        (tmp_path / "a" / name).write_bytes((tmp_path / "a" / name).read_bytes()[:size])
    with pytest.raises(InputError, match="skip_unreadable") as raised:
        prepare_source(tmp_path, tmp_path / "a")
    assert all(name in str(raised.value) for name in names[:3])
    dataset = prepare_source(tmp_path, tmp_path / "a", skip_unreadable=True)
    assert sorted(dataset.names) == sorted(names[3:])
    assert all(name in get_notices(dataset) for name in names[:3])


def test_summarize_source_does_not_decode_images(tmp_path, monkeypatch):
    write_class_directories(tmp_path / "train", *make_images(7))
    write_class_directories(tmp_path / "test", *make_images(2))
    Image.new("L", (50, 20)).save(tmp_path / "train/owl/wide.jpg")
    (tmp_path / "notes.txt").touch()
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)

    summary = summarize_source(Data(source=tmp_path))

    assert summary.classes == {"cat": 4, "dog": 3, "owl": 3}
    assert (summary.images, summary.splits) == (10, {"train": 8, "test": 2})
    assert (summary.smallest, summary.largest, summary.size) == ((8, 8), (20, 50), (64, 64))
    assert (summary.cache_bytes(), summary.cache_bytes(10)) == (10 * 64 * 64 * 3, 3000)
    assert "notes.txt" in summary.notices[0]
