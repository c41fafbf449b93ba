"""The replay benchmark's tasks, sized for one CPU core."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from tuner.spec.schema import Study

OUTPUT_DIRECTORY = Path("benchmarks/out/replay").absolute()
# Asymmetric noise on CIFAR-10: truck to automobile, bird to airplane, deer to horse, cat and dog.
_CIFAR_FLIPS = np.array([0, 1, 0, 5, 7, 3, 6, 7, 8, 1])
# On Fashion-MNIST: boot to sneaker, sneaker to sandal, pullover to shirt, coat and dress.
_FASHION_FLIPS = np.array([0, 1, 6, 4, 3, 5, 6, 5, 8, 7])


@dataclass(frozen=True)
class Task:
    """A data set with noisy labels, and a model.

    Attributes:
        source: "dinov2" or "resnet18" (features of CIFAR-10), "NAME:N" (their first N dimensions,
            as a weaker backbone), "fashion" (pixels), "digits", or "digit-pairs" (100 classes).
        noise: "symmetric", "asymmetric", or CIFAR-10N's "worse" or "aggre" labels.
        rate: The rate of synthetic noise.
        train_size: The number of training samples.
        validation_size: The number of validation samples that one replay draws.
        model: "linear" or "cnn".
        offset: The index of the first sample, so that small tasks can use different samples.
    """

    source: str
    noise: str
    rate: float = 0.0
    train_size: int = 2000
    validation_size: int = 1000
    model: str = "linear"
    offset: int = 0

    @property
    def name(self) -> str:
        noise = f"{self.noise}-{self.rate}" if self.rate else self.noise
        size = self.train_size + self.validation_size
        return f"{self.source.replace(':', '_')}-{self.model}-{noise}-{size}-{self.offset}"

    @property
    def class_count(self) -> int:
        return 100 if self.source == "digit-pairs" else 10

    @property
    def is_small(self) -> bool:
        """Whether the task has 300 labels, on which a study cross-validates."""
        return self.train_size + self.validation_size <= 300

    @property
    def group(self) -> str:
        """The column of the results that the task counts in."""
        if self.is_small:
            return "300 labels"
        return self.noise if self.rate else "human"


DEVELOPMENT = [
    Task("dinov2:96", "worse"),
    Task("resnet18:256", "aggre"),
    Task("dinov2:96", "symmetric", 0.4),
    Task("fashion", "symmetric", 0.6),
    Task("fashion", "asymmetric", 0.4),
    Task("dinov2:96", "asymmetric", 0.2),
    Task("resnet18:256", "asymmetric", 0.3),
    Task("digits", "asymmetric", 0.3, 512, 288, "cnn"),
    Task("dinov2:96", "worse", 0, 240, 60),
    Task("fashion", "symmetric", 0.4, 240, 60),
    Task("dinov2", "aggre", 0, 240, 60, offset=300),
    Task("resnet18:256", "symmetric", 0.3, 240, 60, offset=600),
    Task("dinov2", "asymmetric", 0.3, 240, 60, offset=900),
]
HELD_OUT = [
    Task("dinov2", "worse"),
    Task("dinov2:96", "aggre"),
    Task("resnet18", "worse"),
    Task("digits", "symmetric", 0.4, 512, 288, "cnn"),
    Task("digit-pairs", "symmetric", 0.4),
    Task("resnet18:256", "symmetric", 0.2),
    Task("dinov2:96", "asymmetric", 0.4),
    Task("fashion", "asymmetric", 0.2),
    Task("dinov2", "worse", 0, 240, 60),
    Task("fashion", "symmetric", 0.2, 240, 60),
    Task("resnet18", "worse", 0, 240, 60, offset=1200),
    Task("dinov2", "symmetric", 0.4, 240, 60, offset=1500),
    Task("fashion", "asymmetric", 0.3, 240, 60, offset=1800),
]
TASKS = {"development": DEVELOPMENT, "held-out": HELD_OUT}


def create_study(task: Task, use_pool: bool = False, **keys: Any) -> Study:
    """Write the task's data, and return its study.

    Args:
        use_pool: Whether the validation split is a pool of up to 2,000 samples, from which each
            replay draws `task.validation_size`.
        **keys: More top-level keys of the study.
    """
    x, y, x_test, y_test = _load_arrays(task)
    x, y = x[task.offset :], y[task.offset :]
    keys["search"] = {"cross_validate": task.is_small} | keys.get("search", {})
    count = task.train_size + (0 if use_pool else task.validation_size)
    arrays = {"x_train": x[:count], "y_train": y[:count], "x_test": x_test, "y_test": y_test}
    path = OUTPUT_DIRECTORY / "data" / f"{task.name}{'-pool' * use_pool}.npz"
    data: dict[str, Any] = {"source": str(path)}
    if use_pool:
        arrays |= {"x_val": x[count:][:2000], "y_val": y[count:][:2000]}
    else:
        data["holdout"] = task.validation_size / count
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)
    if task.model == "cnn":
        keys["model"] = f"{Path(__file__).with_name('network.py')}:build_network"
        keys["training"] = {"epochs": 10, "lr": 0.1, "batch_size": 64, "augment": "none"}
    elif use_pool and task.train_size > 1000:
        # This takes under a third of the default recipe's steps.
        keys["training"] = {"epochs": 12, "lr": 0.02, "batch_size": 128}
    return Study(**{"data": data, "model": task.model} | keys)


def _load_arrays(task: Task) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the inputs and noisy labels, and the test inputs and clean test labels."""
    rng = np.random.default_rng(0)
    if task.source.startswith("digit"):
        digits = load_digits()
        test, train = np.split(rng.permutation(len(digits.target)), [500])
        if task.source == "digits":
            images = (digits.images * 255 / 16).astype(np.uint8)
            x, y, x_test, y_test = (a[i] for i in (train, test) for a in (images, digits.target))
        else:
            # A sample is two digits side by side, and its class is the number that they form.
            pairs = rng.choice(train, (4000, 2)), rng.choice(test, (2000, 2))
            x, x_test = (digits.data[p].reshape(len(p), -1).astype(np.float32) for p in pairs)
            y, y_test = (digits.target[p] @ [10, 1] for p in pairs)
    else:
        name, _, width = task.source.partition(":")
        arrays = np.load(OUTPUT_DIRECTORY / "features" / f"{name}.npz")
        x, x_test = (arrays[key][:, : int(width) if width else None] for key in ("x", "x_test"))
        y_test = arrays["y_test"]
        y = arrays["clean" if task.rate else task.noise]
    if task.noise == "asymmetric":
        flipped = (_FASHION_FLIPS if task.source == "fashion" else _CIFAR_FLIPS)[y]
    else:
        flipped = (y + rng.integers(1, task.class_count, len(y))) % task.class_count
    return x, np.where(rng.random(len(y)) < task.rate, flipped, y), x_test, y_test
