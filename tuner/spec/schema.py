"""The study file's schema. A field's description states its valid values in error messages."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from search_spaces.space import Axis, Scale
from tuner.errors import suggest_name
from tuner.spec.defaults import apply_defaults
from tuner.user_code import is_code_reference, split_reference

NAMED_DATA = ("digits", "fashion-mnist", "cifar10", "cifar100")
NETWORKS = ("linear", "mlp", "fashion-cnn", "cnn8", "wrn-40-2", "resnet34", "resnet34-cifar")
NAME_PATTERN = r"^\w[\w.-]{0,79}$"
_NAME_RULE = "up to 80 letters, digits, dots, dashes and underscores (in quotes, if a number)"
_POSITIVE_INTEGER_RULE = "a whole number of 1 or more"
MAX_TERMS = 20
MAX_AXIS_VALUES = 1_000
MAX_TUNED_SETTINGS = 20
# A trainable replaces these keys. Study holds the placeholders, so that no field is optional.
_TRAINABLE_PLACEHOLDERS: dict[str, Any] = {
    "data": {"source": "none"},
    "noise": None,
    "model": "none",
    "training": {"epochs": 1, "lr": 1},
    "corruptions": None,
}
# YAML 1.1 reads 1e-3 as a string.
_EXPONENT_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+"

ParamValue = int | float | str | bool
Fraction = Annotated[float, Field(ge=0, le=1)]
_MatrixRow = Annotated[list[Fraction], Field(fail_fast=True)]


class Section(BaseModel):
    """An immutable mapping of settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_numbers(cls, value: Any, info: Any) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name].annotation is not bool:
            raise ValueError("")
        return str(value) if isinstance(value, Path) else value


class Data(Section):
    """The data source, its splits and its preprocessing."""

    source: str = Field(
        min_length=1,
        description=f"{', '.join(NAMED_DATA)}, a directory, a label table, a .npz or file.py:name",
    )
    root: str | None = Field(
        default=None, description="the directory of a named data set or a table's images"
    )
    limit: int | None = Field(
        default=None, ge=2, description="a number of training images, such as 10000"
    )
    test_limit: int | None = Field(
        default=None, ge=1, description="a number of test images, such as 1000"
    )
    image_size: int | None = Field(
        default=None, ge=8, le=1024, description="8 to 1024 pixels, such as 32"
    )
    holdout: float | None = Field(
        default=None, gt=0, lt=0.5, description="a fraction between 0 and 0.5, such as 0.1"
    )
    validation: str | None = Field(default=None, description="a source of images with clean labels")
    test: str | None = Field(default=None, description="a source of test images with clean labels")
    file_column: str | None = Field(default=None, description="a column's name")
    label_column: str | None = Field(default=None, description="a column's name")
    group: str | None = Field(default=None, description="a column's name, such as patient")
    test_labels: Literal["clean", "noisy"] | None = Field(
        default=None, description="clean or noisy"
    )
    exclude_labels: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = Field(
        default=[], description="a list of labels, such as [Unsure]"
    )
    corrections: str | None = Field(
        default=None,
        min_length=1,
        description="the path of a CSV file with the columns file and label",
    )
    skip_unreadable: bool = Field(default=False, description="true or false")
    resize: Literal["stretch", "crop"] = "stretch"
    interpolation: Literal["bicubic", "bilinear", "lanczos", "nearest"] | None = Field(
        default=None, description="bicubic, bilinear, lanczos or nearest"
    )
    white_level: int | None = Field(
        default=None, ge=1, le=65535, description="the 16-bit value that is white, such as 4095"
    )


