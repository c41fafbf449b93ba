import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from tests.data.samples import make_images, prepare_source, write_class_directories, write_npz
from tuner.data.sources.in_memory import save_in_memory_source
from tuner.errors import InputError

IMAGES, LABELS = make_images(30, classes=(0, 1, 2))
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


def prepare_in_memory(tmp_path, source):
    return prepare_source(tmp_path, save_in_memory_source(source, tmp_path / "cache"))


@pytest.mark.parametrize(
    "source",
    [
        (IMAGES, LABELS),
        (IMAGES / 255, pd.Series(LABELS).astype(str)),
        (TENSORS.numpy(), np.array(LABELS)),
        {"x_train": TENSORS / 127.5 - 1, "y_train": torch.tensor(LABELS)},
        TensorDataset(TENSORS, torch.tensor(LABELS)),
        list(zip(map(Image.fromarray, IMAGES), LABELS, strict=True)),
    ],
)
def test_save_in_memory_source_matches_npz(tmp_path, source):
    expected = prepare_source(tmp_path, write_npz(tmp_path / "a.npz", IMAGES, LABELS))
    assert prepare_in_memory(tmp_path, source).digest == expected.digest


def test_save_in_memory_source_names_file_by_content(tmp_path):
    features = np.random.default_rng(0).normal(size=(30, 4))
    sources = [(features, LABELS), (pd.DataFrame(features), LABELS), (features, LABELS[::-1])]
    first, same, other = (save_in_memory_source(source, tmp_path) for source in sources)
    assert first == same != other
    dataset = prepare_in_memory(tmp_path, TensorDataset(*map(torch.tensor, sources[0])))
    assert dataset.is_features and dataset.digest == prepare_source(tmp_path, first).digest


def test_save_in_memory_source_keeps_images_of_different_sizes(tmp_path):
    images = [image[: 4 + index % 5] for index, image in enumerate(IMAGES)]
    write_class_directories(tmp_path / "a", images, LABELS)
    dataset = prepare_in_memory(tmp_path, list(zip(images, LABELS, strict=True)))
    assert dataset.digest == prepare_source(tmp_path, tmp_path / "a").digest


@pytest.mark.parametrize("version", ["transforms", "transforms.v2"])
def test_read_dataset_inverts_nested_normalize_transform(tmp_path, version):
    transforms = pytest.importorskip(f"torchvision.{version}")
    from torchvision.datasets import ImageFolder

    # No pixel is 0 or 255, so the constants cannot be inferred from the range.
    write_class_directories(tmp_path / "a", IMAGES // 2 + 30, LABELS)
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    transform = transforms.Compose([lambda x: torch.tensor(np.array(x).T / 255).mT, normalize])
    dataset = prepare_in_memory(tmp_path, Subset(ImageFolder(tmp_path / "a", transform), range(30)))
    assert dataset.digest == prepare_source(tmp_path, tmp_path / "a").digest


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (IMAGES, "has the type ndarray; expected a path, a pair"),
        ((IMAGES, [None, *LABELS[1:]]), "y_train is blank at 0"),
        ((pd.DataFrame({"a": LABELS, "b": "text"}), LABELS), "encode text columns"),
    ],
)
def test_save_in_memory_source_rejects_invalid_input(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        prepare_in_memory(tmp_path, source)
