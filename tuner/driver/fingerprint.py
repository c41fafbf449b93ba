"""A study's fingerprint, which decides whether it can resume, and the keys of its tasks.

Stored studies hold these hashes, so the names and values that go into them never change.
"""

import hashlib
import importlib.metadata
import platform
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tuner.data.dataset import SPLITS, Dataset
from tuner.errors import InputError
from tuner.fileio import Arrays, hash_json
from tuner.losses.parameters import canonicalize_loss, convert_to_loss_args
from tuner.spec.schema import Study, flatten_keys
from tuner.store.database import Database
from tuner.store.records import DataRecord, StudyMetadata, get_implied_settings
from tuner.trial import TrainingTask
from tuner.user_code import compute_source_digest, is_code_reference, split_reference

DATASET_DIGEST_KEY = "data (its images, labels or splits)"
WEIGHTS_DIGEST_KEY = "model (its initial weights)"
# A change to one of these starts a new revision of a study.
_REVISION_KEYS = {
    *(DATASET_DIGEST_KEY, "trainable"),
    *("data.exclude_labels", "data.skip_unreadable", "data.test_labels"),
}
_DATA_KEYS = {
    *("limit", "test_limit", "image_size", "holdout", "exclude_labels", "skip_unreadable"),
    *("resize", "interpolation", "white_level"),
}


def build_fingerprint(study: Study, dataset: Dataset | None) -> dict[str, Any]:
    """Return every setting that affects a training or its score, by dotted key, without paths."""
    if dataset is None:
        return {"trainable": _describe_model(str(study.trainable)), "seed": study.seed}
    corruptions = study.corruptions and ("generate" if study.corruptions == "generate" else "files")
    fingerprint = flatten_keys(
        {
            "data": study.data.model_dump(include=_DATA_KEYS)
            | {"test_labels": dataset.test_labels},
            "noise": study.noise.model_dump(exclude={"file", "matrix"}) if study.noise else {},
            "training": study.training.model_dump(),
            "search": study.search.model_dump(include={"score", "metric", "images"}),
            "model": _describe_model(study.model),
            "corruptions": corruptions,
            "seed": study.seed,
            DATASET_DIGEST_KEY: dataset.digest,
        }
    )
    if study.search.cross_validate:
        # The digest does not cover the groups, on which the folds depend.
        ids = [dataset.sample_ids[fold.validation.indices].tobytes() for fold in dataset.rotations]
        fold_digests = [hashlib.sha256(fold_ids).hexdigest() for fold_ids in ids]
        fingerprint[DATASET_DIGEST_KEY] = hash_json([dataset.digest, fold_digests])
        fingerprint["search.cross_validate"] = True
    if is_code_reference(study.model):
        from tuner.training.profiling import get_weights_digest

        fingerprint[WEIGHTS_DIGEST_KEY] = get_weights_digest(study, dataset)
    return fingerprint


def find_revision_changes(
    stored: StudyMetadata, study: Study, dataset: Dataset | None
) -> list[str]:
    """Return the fingerprint keys that differ. If there are none, the stored study can resume.

    Raises:
        InputError: If a setting differs. Only the data or the training function may change.
    """
    # The stored fingerprint is hashed into task keys, so later keys are never added to it.
    old = get_implied_settings(stored) | stored.fingerprint | stored.pinned_fingerprint
    new = build_fingerprint(study, dataset)
    if study.trainable:
        old = stored.fingerprint
    if stored.format == 1 and not stored.pinned_fingerprint:
        new["model"] = _describe_model(study.model, include_modules=False)
        new.pop(WEIGHTS_DIGEST_KEY, None)
    changed_keys = [key for key in old | new if old.get(key) != new.get(key)]
    # Other initial weights follow from any other model or class count.
    if len(changed_keys) > 1:
        changed_keys = [key for key in changed_keys if key != WEIGHTS_DIGEST_KEY]
    if refused_keys := [
        key for key in changed_keys if key not in _REVISION_KEYS or "/" in stored.name
    ]:
        lines = "".join(f"\n  {key} was {old.get(key)}, is {new.get(key)}" for key in refused_keys)
        raise InputError(
            f"the study {stored.name} exists, with other settings:{lines}\n"
            f"Give this one another name (--set name=NEW), or run: tuner delete {study.name}"
        )
    if dataset and dataset.classes != stored.data.classes:
        changed_keys.append(DATASET_DIGEST_KEY)
    return changed_keys


