"""python -m benchmarks.cifar10n BATCHES LABELS: the study of `tuner init` on human label noise.

BATCHES is the directory of CIFAR-10's Python batches, and LABELS is CIFAR-10_human.pt. The images
are written as PNG files, with one label table for each label set. Logistic regression and cleanlab
get the same frozen features. A second run resumes the studies and reuses the features.
"""

import argparse
import pickle
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import tuner
from benchmarks.rivals import print_comparison
from tuner.data.dataset import Dataset
from tuner.store.database import Database
from tuner.store.reader import get_study

LABEL_SETS = {"worst": "worse_label", "aggregate": "aggre_label", "clean": "clean_label"}


def load_batches(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 images (n, 32, 32, 3) and the labels of CIFAR-10 batch files."""
    batches = [pickle.loads(path.read_bytes(), encoding="latin1") for path in paths]
    images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    return images.transpose(0, 2, 3, 1), np.concatenate([batch["labels"] for batch in batches])


def write_table(table: Path, split: str, images: np.ndarray, labels: np.ndarray) -> None:
    """Write `table`, and any missing image beside it as SPLIT-images/INDEX.png."""
    files = [f"{split}-images/{index}.png" for index in range(len(images))]
    (table.parent / f"{split}-images").mkdir(parents=True, exist_ok=True)
    for file, image in zip(files, images, strict=True):
        if not (table.parent / file).exists():
            Image.fromarray(image).save(table.parent / file)
    rows = [f"{file},{label}\n" for file, label in zip(files, labels, strict=False)]
    table.write_text("".join(["file,label\n", *rows]))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("batches", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--train-size", type=int, default=5000)
    parser.add_argument("--test-size", type=int, default=2000)
    parser.add_argument("--label-sets", nargs="+", choices=LABEL_SETS, default=LABEL_SETS)
    parser.add_argument("--name", default="cifar10n", help="the prefix of the studies' names")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/out/cifar10n"))
    arguments = parser.parse_args()
    directory = arguments.output.absolute() / f"{arguments.train_size}-{arguments.test_size}"
    home = arguments.output.absolute() / "home"

    images, true_labels = load_batches(sorted(arguments.batches.glob("data_batch_?")))
    test_images, test_labels = load_batches([arguments.batches / "test_batch"])
    rows = np.random.default_rng(0).permutation(len(test_labels))[: arguments.test_size]
    write_table(directory / "test.csv", "test", test_images[rows], test_labels[rows])
    human_labels = torch.load(arguments.labels, weights_only=False)
    if not np.array_equal(human_labels["clean_label"], true_labels):
        parser.error(f"{arguments.batches} is not in the order of {arguments.labels}")

    for label_set in arguments.label_sets:
        table, name = directory / f"{label_set}.csv", f"{arguments.name}-{label_set}"
        labels = human_labels[LABEL_SETS[label_set]]
        write_table(table, "train", images[: arguments.train_size], labels)
        study_file = table.with_suffix(".yaml")
        study_file.write_text(tuner.starter(table, directory))
        overrides = [f"name={name}", f"data.test={directory / 'test.csv'}", *arguments.set]
        tuner.run(study_file, overrides, home=home)
        dataset = Dataset.load(get_study(Database(home=home), name).directory.dataset)
        # Test samples get meaningless entries, which are never read.
        print_comparison(name, home, true_labels[[int(Path(n).stem) for n in dataset.names]])


if __name__ == "__main__":
    main()
