import gzip
import pickle
import sys
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.data.samples import get_split_sizes, make_images, prepare_source, write_cifar
from tuner.errors import InputError, StudyError


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    """Replace torchvision.datasets with a mock, so that no test can download."""
    mock_datasets = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "torchvision", SimpleNamespace(datasets=mock_datasets))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    return mock_datasets


def write_fashion(directory, suffix=".gz"):
    directory.mkdir(parents=True, exist_ok=True)
    images, labels = make_images(50, (28, 28), range(10))
    for split in ("train", "t10k"):
        contents = {
            "images-idx3": bytes(16) + images.tobytes(),
            "labels-idx1": bytes([0] * 8 + labels),
        }
        for name, content in contents.items():
            packed = gzip.compress(content) if suffix else content
            (directory / f"{split}-{name}-ubyte{suffix}").write_bytes(packed)
    return images


def test_digits_matches_scikit_learn_with_fixed_test_split(tmp_path):
    dataset, digits = prepare_source(tmp_path, "digits"), load_digits()
    indices = np.array([int(name[7:-1]) for name in dataset.names])
    assert get_split_sizes(dataset) == (1149, 288, 360)
    assert np.abs(dataset.load_images()[..., 0] - digits.images[indices] * 255 / 16).max() <= 0.5
    assert np.array_equal(dataset.train.labels, digits.target[indices[dataset.train.indices]])
    assert set(np.bincount(dataset.test.labels)) <= {35, 36, 37}
    assert np.array_equal(
        prepare_source(tmp_path, "digits", seed=1).test.indices, dataset.test.indices
    )


@pytest.mark.parametrize(("subdirectory", "suffix"), [("", ".gz"), ("FashionMNIST/raw", "")])
def test_fashion_mnist_preserves_class_order_and_duplicates(tmp_path, subdirectory, suffix):
    images = write_fashion(tmp_path / subdirectory, suffix)
    dataset = prepare_source(tmp_path, "fashion-mnist", root=tmp_path)
    assert dataset.classes[:3] == ["T-shirt/top", "Trouser", "Pullover"]
    assert get_split_sizes(dataset) == (40, 10, 50)
    assert np.array_equal(dataset.load_images()[dataset.test.indices, ..., 0], images)


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_preserves_published_order(tmp_path, classes):
    (images, labels), (test_images, test_labels) = write_cifar(tmp_path, classes)
    dataset = prepare_source(tmp_path, f"cifar{classes}", root=tmp_path, test_limit=15)
    published = dataset.test.indices - len(images)
    assert np.array_equal(dataset.load_images(), np.concatenate([images, test_images]))
    assert np.array_equal(dataset.train.labels, labels[dataset.train.indices])
    assert np.array_equal(dataset.test.labels, test_labels[published])
    assert len(published) == 15 and (np.diff(published) > 0).all()


def test_cifar_unpickles_only_arrays(tmp_path):
    write_cifar(tmp_path, 10)
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(Fraction(1, 2)))
    with pytest.raises(InputError, match=r"test_batch is not a CIFAR batch.*fractions\.Fraction"):
        prepare_source(tmp_path, "cifar10", root=tmp_path)


def test_fashion_mnist_reports_corrupt_file(tmp_path):
    write_fashion(tmp_path)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(99)))
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte\.gz is damaged"):
        prepare_source(tmp_path, "fashion-mnist", root=tmp_path)


@pytest.mark.parametrize("name", ["fashion-mnist", "cifar10", "cifar100"])
def test_read_builtin_never_downloads_when_root_is_set(tmp_path, name):
    with pytest.raises(InputError, match=f"data.root is .* does not hold {name}"):
        prepare_source(tmp_path, name, root=tmp_path)
    assert not (tmp_path / "user").exists()


def test_read_builtin_reports_failed_download_and_caches_success(tmp_path, datasets, capsys):
    errors = [None, OSError("connection reset")]

    def download_files(root, download):
        print("Downloading")
        write_fashion(root / "FashionMNIST/raw")
        if error := errors.pop():
            raise error

    datasets.FashionMNIST = download_files
    with pytest.raises(StudyError, match=r"could not be downloaded .*connection reset.*data\.root"):
        prepare_source(tmp_path, "fashion-mnist")
    assert (
        prepare_source(tmp_path, "fashion-mnist").digest
        == prepare_source(tmp_path, "fashion-mnist").digest
    )
    assert (errors, capsys.readouterr().out) == ([], "")