class Noise(Section):
    """Label noise to inject."""

    kind: Literal[
        "symmetric",
        "asymmetric",
        "sequential",
        "superclass",
        "superclass_pairs",
        "block_cyclic",
        "matrix",
        "human",
    ] = "symmetric"
    rate: Fraction | None = Field(default=None, description="a fraction from 0 to 1, such as 0.4")
    exact: bool = Field(
        default=True, description="true (an exact count per class) or false (Bernoulli)"
    )
    matrix: Annotated[list[_MatrixRow], Field(fail_fast=True)] | None = Field(
        default=None, description="a row of probabilities from 0 to 1 for each true class"
    )
    file: str | None = Field(
        default=None, description="the path of CIFAR-10_human.pt or CIFAR-100_human.pt"
    )
    labels: str | None = Field(
        default=None, description="a label set in the file, such as worse_label"
    )

    @model_validator(mode="after")
    def _check_keys_for_kind(self) -> Self:
        required_key = {"matrix": "matrix", "human": "file"}.get(self.kind, "rate")
        if getattr(self, required_key) is None:
            rule = Noise.model_fields[required_key].description
            raise ValueError(f"kind {self.kind} needs noise.{required_key}: {rule}")
        allowed = {required_key, "labels"} if self.kind == "human" else {required_key}
        for key in ("rate", "matrix", "file", "labels"):
            if key not in allowed and getattr(self, key) is not None:
                raise ValueError(f"kind {self.kind} does not use noise.{key}; remove it")
        return self


