"""The stored form of studies and trials. Readers need only these, and never run the planner.

Serialized names never change. To rename a field, add it to `_SERIALIZED_NAMES`;
tests/store/test_records.py pins every serialized name.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from tuner.artifacts import StudyDirectory
from tuner.fileio import FORMAT_VERSION
from tuner.spec.schema import ParamValue, Study, flatten_keys, nest_keys
from tuner.trial import Params, Stage, TrialRecord, TrialResult

TRIAL_ATTRIBUTE, RESULT_ATTRIBUTE = "trial", "outcome"
"""The user attributes of an Optuna trial that hold its TrialRecord and its TrialResult."""
# By Python field name, in any stored class: the serialized name, where the two differ.
_SERIALIZED_NAMES = {
    "directory": "folder",
    "exhausted_time_budget": "closed_by",
    "fingerprint": "identity",
    "pinned_fingerprint": "pinned_identity",
    "recent_errors": "faults",
}


def _get_serialized_name(field_name: str) -> str:
    return _SERIALIZED_NAMES.get(field_name, field_name)


class _Record(BaseModel):
    model_config = ConfigDict(
        alias_generator=_get_serialized_name, validate_by_name=True, serialize_by_alias=True
    )


class AxisRecord(_Record):
    """One parameter of a family's search space."""

    name: str
    scale: str
    searched: bool
    bounds: tuple[float, float] | None = None
    """None in format 1, and for the scale "choice"."""
    choices: list[ParamValue] | None = None
    """The values of an axis with the scale "choice"."""


class FamilyRecord(_Record):
    """The planner's latest state for a family. The winner is derived from it and the trials."""

    loss: str
    source: str | None
    """The digest of the source code, for a user's loss."""
    axes: list[AxisRecord]
    published: Params | None
    """The default parameters of the loss."""
    stage: Stage = "broad"
    planned: int = 0
    finished: int = 0
    peaks: list[Params] = []
    finalists: list[tuple[Params, list[int]]] = []
    """The parameters of each finalist, with the seeds that it is trained on."""
    as_good: list[dict[str, tuple[float, float]]] = []
    """For each finalist, the range of each axis whose scores are within noise of its score."""
    selected: Params | None = None
    """The adaptive planner's best parameters for the family. None under the grid strategy."""
    is_winner: bool = False
    """Whether the adaptive planner chose this family."""


class DataRecord(_Record):
    """A summary of the study's dataset. A trainable has none, and takes the defaults."""

    digest: str = ""
    classes: list[str] = []
    sizes: dict[str, int] = {}
    """The number of samples, by split."""
    validation_labels: Literal["clean", "noisy"] = "noisy"
    test_labels: Literal["clean", "noisy"] = "noisy"
    realised_noise: float | None = None
    """The fraction of labels that noise injection changed."""
    notices: list[str] = []


class NoiseRecord(_Record):
    """The estimated fraction of wrong labels, with its interval. The matrix is in noise.npz."""

    rate: float
    low: float
    high: float
    corrects: bool
    """Whether trials are ranked by the noise-corrected score."""


class StudyMetadata(_Record):
    """Everything that the database holds about a study, apart from its trials."""

    format: int = FORMAT_VERSION
    name: str
    """The stored name: NAME, or NAME@REVISION, with a suffix for one rate of a sweep."""
    revision: int = 1
    initial_points: dict[str, list[Params]] = {}
    """By family, the finalists of the previous revision, from which the search starts."""
    spec: dict[str, Any]
    """The resolved settings. Read them through `StudySnapshot.study`."""
    explicit_keys: list[str] | None = None
    """The dotted keys of `spec` that the user wrote. Format 1 did not record them."""
    fingerprint: dict[str, Any]
    """The settings that a later run may not change."""
    pinned_fingerprint: dict[str, Any] = {}
    """For format 1: the fingerprint at the first resume, which covers more of a user's model."""
    directory: str
    state: Literal["running", "finished", "failed", "interrupted"] = "running"
    error: str | None = None
    driver: str = ""
    """The process and host that last ran the study."""
    recent_errors: list[str] = []
    """The errors of the most recent failed packs, oldest first."""
    versions: dict[str, str] = {}
    data: DataRecord
    families: dict[str, FamilyRecord] = {}
    noise: NoiseRecord | None = None
    seconds: float = 0.0
    """Wall time, summed over all runs."""
    seconds_left: float | None = None
    exhausted_time_budget: float | None = None
    """The value of `search.max_time` that ended the search early, if one did."""


@dataclass(frozen=True)
class StudySnapshot:
    """A stored study at one moment."""

    metadata: StudyMetadata
    directory: StudyDirectory
    trials: list[TrialRecord]
    """The newest record of each trial, for the current families and their current source code."""

    @cached_property
    def study(self) -> Study:
        """The validated settings that the study was stored with."""
        return load_stored_study(self.metadata)

    @property
    def scored_count(self) -> int:
        """The number of samples that each trial is scored on; 0 for a trainable."""
        splits = ["validation", "train"] if self.study.search.cross_validate else ["validation"]
        return sum(self.metadata.data.sizes.get(split, 0) for split in splits)


