import pytest

from tests.data.samples import make_images, prepare_source, write_npz
from tuner.errors import InputError

SCRIPT = """
import numpy as np, torch
from PIL import Image

class Pets(torch.utils.data.Dataset):
    classes = ["owl", "dog", "cat"]

    def __init__(self):
        with np.load(__file__.replace(".py", ".npz")) as arrays:
            self.images, self.labels = arrays["x_train"], arrays["y_train"]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        x, y = self.images[index], self.classes.index(self.labels[index])
        tensor = torch.from_numpy(x).permute(2, 0, 1)
        return {item}

def build():
    return Pets()
"""


def prepare_torch_dataset(tmp_path, item, seed=0):
    write_npz(tmp_path / "pets.npz", *make_images(seed=seed))
    (tmp_path / "pets.py").write_text(SCRIPT.format(item=item))
    return prepare_source(tmp_path, f"{tmp_path}/pets.py:build")


@pytest.mark.parametrize(
    "item",
    [
        "Image.fromarray(x), y",
        "x, self.labels[index]",
        "tensor, y",
        "tensor / 127.5 - 1, y",
        "tensor.float(), y",
        "tensor / 255, torch.tensor(y)",
    ],
)
def test_read_torch_dataset_matches_equivalent_npz(tmp_path, item):
    assert (
        prepare_torch_dataset(tmp_path, item).digest
        == prepare_source(tmp_path, tmp_path / "pets.npz").digest
    )


def test_read_torch_dataset_detects_changed_files(tmp_path):
    assert (
        prepare_torch_dataset(tmp_path, "x, y").mean
        != prepare_torch_dataset(tmp_path, "x, y", seed=1).mean
    )


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("(tensor / 255) ** 2 * 4 - 1, y", "item 0: .*normalized by unknown constants"),
        ("tensor * torch.nan, y", "NaN or infinite"),
        ("torch.rand(3, 8, 8), y", "remove its random transforms"),
        ("{'image': x}", r"should be \(image, label\)"),
        ("x, -1", "label -1 is none of its 3 classes"),
    ],
)
def test_read_torch_dataset_rejects_invalid_items(tmp_path, item, message):
    with pytest.raises(InputError, match=message):
        prepare_torch_dataset(tmp_path, item)