class Training(Section):
    """The training recipe."""

    epochs: int = Field(ge=1, description=_POSITIVE_INTEGER_RULE)
    batch_size: int = Field(
        default=128, ge=2, description="a whole number of 2 or more, such as 128"
    )
    lr: float = Field(gt=0, description="a positive number, such as 0.01")
    keep: Literal["best", "last"] = "best"
    optimizer: Literal["sgd", "adamw"] = "sgd"
    momentum: float = Field(
        default=0.9, gt=0, lt=1, description="a number between 0 and 1, such as 0.9"
    )
    nesterov: bool = Field(default=True, description="true or false")
    weight_decay: float = Field(default=5e-4, ge=0, description="0 or more, such as 0.0005")
    linear_weight_decay: float | None = Field(
        default=None, ge=0, description="0 or more, such as 0.01"
    )
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    step_epochs: int = Field(default=20, ge=1, description=_POSITIVE_INTEGER_RULE)
    final_lr: float = Field(default=0.0, ge=0, description="0 or more, such as 0.000001")
    warmup_epochs: float = Field(default=0.0, ge=0, description="0 or more, such as 1")
    clip_norm: float | None = Field(default=None, gt=0, description="a positive number, such as 5")
    augment: Literal["none", "crop", "flip_crop", "scale_crop", "resized_crop"] = "none"
    sampling: Literal["uniform", "balanced"] = "uniform"
    padding: Literal["black", "mean"] = "black"
    augmix: bool = Field(default=False, description="true or false")
    js_weight: float = Field(default=12.0, ge=0, description="0 or more, such as 12")
    normalize: Literal["data", "half", "pretrained"] = "data"
    torchvision_normalization: Literal["weights", "imagenet"] = "weights"
    pretrained: bool = Field(default=False, description="true or false")
    frozen: bool = Field(default=False, description="true or false")
    precision: Literal["auto", "float32"] = "auto"
    ema_decay: float = Field(
        default=0.0, ge=0, lt=1, description="0 (off) or a number below 1, such as 0.998"
    )
    mixup_alpha: float = Field(default=0.0, ge=0, description="0 (off) or more, such as 1")
    input_dropout: float = Field(
        default=0.0, ge=0, lt=1, description="0 (off) or a fraction below 1, such as 0.2"
    )
    method: Literal["standard", "elr", "relabel"] = "standard"
    head_init: Literal["random", "fitted"] = "random"
    l1_penalty: Literal["auto"] | Annotated[float, Field(ge=0)] = Field(
        default="auto", description="auto, or 0 or more, such as 0.00005"
    )

    @field_validator("l1_penalty", mode="wrap")
    @classmethod
    def _merge_union_errors(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError("") from None

    @model_validator(mode="after")
    def _check_frozen_without_augmentation(self) -> Self:
        if self.frozen and (self.augmix or self.augment != "none"):
            raise ValueError(
                "frozen computes features once, so it cannot augment; "
                "remove training.augment and training.augmix"
            )
        return self


class LossConfig(Section):
    """A loss family to tune. In a study file, a bare name stands for `{name: NAME}`."""

    name: str = Field(description="a loss, such as alpha, or file.py:name")
    label: str | None = Field(default=None, pattern=NAME_PATTERN, description=_NAME_RULE)
    grid: dict[str, Annotated[list[float], Field(min_length=1)]] = Field(
        default={}, description="a list of numbers for each parameter, such as {alpha: [1, 2, 4]}"
    )
    bounds: dict[str, tuple[float, float]] = Field(
        default={}, description="two numbers for each parameter, such as {alpha: [1, 10]}"
    )
    fixed: dict[str, Annotated[float | list[float] | str, Field(union_mode="left_to_right")]] = (
        Field(default={}, description="a value for each parameter, such as {alpha: 3}")
    )
    terms: int | None = Field(
        default=None, ge=2, le=MAX_TERMS, description=f"the number of λ terms: 2 to {MAX_TERMS}"
    )

    @property
    def family(self) -> str:
        """The name under which the family's results are stored."""
        default_name = split_reference(self.name)[1] if is_code_reference(self.name) else self.name
        return self.label or default_name

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        for key, values in self.grid.items():
            if len(values) > MAX_AXIS_VALUES:
                raise ValueError(
                    f"grid.{key} has {len(values):,} values; give at most {MAX_AXIS_VALUES:,}"
                )
        for key in (*self.grid, *self.bounds, *self.fixed):
            if (match := re.fullmatch(r"lambda_(\d+)", key)) and int(match[1]) > MAX_TERMS:
                raise ValueError(f"{key} is beyond the last term, lambda_{MAX_TERMS}")
        if isinstance(lambdas := self.fixed.get("lambdas"), list) and len(lambdas) > MAX_TERMS:
            raise ValueError(f"fixed.lambdas has {len(lambdas)} values; give at most {MAX_TERMS}")
        return self

    @model_serializer(mode="wrap")
    def _serialize_compactly(self, handler: SerializerFunctionWrapHandler) -> Any:
        values = {key: value for key, value in handler(self).items() if value}
        return self.name if set(values) == {"name"} else values


class TunedRange(Section):
    """The range of a numeric setting in `search.tune`."""

    bounds: tuple[float, float] = Field(description="two numbers, such as [0.001, 0.1]")
    scale: Scale = "linear"
    grid: list[float] | None = Field(
        default=None,
        min_length=1,
        max_length=MAX_AXIS_VALUES,
        description=f"1 to {MAX_AXIS_VALUES:,} numbers within the bounds",
    )
    integer: bool = Field(default=False, description="true or false")


TuneEntry = list[ParamValue] | TunedRange | None
"""A tuned setting's choices, its range, or None for its default range."""


def _parse_tune_entry(name: str, entry: Any) -> TuneEntry:
    """Validate one value of the mapping `search.tune`. Raise ValueError if it is invalid."""
    if entry is None:
        return None
    if isinstance(entry, Mapping | TunedRange):
        try:
            tuned_range = TunedRange.model_validate(entry)
        except ValidationError as error:
            problem = error.errors()[-1]
            key = str(problem["loc"][0])
            if (field := TunedRange.model_fields.get(key)) is None:
                raise ValueError(
                    f"{name}.{key} is not a key; {suggest_name(key, TunedRange.model_fields)}"
                ) from None
            state = "missing" if key not in entry else f"{dict(entry)[key]!r:.80}"
            rule = field.description or ", ".join(get_args(Scale))
            raise ValueError(f"{name}.{key} is {state}; give {rule}") from None
        # Axis checks the bounds against each other, the scale and the grid.
        values = (*tuned_range.bounds, *(tuned_range.grid or ()))
        Axis(name, values, tuned_range.bounds, tuned_range.scale, tuned_range.integer)
        return tuned_range
    if not isinstance(entry, list | tuple) or not 1 <= len(entry) <= MAX_AXIS_VALUES:
        raise ValueError(
            f"{name} is {entry!r:.80}; give a list of 1 to {MAX_AXIS_VALUES:,} choices, "
            "or a range such as {bounds: [0.001, 0.1], scale: log}"
        )
    choices = [
        float(item) if re.fullmatch(_EXPONENT_PATTERN, str(item)) else item for item in entry
    ]
    for choice in choices:
        if not isinstance(choice, ParamValue) or (
            isinstance(choice, float) and not math.isfinite(choice)
        ):
            raise ValueError(
                f"{name} holds {choice!r:.80}; give finite numbers, strings or booleans"
            )
        if choices.count(choice) > 1:
            raise ValueError(f"{name} holds {choice!r:.80} twice; keep one")
    return choices


class Search(Section):
    """The search strategy, its budget and its score."""

    strategy: Literal["grid", "adaptive"] = "adaptive"
    confirm_seeds: int = Field(default=3, ge=1, le=100, description="a whole number from 1 to 100")
    extra_seeds: int = Field(default=2, ge=0, le=100, description="a whole number from 0 to 100")
    max_trials: int | None = Field(default=None, ge=1, description=_POSITIVE_INTEGER_RULE)
    max_time: float | None = Field(
        default=None, gt=0, description="seconds, or a time such as 30m or 2h"
    )
    score: Literal["posterior", "corrected", "noisy"] = "posterior"
    metric: Literal["accuracy", "balanced_accuracy"] = "accuracy"
    images: Literal["clean", "corrupted"] = "clean"
    cross_validate: bool = False
    tune: Literal["auto"] | list[str] | dict[str, TuneEntry] = Field(
        default="auto",
        description="auto, a list such as [lr, weight_decay], or a mapping such as {lr: [0.1, 1]}",
    )

    @property
    def tuned_settings(self) -> dict[str, TuneEntry]:
        """The entries of `tune` by name. Empty until the driver has resolved `auto`."""
        if isinstance(self.tune, dict):
            return self.tune
        return {} if self.tune == "auto" else dict.fromkeys(self.tune)

    @property
    def tuned_names(self) -> tuple[str, ...]:
        """The names of the trial parameters that are settings, not arguments of the loss."""
        return tuple(self.tuned_settings)

    @field_validator("max_time", mode="before")
    @classmethod
    def _parse_duration(cls, value: Any) -> Any:
        if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*) ?([smhd])", value)):
            return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
        return value

    @field_validator("tune", mode="before")
    @classmethod
    def _parse_tune(cls, value: Any) -> Any:
        if value == "auto":
            return value
        if not isinstance(value, Mapping | list | tuple):
            raise ValueError("")
        if len(value) > MAX_TUNED_SETTINGS:
            raise ValueError(
                f"there are {len(value):,} settings; give at most {MAX_TUNED_SETTINGS}"
            )
        for name in value:
            if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
                raise ValueError(
                    f"{name!r:.80} is not a setting's name; give a list of names, "
                    f"or a mapping such as {{lr: [0.01, 0.1]}}"
                )
        if isinstance(value, Mapping):
            return {name: _parse_tune_entry(name, entry) for name, entry in value.items()}
        return list(dict.fromkeys(value))


