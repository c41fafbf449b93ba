"""Helpers that write small image data sets in each supported source format."""

import pickle

import numpy as np
from PIL import Image

from tuner.data.dataset import SPLITS
from tuner.data.prepare import prepare_dataset
from tuner.spec.schema import Study

NOISE = {"kind": "symmetric", "rate": 0.4}


def make_images(count=30, shape=(8, 8, 3), classes=("cat", "dog", "owl"), seed=0):
    images = np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)
    return images, [classes[index % len(classes)] for index in range(count)]


def write_class_directories(root, images, labels):
    """Write one PNG per image under `root`, and return the paths relative to `root`."""
    names = [f"{label}/{index:03}.png" for index, label in enumerate(labels)]
    for name, image in zip(names, images, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name)
    return names


def write_table(path, header, *columns):
    lines = [header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def write_npz(path, images, labels, **extra_arrays):
    np.savez(path, x_train=images, y_train=labels, **extra_arrays)
    return path


def write_cifar(root, classes, count_per_class=4):
    """Write CIFAR batch files, and return the (images, labels) of the training and test splits."""
    is_cifar10 = classes == 10
    directory = root / ("cifar-10-batches-py" if is_cifar10 else "cifar-100-python")
    directory.mkdir(parents=True)
    prefix = "" if is_cifar10 else "fine_"
    names = {f"{prefix}label_names": [f"kind {classes - n}" for n in range(classes)]}
    (directory / ("batches.meta" if is_cifar10 else "meta")).write_bytes(pickle.dumps(names, 2))
    batches = (
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
        if is_cifar10
        else ["train", "test"]
    )
    results = []
    for seed, name in enumerate(batches):
        images, labels = make_images(classes * count_per_class, (32, 32, 3), range(classes), seed)
        flat = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        (directory / name).write_bytes(pickle.dumps({"data": flat, f"{prefix}labels": labels}, 2))
        results.append((images, np.array(labels)))
    return [np.concatenate(arrays) for arrays in zip(*results[:-1], strict=True)], results[-1]


def prepare_source(tmp_path, source, noise=None, seed=0, previous=None, **data):
    study = Study(data={"source": source, **data}, noise=noise, seed=seed)
    return prepare_dataset(study, tmp_path / "cache", previous)


def get_contents(dataset, splits=SPLITS):
    """Return everything in `splits` that affects training, for comparison."""
    return [dataset.classes, dataset.mean, dataset.std] + [
        (
            dataset.load_images()[split.indices].tobytes(),
            split.labels.tolist(),
            split.source_labels.tolist(),
        )
        for split in map(dataset.get_split, splits)
    ]


def get_assignments(dataset, keys):
    """Return each used sample's split and label, by its entry in `keys`."""
    return {
        keys[index]: (name, dataset.classes[label])
        for name, split in zip(SPLITS, map(dataset.get_split, SPLITS), strict=True)
        for index, label in zip(split.indices, split.labels, strict=True)
    }


def get_splits_by_name(dataset):
    return {dataset.names[i]: name for name in SPLITS for i in dataset.get_split(name).indices}


def get_split_sizes(dataset):
    return tuple(len(dataset.get_split(name).indices) for name in SPLITS)


def get_notices(dataset):
    return "\n".join(dataset.notices)
