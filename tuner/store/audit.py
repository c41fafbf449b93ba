"""Detecting format-1 results that a defect of that release made wrong, or may have."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tuner.data.dataset import Dataset
from tuner.errors import InputError
from tuner.fileio import CorruptFileError, hash_json
from tuner.spec.schema import NAMED_DATA
from tuner.store.records import StudySnapshot
from tuner.user_code import is_code_reference, read_local_modules, split_reference

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_IGNORED_SPLIT_COLUMN = re.compile(
    r"is[_ ]?(val|valid|validation|test|train)|set|subset|partition|usage|phase|data[_ ]?set"
)
_FORMAT_1_CORRUPTIONS_VERSION = 1
_SAMPLE_SIZE = 256
# A 12-bit image that was scaled as a 16-bit one has no value above this.
_MAX_12_BIT_VALUE = 16


@dataclass(frozen=True)
class Finding:
    """A defect that affects, or may affect, a stored study."""

    code: str
    message: str
    is_wrong: bool = False
    """The stored trials are known to be wrong, so the study must not be extended."""


def list_warnings(snapshot: StudySnapshot) -> list[dict[str, str]]:
    """Return the findings in the form of the export's `warnings`."""
    findings = audit_record(snapshot)
    return [{"code": finding.code, "message": finding.message} for finding in findings]


def audit_record(snapshot: StudySnapshot) -> list[Finding]:
    """Return the findings for a format-1 study. Later formats have none."""
    if snapshot.metadata.format > 1:
        return []
    audits = (_audit_labels, _audit_table, _audit_pixels, _audit_user_code, _audit_validation)
    return [finding for audit in audits for finding in audit(snapshot)]


def _audit_labels(snapshot: StudySnapshot) -> Iterator[Finding]:
    study, data = snapshot.study, snapshot.metadata.data
    if {name.casefold() for name in data.classes} <= _SPLIT_NAMES:
        message = f"Its classes ({', '.join(data.classes)}) are split directories, not labels."
        yield Finding("splits_as_classes", message, is_wrong=True)
    for name in data.classes:
        others = [other for other in data.classes if other != name]
        is_numbered = name == "-1" and {"0", "1"} <= set(others) and all(map(str.isdecimal, others))
        if name == "#N/A" or is_numbered:
            message = f"Unlabelled images were trained on as the class {name}."
            yield Finding("unlabelled_as_class", message, is_wrong=True)
    is_known_clean = study.noise or study.data.test or study.data.source in NAMED_DATA
    if data.test_labels == "clean" and not is_known_clean:
        yield Finding(
            "test_labels_assumed_clean",
            "The test split of data.source was assumed to have clean labels. If they are as noisy "
            "as the training labels, the test accuracies are too low.",
        )


def _audit_table(snapshot: StudySnapshot) -> Iterator[Finding]:
    """A table that now reads differently changes the data digest, which refuses a resume."""
    settings, data = snapshot.study.data, snapshot.metadata.data
    source = Path(settings.source)
    if source.suffix.lower() not in (".csv", ".tsv"):
        return
    columns = []
    with suppress(OSError), source.open(encoding="utf-8-sig", errors="replace") as file:
        columns = [cell.strip('" \n') for cell in re.split(r"[,;\t]", file.readline(2**16))]
    for column in columns:
        if _IGNORED_SPLIT_COLUMN.fullmatch(column.casefold()):
            message = f"The column {column} was ignored, so test rows may have been trained on."
            yield Finding("split_column_ignored", message)
    if data.classes == ["0", "1"] and len(columns) > 2 and not settings.label_column:
        message = f"If {source.name} is one-hot, only one of its label columns was read."
        yield Finding("one_hot_table", message)


def _audit_pixels(snapshot: StudySnapshot) -> Iterator[Finding]:
    study = snapshot.study
    is_pretrained = study.training.normalize == "pretrained"
    if study.model == "torchvision/efficientnet_v2_l" and is_pretrained:
        yield Finding(
            "mismatched_normalization",
            "Its inputs use ImageNet's normalization, not that of the pretrained weights. The "
            "accuracies are those of its models, but a new study may reach higher ones.",
        )
    with suppress(CorruptFileError, OSError, ValueError):
        images = Dataset.load(snapshot.directory.dataset).load_images()
        if images[:_SAMPLE_SIZE].max() <= _MAX_12_BIT_VALUE:
            yield Finding(
                "low_bit_depth",
                f"No sampled pixel is above {_MAX_12_BIT_VALUE} of 255. If these are 10- or 12-bit "
                "images, most grey levels were lost; a new study keeps them.",
            )


def _audit_user_code(snapshot: StudySnapshot) -> Iterator[Finding]:
    study = snapshot.study
    if is_code_reference(study.model) and study.training.frozen:
        yield Finding(
            "unverified_features",
            "Its cached features were not keyed by the backbone's weights, so they may have come "
            "from other weights. `tuner model` verifies the accuracy.",
        )
    elif is_code_reference(study.model) and _has_local_modules(study.model):
        yield Finding(
            "unverified_modules",
            "Edits to the modules that its model imports were not detected, so its trials may "
            "have used different code. `tuner model` verifies the accuracy.",
        )
    for name, family in snapshot.metadata.families.items():
        misrouted = {axis.name for axis in family.axes} & {"lr", "weight_decay"}
        for key in sorted(misrouted - set(study.search.tuned_names)) if family.source else ():
            message = f"The parameter {key} of {name} was passed to the optimizer, not to the loss."
            yield Finding("loss_parameter_misrouted", message, is_wrong=True)


def _has_local_modules(reference: str) -> bool:
    with suppress(InputError):
        return bool(read_local_modules(split_reference(reference)[0]))
    return False


def _audit_validation(snapshot: StudySnapshot) -> Iterator[Finding]:
    if snapshot.study.search.images != "corrupted":
        return
    try:
        is_wrong = _has_cached_training_images(snapshot)
    except CorruptFileError, OSError, ValueError:
        # Without the cache, the evidence is that scores on unrelated images are at chance.
        scores = [trial.result.validation or 0 for trial in snapshot.trials if trial.result]
        is_wrong = bool(scores) and max(scores) < 125 / len(snapshot.metadata.data.classes)
    if is_wrong:
        message = "Its corrupted validation set was made from training images, by --dry-run."
        yield Finding("wrong_validation_images", message, is_wrong=True)


def _has_cached_training_images(snapshot: StudySnapshot) -> bool:
    """Return whether the cached validation images are closer to the training images."""
    dataset = Dataset.load(snapshot.directory.dataset)
    seed = snapshot.study.seed
    name = hash_json([snapshot.metadata.data.digest, _FORMAT_1_CORRUPTIONS_VERSION, seed])
    cache = snapshot.directory.root.parent.parent / "cache"
    cached = np.load(cache / "corrupted-validation" / f"{name}.npy", mmap_mode="r")
    if len(cached) != len(dataset.validation.indices):
        return True
    count = min(len(cached), len(dataset.train.indices), _SAMPLE_SIZE)
    sample, images = cached[:count].astype(np.int16), dataset.load_images()
    subsets = (split.indices[:count] for split in (dataset.train, dataset.validation))
    differences = (sample - images.take(indices, axis=0) for indices in subsets)
    training_distance, validation_distance = (abs(values).mean() for values in differences)
    return bool(training_distance < validation_distance)