def make_revision_name(name: str, revision: int) -> str:
    """Return the stored name of a revision of the study `name`."""
    return name if revision == 1 else f"{name}@{revision}"


def split_revision_name(name: str) -> tuple[str, int | None]:
    """Split `NAME@REVISION`. The revision is None if `name` has no such suffix."""
    match = re.fullmatch(r"(.+)@([1-9][0-9]{0,8})", name)
    return (match[1], int(match[2])) if match else (name, None)


def serialize_trial(record: TrialRecord) -> dict[str, Any]:
    """Return the user attributes of a new trial. The dashboard shows `stage` and `seed`."""
    document = _serialize_fields(record, "family", "result", "id")
    return {"stage": record.stage, "seed": record.seed, TRIAL_ATTRIBUTE: document}


def serialize_result(result: TrialResult) -> dict[str, Any]:
    """Return the user attributes that a trial gains when it finishes."""
    reason = {"reason": f"{result.state}: {result.reason}"} if result.reason else {}
    return {RESULT_ATTRIBUTE: _serialize_fields(result)} | reason


def deserialize_trial(family: str, trial_id: int, attributes: Mapping[str, Any]) -> TrialRecord:
    """Return the record that `serialize_trial` and `serialize_result` stored as `attributes`."""
    document = attributes.get(RESULT_ATTRIBUTE)
    result = TrialResult(**_deserialize_fields(TrialResult, document)) if document else None
    values = _deserialize_fields(TrialRecord, attributes[TRIAL_ATTRIBUTE])
    return TrialRecord(family=family, result=result, id=trial_id, **values)


def _serialize_fields(record: Any, *excluded: str) -> dict[str, Any]:
    return {
        _get_serialized_name(name): value
        for name, value in asdict(record).items()
        if name not in excluded
    }


def _deserialize_fields(record_type: type, document: Mapping[str, Any]) -> dict[str, Any]:
    keys = {field.name: _get_serialized_name(field.name) for field in fields(record_type)}
    return {name: document[key] for name, key in keys.items() if key in document}


# For each key added since format 1, the value that reproduces format 1's behaviour.
_FORMAT_1_VALUES: dict[str, Any] = {
    "data.exclude_labels": [],
    "data.skip_unreadable": False,
    "data.resize": "crop",
    "data.interpolation": "bicubic",
    "data.white_level": 65535,
    "training.sampling": "uniform",
    "training.torchvision_normalization": "imagenet",
    "training.ema_decay": 0.0,
    "training.mixup_alpha": 0.0,
    "training.input_dropout": 0.0,
    "training.method": "standard",
    "training.l1_penalty": 0.0,
    "training.head_init": "random",
}
# Format 1 did not record which keys were explicit. These were empty unless they were.
_FORMAT_1_OPTIONAL_KEYS = (
    *("data.root", "data.limit", "data.test_limit", "data.holdout", "data.validation", "data.test"),
    *("data.file_column", "data.label_column", "data.group", "corruptions", "search.tune"),
    *("training.linear_weight_decay", "training.clip_norm", "training.augmix", "training.frozen"),
)
# Prefixes of the keys whose absence is itself a setting: no injected noise, no limit.
_NEVER_INHERITED = (
    "noise",
    "data.corrections",
    "trainable",
    "resources",
    "search.max_trials",
    "search.max_time",
)


def get_implied_settings(metadata: StudyMetadata) -> dict[str, Any]:
    """Return, by dotted key, the values that apply where the stored study predates a key."""
    if metadata.spec.get("trainable"):
        return {}
    return _FORMAT_1_VALUES | {"data.test_labels": metadata.data.test_labels}


def load_stored_study(metadata: StudyMetadata) -> Study:
    """Return the resolved study. Every key of a format-1 study counts as explicit."""
    study = Study.model_validate(nest_keys(_get_stored_settings(metadata)))
    return (
        study
        if metadata.explicit_keys is None
        else study.with_explicit_keys(metadata.explicit_keys)
    )


def inherit_settings(study: Study, metadata: StudyMetadata) -> Study:
    """Return `study`, with the stored value of each key that both studies left unset.

    Removing an explicit key is an edit, so that key takes its default.
    """
    stored, explicit_keys = _get_stored_settings(metadata), metadata.explicit_keys
    if explicit_keys is None:
        explicit_keys = [key for key in _FORMAT_1_OPTIONAL_KEYS if stored.get(key)]
    inherited = {
        key: value
        for key, value in stored.items()
        if key not in explicit_keys and not key.startswith(_NEVER_INHERITED)
    }
    if isinstance(tuned := inherited.get("search.tune"), dict):
        # This mapping came from `auto`, which never tunes a key that the user wrote.
        written = {key.removeprefix("training.") for key in study.get_explicit_keys()}
        inherited["search.tune"] = {key: tuned[key] for key in tuned if key not in written}
    try:
        return study.with_defaults(inherited)
    except ValidationError:
        # An edit conflicts with a stored value. The fingerprint check lists the differences.
        return study


def _get_stored_settings(metadata: StudyMetadata) -> dict[str, Any]:
    return get_implied_settings(metadata) | flatten_keys(metadata.spec)
