"""Exporting a study's winner as a model directory."""

import json
import logging
import statistics
from dataclasses import replace
from pathlib import Path

from tuner.analysis.results import select_best_trials, select_winning_family
from tuner.data.dataset import Dataset
from tuner.driver.fingerprint import WEIGHTS_DIGEST_KEY, apply_task_settings, create_task
from tuner.driver.validation import load_unchanged_dataset
from tuner.errors import InputError, StudyError, suggest_name
from tuner.fileio import CorruptFileError, hash_json, read_archive
from tuner.metrics import compute_accuracy
from tuner.models.classifier import (
    METADATA_FILE,
    SOURCE_FILE,
    WEIGHTS_FILE,
    ModelMetadata,
    load_model,
)
from tuner.models.export import (
    check_collisions,
    check_self_contained,
    stage_directory,
    write_model_files,
    write_model_metadata,
)
from tuner.models.onnx_export import ONNX_FILE, write_onnx
from tuner.spec.schema import Study
from tuner.store.database import Database
from tuner.store.outputs import check_output_path
from tuner.store.records import StudySnapshot, load_stored_study
from tuner.training.backend import retrain_on_all_data
from tuner.training.evaluation import create_model_metadata, read_weights, verify_predictions
from tuner.training.inputs import InputPipeline
from tuner.training.profiling import get_weights_digest
from tuner.user_code import is_code_reference, matches_digest, split_reference

logger = logging.getLogger(__name__)

_ONNX_SAMPLE_COUNT = 32


def export_model(
    snapshot: StudySnapshot,
    database: Database,
    output_directory: Path,
    retrain: bool,
    family: str | None,
    onnx: bool,
) -> ModelMetadata:
    """Write and verify the winner's model. See `tuner.save_model` for the errors."""
    name, directory = snapshot.metadata.name, snapshot.directory
    if snapshot.study.trainable:
        raise InputError(
            f"{name} ran a training function, which saves its own models; "
            f"those of its confirm trials are in {directory.root / 'weights'}"
        )
    is_finished = snapshot.metadata.state == "finished"
    if not is_finished or not (family := family or select_winning_family(snapshot)):
        raise StudyError(f"{name} has no winner yet; run it to its end first")
    if family not in (families := snapshot.metadata.families):
        raise InputError(f"--family is {family}; {suggest_name(family, families)}")
    runs = [(trial, trial.result) for trial in select_best_trials(snapshot, family) if trial.result]
    if not runs:
        raise StudyError(f"every trial of {family} diverged or failed; choose another --family")
    old_files = _validate_output_directory(output_directory, snapshot, database)
    study, dataset = load_stored_study(snapshot.metadata), Dataset.load(directory.dataset)
    if retrain or not dataset.images_file.exists():
        dataset = load_unchanged_dataset(snapshot, database)
    _validate_user_code(snapshot, study, dataset, family if retrain else None)

    trial, result = max(runs, key=lambda run: run[1].score or 0)
    task = create_task(study, families[family].loss, trial.params, trial.seed)
    study = apply_task_settings(study, task)
    if not retrain and trial.stage != "confirm":
        logger.info("%s was not confirmed and has no stored weights, so it is trained now.", family)
        retrain = True
    if retrain:
        # With no validation split left, training stops where the confirm trials did best.
        epoch = statistics.median_high(result.kept_epoch or 1 for _, result in runs)
        use_average = statistics.median_high(result.is_averaged for _, result in runs)
        weights, expected_arrays, has_test_split = retrain_on_all_data(
            study, dataset, database.cache, task, epoch, use_average
        )
    else:
        epoch, has_test_split = result.kept_epoch or 1, True
        try:
            weights = read_weights(directory.get_weights_path(trial.key))
            expected_arrays, _ = read_archive(directory.get_result_path(trial.key))
        except CorruptFileError as error:
            raise StudyError(
                f"{error}; repeat the `tuner run` command of {name} to train that trial again, "
                "or add --retrain"
            ) from error
    provenance = {
        "study": name,
        "study_id": _get_study_id(snapshot),
        "loss": family,
        "params": trial.params,
        "seed": trial.seed,
        "epoch": epoch,
        "on_all_data": retrain,
        "metric": study.search.metric,
        "test": None,
        "test_labels": dataset.test_labels,
    }
    pipeline = InputPipeline(study, dataset, database.cache)
    with stage_directory(output_directory, old_files) as staging_directory:
        metadata = create_model_metadata(pipeline, provenance)
        all_weights = pipeline.get_backbone_weights() | weights
        metadata = write_model_files(staging_directory, metadata, all_weights)
        write_model_metadata(staging_directory, metadata)
        if is_code_reference(study.model):
            check_self_contained(staging_directory, split_reference(study.model)[0])
        model = load_model(staging_directory)
        predictions = verify_predictions(model, study, dataset, expected_arrays)
        if has_test_split:
            accuracy = compute_accuracy(predictions, dataset.test.labels, study.search.metric)
            metadata = replace(metadata, trained=provenance | {"test": accuracy})
        if onnx:
            samples = dataset.load_images()[dataset.train.indices[:_ONNX_SAMPLE_COUNT]]
            onnx_entry = write_onnx(load_model(staging_directory), samples, staging_directory)
            metadata = replace(metadata, onnx=onnx_entry, files=[*metadata.files, ONNX_FILE])
        write_model_metadata(staging_directory, metadata)
    return metadata


