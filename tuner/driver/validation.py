"""Resolving unset keys, and refusing bad input before Ray starts or anything is stored."""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from search_spaces import Task
from tuner.data.dataset import SPLITS, Dataset
from tuner.data.prepare import prepare_dataset
from tuner.data.revisions import describe_changes
from tuner.driver.families import choose_tuned_settings, resolve_families
from tuner.driver.fingerprint import apply_task_settings, create_task, find_revision_changes
from tuner.errors import InputError
from tuner.fileio import CorruptFileError
from tuner.spec.defaults import HUB_PREFIXES, choose_data_defaults
from tuner.spec.schema import NETWORKS, Study
from tuner.store.audit import audit_record
from tuner.store.database import Database
from tuner.store.reader import find_study
from tuner.store.records import StudySnapshot, inherit_settings, make_revision_name
from tuner.trial import BASELINE_FAMILY, TrainingTask
from tuner.user_code import is_code_reference, load_reference

logger = logging.getLogger(__name__)

# The convolutional networks pool two or three times.
_MIN_IMAGE_SIDE = 8
_MAX_LISTED_CLASSES = 20
# These are counts of training samples.
_MAX_CROSS_VALIDATED_DEFAULT, _MAX_CROSS_VALIDATED = 1000, 10_000
# The device files of NVIDIA, Jetson, AMD and WSL drivers.
_GPU_DEVICE_FILES = [Path("/dev", name) for name in ("nvidiactl", "nvmap", "kfd", "dxg")]


def validate_config(study: Study, is_local: bool) -> None:
    """Raise InputError for the errors that can be found without loading the data."""
    resolve_families(study, class_count=2)
    if study.trainable and not callable(load_reference(study.trainable)):
        raise InputError(f"trainable is {study.trainable}, which is not a function; name one")
    if not is_local or (requested_count := study.resources.gpus) == 0:
        return
    if (gpu_count := count_usable_gpus()) < (requested_count or 0):
        fix = (
            f"give {gpu_count} or fewer, or leave it out"
            if gpu_count
            else "remove it, to use the CPU"
        )
        raise InputError(
            f"resources.gpus is {requested_count}, but this machine has {gpu_count}; {fix}"
        )


class ResolvedStudy(NamedTuple):
    """A study as it will run.

    Attributes:
        dataset: None for a study with a `trainable`.
        name: The stored name: `NAME`, `NAME@REVISION`, or that of one rate of a sweep.
        previous: The last revision, if this one is new.
    """

    study: Study
    dataset: Dataset | None
    name: str
    previous: StudySnapshot | None = None


def resolve_study(study: Study, database: Database, sweep_name: str | None = None) -> ResolvedStudy:
    """Fill in the study's unset keys, prepare its data, and choose its revision.

    Only the cache is written. Unset keys take the values of the latest stored revision, if any.

    Args:
        sweep_name: The stored name, if `study` is one rate of a sweep.

    Raises:
        InputError: If the study does not suit its data, or conflicts with the stored study.
    """
    latest = find_study(database, study.name)
    stored = find_study(database, sweep_name, exact=True) if sweep_name else latest
    stored_dataset = None
    if origin := stored or latest:
        if errors := [finding.message for finding in audit_record(origin) if finding.is_wrong]:
            raise _make_resume_error(origin, " ".join(errors))
        study = inherit_settings(study, origin.metadata)
        with suppress(CorruptFileError):
            stored_dataset = Dataset.load(origin.directory.dataset)
    elif study.model.startswith(HUB_PREFIXES) and study.training.pretrained:
        from tuner.models.factory import get_interpolation

        study = study.with_defaults({"data.interpolation": get_interpolation(study.model)})
    dataset = None if study.trainable else prepare_dataset(study, database.cache, stored_dataset)
    if dataset and not origin:
        study = _apply_data_defaults(study, dataset)
    if study.search.tune == "auto":
        settings = choose_tuned_settings(study, has_features=bool(dataset and dataset.is_features))
        study = study.with_defaults({"search.tune": settings})
    if dataset:
        _validate_against_dataset(study, dataset, database.cache)
    if stored is None:
        return ResolvedStudy(study, dataset, sweep_name or study.name)
    if not find_revision_changes(stored.metadata, study, dataset):
        if dataset:
            _verify_format_1_model(stored, study, dataset)
        return ResolvedStudy(study, dataset, stored.metadata.name)
    revision = stored.metadata.revision + 1
    changes = "Its training function changed." if study.trainable else "Its data changed."
    if stored_dataset and dataset:
        changes = describe_changes(stored_dataset, dataset)
    logger.info("Revision %d of %s. %s", revision, study.name, changes)
    return ResolvedStudy(study, dataset, make_revision_name(study.name, revision), stored)


def load_unchanged_dataset(snapshot: StudySnapshot, database: Database) -> Dataset:
    """Prepare a stored study's data set again from its source.

    Raises:
        InputError: If it differs from the data set that the study ran on.
    """
    stored = Dataset.load(snapshot.directory.dataset)
    current = prepare_dataset(snapshot.study, database.cache, stored)
    if (current.digest, current.classes) == (stored.digest, stored.classes):
        return current
    raise InputError(
        f"the data of {snapshot.metadata.name} changed after it ran. "
        f"{describe_changes(stored, current)} Run the study again, which starts a new revision"
    )


def get_class_count(dataset: Dataset | None) -> int:
    """Return the class count that search spaces are built for. A trainable's is unknown."""
    return len(dataset.classes) if dataset else Task.classes