class Resources(Section):
    """Hardware use and failure handling."""

    gpus: int | None = Field(
        default=None, ge=0, description="0 or more, or leave it out to use them all"
    )
    cpus: int | None = Field(default=None, ge=1, description=_POSITIVE_INTEGER_RULE)
    threads: int = Field(default=1, ge=1, description=_POSITIVE_INTEGER_RULE)
    pack_size: int | None = Field(default=None, ge=1, description=_POSITIVE_INTEGER_RULE)
    retries: int = Field(default=3, ge=0, description="a whole number of 0 or more")
    checkpoint_seconds: float = Field(default=30.0, ge=0, description="seconds, such as 30")
    compile: Literal["auto", "always", "never"] = "auto"
    timeout_seconds: float | None = Field(default=None, gt=0, description="seconds, such as 3600")
    executor: Literal["ray", "in_process"] = "ray"
    gpus_per_trial: float = Field(
        default=1.0, gt=0, description="a fraction of one GPU, such as 0.25, or a whole number"
    )

    @field_validator("gpus_per_trial")
    @classmethod
    def _check_gpu_fraction(cls, value: float) -> float:
        if value > 1 and not value.is_integer():
            raise ValueError("")
        return value


class Sweep(Section):
    """The noise rates of `tuner sweep`."""

    rates: list[Fraction] = Field(
        default=[0.0, 0.1, 0.2, 0.3, 0.4], min_length=1, description="fractions from 0 to 1"
    )
    published: str | None = Field(
        default=None, description="a source's table, such as slides_augmix"
    )