def _get_study_id(snapshot: StudySnapshot) -> str:
    return hash_json([snapshot.metadata.name, snapshot.metadata.fingerprint])


def _validate_output_directory(
    directory: Path, snapshot: StudySnapshot, database: Database
) -> list[str]:
    """Return the files of this study's earlier export, which are all that may be replaced."""
    check_output_path(directory, database)
    if directory.exists() and not directory.is_dir():
        raise InputError(f"-o {directory} is a file; give a directory")
    old_files = _list_earlier_export(directory, snapshot)
    check_collisions(directory, [METADATA_FILE, WEIGHTS_FILE], old_files)
    for name in old_files:
        check_output_path(directory / name, database)
    return old_files


def _list_earlier_export(directory: Path, snapshot: StudySnapshot) -> list[str]:
    try:
        model = ModelMetadata(**json.loads((directory / METADATA_FILE).read_bytes()))
        study_name = model.trained["study"]
    except OSError, ValueError, KeyError, TypeError:
        return []
    stored = snapshot.metadata
    if "study_id" in model.trained:
        is_same_study = model.trained["study_id"] == _get_study_id(snapshot)
    else:
        has_same_classes = stored.data.classes == model.classes
        is_same_study = stored.format == 1 and stored.name == study_name and has_same_classes
    if not is_same_study:
        raise InputError(
            f"-o {directory} holds a model of another study ({study_name}); "
            "give another directory, or remove that model"
        )
    files = model.files or [WEIGHTS_FILE, *[SOURCE_FILE] * is_code_reference(model.model)]
    root = directory.resolve()
    files = [name for name in files if (root / name).resolve().is_relative_to(root)]
    return [METADATA_FILE, *files]


def _validate_user_code(
    snapshot: StudySnapshot, study: Study, dataset: Dataset, family_name: str | None
) -> None:
    """Raise InputError if the user's model, or the loss of `family_name`, changed since the run."""
    fingerprint = snapshot.metadata.fingerprint
    edited = "or a module that it imports, was edited after the study ran"
    if is_code_reference(study.model):
        fix = "restore that version, or run the study under another name"
        if not matches_digest(study.model, fingerprint["model"].rpartition(" ")[2]):
            raise InputError(f"{study.model}, {edited}; {fix}")
        weights_digest = get_weights_digest(study, dataset)
        if fingerprint.get(WEIGHTS_DIGEST_KEY, weights_digest) != weights_digest:
            raise InputError(
                f"{study.model} builds other initial weights than when the study ran: a file that "
                f"it loads was replaced; {fix}"
            )
    family = snapshot.metadata.families.get(family_name or "")
    if family and family.source and not matches_digest(family.loss, family.source):
        raise InputError(f"{family.loss}, {edited}; run the study again")
