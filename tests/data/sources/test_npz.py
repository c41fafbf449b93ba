import numpy as np
import pytest

from tests.data.samples import make_images, prepare_source, write_npz
from tuner.data.dataset import Dataset
from tuner.data.sources import npz
from tuner.errors import InputError

IMAGES, _ = make_images(12)
LABELS = np.array([3, 20, 7] * 4)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES, LABELS[:, None].astype(np.uint8)),
        (IMAGES, LABELS.astype(float)),
        (IMAGES, LABELS.astype(str)),
        (IMAGES, LABELS.astype(bytes)),
        (np.asfortranarray(IMAGES), LABELS),
        (np.pad(IMAGES, [(0, 0)] * 3 + [(0, 1)], constant_values=255), LABELS),
    ],
)
def test_read_npz_is_independent_of_dtype_and_layout(tmp_path, images, labels):
    expected = prepare_source(tmp_path, write_npz(tmp_path / "a.npz", IMAGES, LABELS))
    np.savez_compressed(tmp_path / "b.npz", x_train=images, y_train=labels)
    actual = prepare_source(tmp_path, tmp_path / "b.npz")
    assert (actual.digest, actual.classes) == (expected.digest, ["3", "7", "20"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": IMAGES / 255}, "x_train is float64.*uint8"),
        ({"x_train": IMAGES.transpose(0, 3, 1, 2)}, "transpose"),
        ({"x_train": IMAGES.reshape(12, 2, 4, 8, 3)}, r"shape \(12, 2, 4, 8, 3\)"),
        ({"x_train": np.where(np.eye(12, 5, -3), np.nan, 1)}, r"x_train\[3, 0\] is nan"),
        ({"x_train": np.full((12, 5), 1e300)}, r"x_train\[0, 0\] is 1e\+300"),
        (
            {"x_test": np.ones((12, 5)), "y_test": LABELS},
            "images and the test split has vectors of 5",
        ),
        ({"y_train": LABELS[1:]}, "12 images and y_train has 11 labels"),
        ({"y_train": LABELS.astype(object)}, "not safe to load"),
        ({"y_train": np.ones((12, 3))}, "multi-label"),
        ({"y_train": np.full(12, np.nan)}, r"y_train\[0\] is nan"),
        ({"x_test": IMAGES}, "has no y_test"),
    ],
)
def test_read_npz_rejects_invalid_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **{"x_train": IMAGES, "y_train": LABELS} | arrays)
    with pytest.raises(InputError, match=message):
        prepare_source(tmp_path, tmp_path / "a.npz")


@pytest.mark.parametrize(
    "keys", [("X", "y"), ("images", "labels"), ("train_images", "train_labels"), ("arr_0", "arr_1")]
)
def test_read_npz_accepts_common_keys_and_one_hot_labels(tmp_path, keys):
    labels = np.arange(12) % 3
    expected = prepare_source(tmp_path, write_npz(tmp_path / "a.npz", IMAGES, labels))
    np.savez(tmp_path / "b.npz", **{keys[0]: IMAGES, keys[1]: np.eye(3)[labels]})
    assert prepare_source(tmp_path, tmp_path / "b.npz").digest == expected.digest


def test_exclude_labels_removes_matching_images(tmp_path):
    images, labels = make_images(40, classes=(0, 1, -1, 9))
    keep = np.isin(labels, (0, 1))
    path = write_npz(tmp_path / "a.npz", images, labels)
    expected = prepare_source(
        tmp_path, write_npz(tmp_path / "b.npz", images[keep], np.array(labels)[keep])
    )
    assert prepare_source(tmp_path, path).classes == ["0", "1", "9"]
    assert prepare_source(tmp_path, path, exclude_labels=["9"]).digest == expected.digest


def test_read_npz_rejects_unknown_keys_and_corrupt_file(tmp_path):
    np.savez(tmp_path / "a.npz", first=IMAGES, second=LABELS)
    with pytest.raises(InputError, match="holds first, second"):
        prepare_source(tmp_path, tmp_path / "a.npz")
    (tmp_path / "a.npz").write_text("cut short")
    with pytest.raises(InputError, match=r"cannot be read as a \.npz"):
        prepare_source(tmp_path, tmp_path / "a.npz")


@pytest.mark.parametrize(
    "convert", [np.float32, np.float16, np.int64, np.asfortranarray, lambda x: x.astype(">f8")]
)
def test_read_npz_reads_features_of_any_numeric_type(tmp_path, convert, monkeypatch):
    monkeypatch.setattr(npz, "_BLOCK_BYTES", 200)
    features = np.random.default_rng(0).integers(-99, 99, (12, 7)).astype(float)
    dataset = prepare_source(tmp_path, write_npz(tmp_path / "a.npz", convert(features), LABELS))
    assert (dataset.is_features, dataset.load_images().dtype) == (True, np.float32)
    assert np.array_equal(dataset.load_images(), features)
    assert dataset.mean == pytest.approx(features[dataset.train.indices].mean(axis=0))
    assert dataset.std == pytest.approx(features[dataset.train.indices].std(axis=0))
    dataset.save(tmp_path / "dataset.npz")
    assert Dataset.load(tmp_path / "dataset.npz").is_features


def test_read_sources_rejects_image_size_for_features(tmp_path):
    with pytest.raises(InputError, match=r"remove data\.image_size"):
        prepare_source(tmp_path, write_npz(tmp_path / "a.npz", np.eye(12), LABELS), image_size=8)