class Study(Section):
    """Everything that defines a study, with the defaults filled in.

    A default does not count as set: `model_dump(exclude_unset=True)` is what the user wrote.
    """

    name: str = Field(default="study", pattern=NAME_PATTERN, description=_NAME_RULE)
    data: Data = Field(description="a mapping with at least a source, such as {source: digits}")
    noise: Noise | None = Field(
        default=None, description="a mapping, such as {kind: symmetric, rate: 0.4}"
    )
    model: str = Field(description=f"{', '.join(NETWORKS)}, timm/NAME, torchvision/NAME or a file")
    training: Training = Field(description="a mapping, such as {epochs: 60}")
    trainable: str | None = Field(default=None, description="a function, such as train.py:train")
    losses: list[LossConfig] = Field(
        default=[LossConfig(name="alpha"), LossConfig(name="nce_rce"), LossConfig(name="moments")],
        min_length=1,
        description="a list, such as [alpha, nce_rce, moments]",
    )
    search: Search = Field(default=Search(), description="a mapping, such as {strategy: grid}")
    corruptions: str | None = Field(
        default=None, description="generate, or the directory of CIFAR-C's files"
    )
    sweep: Sweep = Field(default=Sweep(), description="a mapping, such as {rates: [0.2, 0.4]}")
    resources: Resources = Field(default=Resources(), description="a mapping, such as {gpus: 1}")
    seed: int = Field(default=0, ge=0, le=1_000_000, description="a whole number from 0 to 1000000")

    @model_validator(mode="wrap")
    @classmethod
    def _fill_defaults(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(value, dict):
            return handler(value)
        # A heading with nothing under it, such as `training:`, reads as null.
        explicit = {
            key: part.model_dump(exclude_unset=True) if isinstance(part, Section) else part
            for key, part in value.items()
            if part is not None
        }
        explicit_values = flatten_keys(explicit)
        # `auto` counts as unset, so that it can be resolved like any other default.
        if explicit_values.get("search.tune") == "auto":
            del explicit_values["search.tune"]
        if "trainable" not in explicit:
            study = handler(apply_defaults(explicit))
        elif keys := [key for key in _TRAINABLE_PLACEHOLDERS if key in explicit]:
            raise ValueError(
                f"{keys[0]} cannot be combined with trainable, which does its own training; "
                "remove it"
            )
        else:
            study = handler(_TRAINABLE_PLACEHOLDERS | explicit)
        study._check_trainable()
        study._check_tuned_settings()
        study._mark_explicit(explicit_values)
        return study

    @model_serializer(mode="wrap")
    def _omit_placeholders(self, handler: SerializerFunctionWrapHandler) -> Any:
        omitted = _TRAINABLE_PLACEHOLDERS if self.trainable else ()
        return {key: value for key, value in handler(self).items() if key not in omitted}

    def _check_trainable(self) -> None:
        if self.trainable is not None and not is_code_reference(self.trainable):
            raise ValueError(
                f"trainable is {self.trainable!r:.80}; give a function, such as train.py:train"
            )
        if self.trainable is None and (count := self.resources.gpus_per_trial) != 1:
            raise ValueError(
                f"resources.gpus_per_trial is {count:g}, but it applies only to a trainable; "
                "remove it, or set resources.pack_size"
            )

    def _check_tuned_settings(self) -> None:
        """Check `search.tune` against the training keys, and convert its values to their types."""
        settings = self.search.tuned_settings
        for name, entry in settings.items():
            if self.trainable:
                if entry is None:
                    raise ValueError(
                        f"search.tune.{name} has no values, and a trainable has no defaults; "
                        f"give {{{name}: [A, B]}} or {{{name}: {{bounds: [LOW, HIGH]}}}}"
                    )
            elif name == "model":
                if not isinstance(entry, list) or not all(isinstance(item, str) for item in entry):
                    raise ValueError(
                        "search.tune.model needs a list of models, "
                        "such as {model: [cnn8, wrn-40-2]}"
                    )
            elif name not in Training.model_fields:
                fix = suggest_name(name, [*Training.model_fields, "model"])
                raise ValueError(f"search.tune holds {name}, which is not a training key; {fix}")
            elif isinstance(entry, list):
                settings[name] = list(
                    dict.fromkeys(self._convert_setting(name, item) for item in entry)
                )
            elif entry is not None:
                values = [
                    self._convert_setting(name, item)
                    for item in (*entry.bounds, *(entry.grid or ()))
                ]
                if isinstance(values[0], bool):
                    raise ValueError(f"search.tune.{name} is a range; give [true, false]")
                settings[name] = entry.model_copy(
                    update={"integer": entry.integer or isinstance(values[0], int)}
                )

    def _convert_setting(self, name: str, value: ParamValue) -> Any:
        try:
            return getattr(
                Training.model_validate(self.training.model_dump() | {name: value}), name
            )
        except ValidationError as error:
            problem, field = error.errors()[0], Training.model_fields[name]
            rule = field.description or ", ".join(get_args(field.annotation))
            fix = f"give {rule}" if problem["loc"] else problem["ctx"]["error"]
            raise ValueError(f"search.tune.{name} holds {value!r:.80}; {fix}") from None

    @property
    def is_linear(self) -> bool:
        """Whether a trial trains one linear layer."""
        return self.training.frozen or self.model == "linear"

    @property
    def is_dense(self) -> bool:
        """Whether a trial trains a linear layer or the built-in perceptron."""
        return self.is_linear or self.model == "mlp"

    def get_explicit_keys(self) -> list[str]:
        """Return the dotted keys that the user wrote."""
        return list(flatten_keys(self.model_dump(exclude_unset=True)))

    def with_explicit_keys(self, keys: Collection[str]) -> Self:
        """Return a copy with the same values, in which only `keys` count as set."""
        study = self.model_copy(deep=True)
        study._mark_explicit(keys)
        return study

    def with_defaults(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with `values`, by dotted key, for unset keys, which stay unset."""
        explicit_keys = self.get_explicit_keys()
        unset = {key: value for key, value in values.items() if key not in explicit_keys}
        study = self.model_validate(nest_keys(flatten_keys(self.model_dump()) | unset))
        study._mark_explicit(explicit_keys)
        return study

    def with_feature_defaults(self) -> Self:
        """Return a copy with the model and recipe for feature arrays, unless `model` is set."""
        if "model" in self.model_fields_set or "model" in self.search.tuned_names:
            return self
        study = self.model_validate(self.model_dump(exclude_unset=True) | {"model": "linear"})
        return study.with_explicit_keys(self.get_explicit_keys())

    def _mark_explicit(self, keys: Collection[str]) -> None:
        for name in list(self.model_fields_set):
            if isinstance(section := getattr(self, name), Section):
                fields = section.model_fields_set
                fields &= {field for field in fields if f"{name}.{field}" in keys}
            elif name not in keys:
                self.model_fields_set.remove(name)


def flatten_keys(study: Mapping[str, Any]) -> dict[str, Any]:
    """Return a study's values by dotted key, such as `training.lr`."""
    flat: dict[str, Any] = {}
    for name, value in study.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat


def nest_keys(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested form of values by dotted key; the inverse of `flatten_keys`."""
    study: dict[str, Any] = {}
    for dotted_key, value in flat.items():
        name, _, key = dotted_key.partition(".")
        study[name] = (study.get(name) or {}) | {key: value} if key else value
    return study
