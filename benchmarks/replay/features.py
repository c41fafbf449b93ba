"""Write the replay tasks' inputs: features of CIFAR-10, and pixels of Fashion-MNIST."""

import argparse
import pickle
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.replay.tasks import OUTPUT_DIRECTORY
from tuner.data.prepare import prepare_dataset
from tuner.spec.schema import Study

_BACKBONES = {
    "dinov2": ("vit_small_patch14_dinov2.lvd142m", 126),
    "resnet18": ("resnet18.a1_in1k", 128),
}
_TRAIN_SIZE, _TEST_SIZE = 5000, 2000


@torch.inference_mode()
def compute_features(backbone: str, rows: np.ndarray) -> np.ndarray:
    """Return the pooled features of `rows`, which are images in CIFAR's flat layout."""
    name, size = _BACKBONES[backbone]
    options = {"img_size": size} if name.startswith("vit") else {}
    model = timm.create_model(name, pretrained=True, num_classes=0, **options).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    images, features = rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), []
    for batch in np.array_split(images, len(images) // 16):
        resized = [Image.fromarray(image).resize((size, size), Image.BICUBIC) for image in batch]
        pixels = torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2) / 255
        features.append(model((pixels - mean) / std))
    return torch.cat(features).numpy()


def write_cifar_features(batch_directory: Path, labels_path: Path, path: Path) -> None:
    train, test = (
        pickle.loads((batch_directory / name).read_bytes(), encoding="latin1")
        for name in ("data_batch_1", "test_batch")
    )
    labels = torch.load(labels_path, weights_only=False)
    test_indices = np.random.default_rng(0).permutation(10000)[:_TEST_SIZE]
    np.savez(
        path,
        x=compute_features(path.stem, train["data"][:_TRAIN_SIZE]),
        x_test=compute_features(path.stem, test["data"][test_indices]),
        y_test=np.array(test["labels"])[test_indices],
        **{key: labels[f"{key}_label"][:_TRAIN_SIZE] for key in ("clean", "worse", "aggre")},
    )


def write_fashion_pixels(root: str | None, path: Path) -> None:
    data = {"source": "fashion-mnist", "root": root, "limit": _TRAIN_SIZE, "test_limit": _TEST_SIZE}
    dataset = prepare_dataset(Study(data=data), OUTPUT_DIRECTORY / "cache")
    images, train, test = dataset.load_images(), dataset.train, dataset.test
    order = np.random.default_rng(0).permutation(len(train.labels))
    # Averaging blocks of 2 × 2 pixels leaves 196 features.
    x, x_test = (
        images[indices].reshape(-1, 14, 2, 14, 2).mean((2, 4), np.float32).reshape(-1, 196)
        for indices in (train.indices[order], test.indices)
    )
    np.savez(path, x=x, clean=train.labels[order], x_test=x_test, y_test=test.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", type=Path, help="the directory of CIFAR-10's Python batches")
    parser.add_argument("labels", type=Path, help="CIFAR-10_human.pt, which is unpickled")
    parser.add_argument("--fashion-mnist", help="its data.root, if it is not to be downloaded")
    arguments = parser.parse_args()
    (directory := OUTPUT_DIRECTORY / "features").mkdir(parents=True, exist_ok=True)
    if not (path := directory / "fashion.npz").exists():
        write_fashion_pixels(arguments.fashion_mnist, path)
    for backbone in _BACKBONES:
        if not (path := directory / f"{backbone}.npz").exists():
            write_cifar_features(arguments.batches, arguments.labels, path)


if __name__ == "__main__":
    main()