def create_metadata(
    name: str, study: Study, dataset: Dataset | None, database: Database
) -> StudyMetadata:
    """Return the metadata of a study that has not run."""
    fingerprint = build_fingerprint(study, dataset)
    directory_name = f"{study.name}-{hash_json([name, fingerprint])[:8]}"
    return StudyMetadata(
        name=name,
        spec={},
        fingerprint=fingerprint,
        directory=str(database.home / "studies" / directory_name),
        data=DataRecord(
            digest=dataset.digest,
            classes=dataset.classes,
            sizes={split: len(dataset.get_split(split).indices) for split in SPLITS},
            validation_labels=dataset.validation_labels,
            test_labels=dataset.test_labels,
            realised_noise=dataset.realised_noise,
            notices=dataset.notices,
        )
        if dataset
        else DataRecord(),
    )


def get_package_versions() -> dict[str, str]:
    packages = ("tuner", "torch", "ray", "optuna", "numpy")
    versions = {package: importlib.metadata.version(package) for package in packages}
    return {"python": platform.python_version()} | versions


def create_task(
    study: Study, loss: str, params: Mapping[str, float], trial_seed: int
) -> TrainingTask:
    """Return the task that trains `loss` at a trial's `params`. `hash_task` gives it its key."""
    seed, is_confirmation = 1000 * study.seed + trial_seed, trial_seed > 0
    settings: dict[str, Any] = {
        name: params[name] for name in study.search.tuned_names if name in params
    }
    args = convert_to_loss_args(loss, {k: v for k, v in params.items() if k not in settings})
    if study.trainable:
        # The function sees every parameter, so equivalent losses do not share a task.
        return TrainingTask(
            "", loss, args, seed, study.training, is_confirmation, params=dict(params)
        )
    model = settings.pop("model", study.model)
    training = study.training.model_copy(update=settings)
    # A setting at the study's own value is left out, so that its task is shared with `tune: []`.
    changes = {k: v for k, v in settings.items() if v != getattr(study.training, k)}
    changes |= {"model": model} if model != study.model else {}
    return TrainingTask(
        "", *canonicalize_loss(loss, args), seed, training, is_confirmation, model, changes
    )


def apply_task_settings(study: Study, task: TrainingTask) -> Study:
    """Return `study` with the model and the training settings of `task`."""
    return study.model_copy(update={"model": task.model or study.model, "training": task.training})


def hash_task(
    task: TrainingTask, source_digest: str | None, study_digest: str, weights: Arrays | None
) -> TrainingTask:
    """Return `task` with its key.

    Args:
        source_digest: Identifies a user's loss, in place of its path.
        study_digest: The hash of the study's fingerprint.
        weights: The noise-corrected score's weights, by which a confirmation selects its epoch.
    """
    if task.is_confirmation and weights is not None:
        content = b"".join(weights[name].round(9).tobytes() for name in sorted(weights))
        study_digest += hashlib.sha256(content).hexdigest()
    hash_input = {
        "key": "",
        "loss": source_digest or task.loss,
        "args": task.args,
        "seed": task.seed,
        "final": task.is_confirmation,
        "lr": task.training.lr,
        "weight_decay": task.training.weight_decay,
    }
    if params := {k: v for k, v in task.params.items() if task.model == "" or k not in hash_input}:
        hash_input["params"] = params
    return replace(task, key=hash_json([study_digest, hash_input]))


def _describe_model(model: str, include_modules: bool = True) -> str:
    if not is_code_reference(model):
        return model
    source_digest = compute_source_digest(model, include_modules)
    return f"{split_reference(model)[1]}, from the source {source_digest}"
