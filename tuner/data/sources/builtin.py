"""The built-in data sets: scikit-learn's digits, Fashion-MNIST, CIFAR-10 and CIFAR-100.

Digits: Alpaydin and Kaynak (UCI). Fashion-MNIST: Xiao, Rasul and Vollgraf (2017).
CIFAR: Krizhevsky (2009).
"""

import gzip
import hashlib
import importlib.util
import math
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from tuner.data.images import fingerprint_files
from tuner.data.sources.base import Source, SourceSplit, make_item_names
from tuner.data.splits import choose_stratified
from tuner.errors import InputError, StudyError

_DIGITS_SHAPE = (8, 8, 1)
_DIGITS_TEST_COUNT = 360
_FASHION_CLASSES = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]
_FASHION_SHAPE = (28, 28, 1)
_FASHION_LAYOUTS = [
    [
        f"{directory}{split}-{content}-ubyte{suffix}"
        for split in ("train", "t10k")
        for content in ("images-idx3", "labels-idx1")
    ]
    for directory in ("", "FashionMNIST/raw/", "raw/")
    for suffix in (".gz", "")
]
# The archive's directory; its class list, test batch and training batches; and the keys' prefix.
_CIFAR_ARCHIVES = {
    "cifar10": (
        "cifar-10-batches-py",
        ["batches.meta", "test_batch", *(f"data_batch_{number}" for number in range(1, 6))],
        "",
    ),
    "cifar100": ("cifar-100-python", ["meta", "test", "train"], "fine_"),
}
_ALLOWED_PICKLE_GLOBALS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}
_TORCHVISION = {"fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}


def read_builtin(name: str, root: str | None) -> Source:
    """Read the built-in data set `name` from `root`, or download it once if `root` is None.

    Raises:
        InputError: If `root` lacks the data set or a file is damaged.
        StudyError: If the download fails.
    """
    if name == "digits":
        return _read_digits()
    return _read_fashion_mnist(root) if name == "fashion-mnist" else _read_cifar(name, root)


def _read_digits() -> Source:
    # The file behind `load_digits`, found without the seconds that importing scikit-learn takes.
    package = importlib.util.find_spec("sklearn")
    assert package is not None and package.origin is not None
    file = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = np.loadtxt(file, delimiter=",")
    images = np.rint(table[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, *_DIGITS_SHAPE)
    labels = table[:, -1].astype(np.int64)
    in_test = choose_stratified(labels, _DIGITS_TEST_COUNT, np.random.default_rng(0))

    def make_split(mask: np.ndarray) -> SourceSplit:
        indices = np.flatnonzero(mask)
        return SourceSplit(
            [f"digits[{index}]" for index in indices],
            [str(label) for label in labels[indices]],
            lambda: images[indices],
            lambda: hashlib.sha256(images[indices]).hexdigest(),
            {_DIGITS_SHAPE},
        )

    parts = {"train": make_split(~in_test), "test": make_split(in_test)}
    return Source(parts, published_classes=[str(digit) for digit in range(10)])


def _read_fashion_mnist(root: str | None) -> Source:
    paths = _locate_files("fashion-mnist", root, _FASHION_LAYOUTS)
    parts = {
        "train": _read_fashion_split("train", *paths[:2]),
        "test": _read_fashion_split("test", *paths[2:]),
    }
    return Source(parts, published_classes=_FASHION_CLASSES)


def _read_fashion_split(split: str, images: Path, labels: Path) -> SourceSplit:
    numbers = _read_idx(labels, header=8, shape=(-1,), upper_bound=len(_FASHION_CLASSES))
    return SourceSplit(
        make_item_names(split, len(numbers)),
        [_FASHION_CLASSES[number] for number in numbers.tolist()],
        lambda: _read_idx(images, header=16, shape=(len(numbers), *_FASHION_SHAPE)),
        lambda: fingerprint_files([images]),
        {_FASHION_SHAPE},
    )


def _read_idx(
    path: Path, header: int, shape: tuple[int, ...], upper_bound: float = math.inf
) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        values = np.frombuffer(content, np.uint8, offset=header).reshape(shape)
        if values.max() >= upper_bound:
            raise ValueError(f"it has the label {values.max()}")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}); download it again") from error
    return values


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain values, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in _ALLOWED_PICKLE_GLOBALS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


def _read_cifar(name: str, root: str | None) -> Source:
    directory, members, prefix = _CIFAR_ARCHIVES[name]
    layouts = [[f"{directory}/{member}" for member in members], members]
    meta, test, *train = _locate_files(name, root, layouts)
    with _open_cifar_batch(meta) as batch:
        classes = [_decode_text(label) for label in batch[f"{prefix}label_names"]]

    def read_split(split: str, paths: list[Path]) -> SourceSplit:
        labels = []
        for path in paths:
            with _open_cifar_batch(path) as batch:
                numbers = batch[f"{prefix}labels"]
                if batch["data"].shape != (len(numbers), 3072) or batch["data"].dtype != np.uint8:
                    raise ValueError("it lacks a row of 3,072 bytes for each label")
                labels += [classes[number] for number in numbers]
        return SourceSplit(
            make_item_names(split, len(labels)),
            labels,
            lambda: _iterate_cifar_images(paths),
            lambda: fingerprint_files(paths),
            {(32, 32, 3)},
        )

    parts = {"train": read_split("train", train), "test": read_split("test", [test])}
    return Source(parts, published_classes=classes)


def _decode_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


@contextmanager
def _open_cifar_batch(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
        yield {_decode_text(key): value for key, value in content.items()}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path} is not a CIFAR batch ({type(error).__name__}: {error}); download it again"
        ) from error


def _iterate_cifar_images(paths: list[Path]) -> Iterator[np.ndarray]:
    for path in paths:
        with _open_cifar_batch(path) as batch:
            images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        yield from images


def _locate_files(name: str, root: str | None, layouts: list[list[str]]) -> list[Path]:
    """Return the files of the first complete layout, downloading only if `root` is None."""

    def find_files(directory: Path) -> list[Path]:
        options = ([directory / file for file in layout] for layout in layouts)
        return next((paths for paths in options if all(map(Path.is_file, paths))), [])

    if root is None:
        return _download_files(name, find_files)
    if paths := find_files(Path(root)):
        return paths
    raise InputError(
        f"data.root is {root}, which does not hold {name}; give the directory with "
        f"{', '.join(layouts[0])}, or remove data.root to download them"
    )


def _download_files(name: str, find_files: Callable[[Path], list[Path]]) -> list[Path]:
    directory = user_cache_path("tuner") / name
    # An interrupted download leaves files of the right names, so a marker records completion.
    finished = directory / "finished"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):
            if not (finished.exists() and find_files(directory)):
                import torchvision

                with redirect_stdout(sys.stderr):
                    getattr(torchvision.datasets, _TORCHVISION[name])(directory, download=True)
                finished.touch()
    except Exception as error:  # torchvision passes on whatever urllib, tarfile or gzip raise.
        raise StudyError(
            f"{name} could not be downloaded to {directory} ({' '.join(str(error).split())}); "
            "check the connection, or set data.root to a directory that holds it"
        ) from error
    return find_files(directory)