def describe_dataset(dataset: Dataset) -> str:
    """Return one line with the class names and the split sizes."""
    unit = "rows" if dataset.is_features else "images"
    names = ", ".join(dataset.classes[:_MAX_LISTED_CLASSES])
    if (unlisted_count := len(dataset.classes) - _MAX_LISTED_CLASSES) > 0:
        names += f" and {unlisted_count:,} more"
    sizes = [len(dataset.get_split(split).indices) for split in SPLITS]
    counts = "{:,} training, {:,} validation and {:,} test {}".format(*sizes, unit)
    return f"{len(dataset.classes):,} classes ({names}); {counts}."


def count_usable_gpus() -> int:
    """Return this machine's GPU count. Raises InputError if torch cannot initialize them."""
    if not any(path.exists() for path in _GPU_DEVICE_FILES):
        return 0  # This saves the seconds that importing torch takes.
    import torch

    # device_count asks the management library, which works even when the driver is too old.
    if (gpu_count := torch.cuda.device_count()) and not torch.cuda.is_available():
        raise InputError(
            f"this machine has a GPU that torch {torch.__version__} cannot use; install a driver "
            f"for CUDA {torch.version.cuda}, or set resources.gpus: 0 to train on the CPU"
        )
    return gpu_count


def _apply_data_defaults(study: Study, dataset: Dataset) -> Study:
    if dataset.is_features:
        study = study.with_feature_defaults()
    class_counts = np.bincount(dataset.train.labels, minlength=len(dataset.classes))
    study = study.with_defaults(choose_data_defaults(class_counts.tolist()))
    # Linear layers are cheap enough to train five times, where one split cannot rank them.
    train_count = len(dataset.train.labels)
    is_small = train_count <= _MAX_CROSS_VALIDATED_DEFAULT
    if not (study.is_linear and is_small and dataset.validation_labels == "noisy"):
        return study
    # A few large groups can leave a fold with little to train on.
    min_count = min(len(fold.train.labels) for fold in dataset.rotations)
    has_even_folds = min_count >= max(train_count / 2, study.training.batch_size)
    return study.with_defaults({"search.cross_validate": has_even_folds})


def _validate_against_dataset(study: Study, dataset: Dataset, cache_directory: Path) -> None:
    """Check the study's own settings, its losses, and each model and batch size that it tunes."""
    tasks = []
    families = resolve_families(study, len(dataset.classes))
    for family in families.values():
        params = {axis.name: axis.grid[0] for axis in family.space.axes}
        if is_code_reference(family.loss):
            tasks.append(create_task(study, family.loss, params, 0))
    _validate_recipe(study, dataset, tasks)
    for axis in families[BASELINE_FAMILY].space.axes:
        for value in axis.grid if axis.name in ("model", "batch_size") else ():
            task = create_task(study, BASELINE_FAMILY, {axis.name: value}, 0)
            _validate_recipe(apply_task_settings(study, task), dataset, [])
    if study.corruptions is not None:
        from tuner.data.corruptions.datasets import validate_corruptions

        validate_corruptions(study.corruptions, dataset, cache_directory)


def _validate_recipe(study: Study, dataset: Dataset, user_loss_tasks: list[TrainingTask]) -> None:
    image_count = len(dataset.train.indices)
    if study.search.cross_validate:
        if dataset.validation_labels == "clean" or image_count > _MAX_CROSS_VALIDATED:
            raise InputError(
                f"search.cross_validate needs at most {_MAX_CROSS_VALIDATED:,} training samples "
                f"and no data.validation, but there are {image_count:,} and the validation labels "
                f"are {dataset.validation_labels}; set it to false, under a new name if the study "
                "has run"
            )
        image_count = min(image_count, *(len(fold.train.indices) for fold in dataset.rotations))
    if (batch_size := study.training.batch_size) > image_count:
        raise InputError(
            f"training.batch_size is {batch_size}, but there are {image_count} training images; "
            f"give {2 ** int(math.log2(max(image_count // 4, 2)))} or so"
        )
    is_dense = study.model in ("linear", "mlp")
    if dataset.is_features and not is_dense:
        raise InputError(
            f"model is {study.model}, but the data are feature vectors; give linear or mlp"
        )
    if not is_dense and (side := min(dataset.load_images().shape[1:3])) < _MIN_IMAGE_SIDE:
        raise InputError(
            f"model is {study.model}, but the images are {side} pixels across; "
            f"give model: mlp, or a data.image_size of {_MIN_IMAGE_SIDE} or more"
        )
    if user_loss_tasks or study.model not in NETWORKS:
        from tuner.training.profiling import validate_model_and_losses

        validate_model_and_losses(study, dataset, user_loss_tasks)


def _verify_format_1_model(stored: StudySnapshot, study: Study, dataset: Dataset) -> None:
    """Check a user's model by its predictions, as format 1 hashed neither modules nor weights."""
    metadata, directory = stored.metadata, stored.directory
    if metadata.format > 1 or metadata.pinned_fingerprint or not is_code_reference(study.model):
        return
    from tuner.training.evaluation import verify_record

    keys = (trial.key for trial in stored.trials if trial.state == "complete")
    if key := next((key for key in keys if directory.get_weights_path(key).exists()), None):
        try:
            # A corrupt file is no evidence either way, and the run regenerates it.
            with suppress(CorruptFileError):
                verify_record(
                    study, dataset, directory.get_result_path(key), directory.get_weights_path(key)
                )
        except InputError as error:
            raise _make_resume_error(stored, str(error)) from None


def _make_resume_error(stored: StudySnapshot, reason: str) -> InputError:
    name = stored.metadata.name
    return InputError(
        f"the study {name} cannot be continued. {reason}\n"
        f"Run it under another name (--set name=NEW), or run: tuner delete {name}"
    )
