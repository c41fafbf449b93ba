"""A study's loss families, with the user's grids, bounds and fixed values applied."""

import math
from dataclasses import dataclass, replace
from typing import Any

import search_spaces
from search_spaces import Axis, Choice, Params, Space, Task
from search_spaces.families.moments import TERMS
from tuner.errors import InputError, suggest_name
from tuner.losses.parameters import convert_to_loss_args, convert_to_search_params
from tuner.search.surface import project_params
from tuner.spec.schema import LossConfig, Study, TunedRange, TuneEntry
from tuner.trial import BASELINE_FAMILY
from tuner.user_code import compute_source_digest, is_code_reference, load_reference

# For a setting that `search.tune` only names: factors of the study's value for the ends of the
# grid and for the bounds, or else the choices.
_DEFAULT_FACTORS = {"lr": (3, 30), "weight_decay": (10, 1000)}
_DEFAULT_CHOICES: dict[str, list[Any]] = {
    "batch_size": [32, 64, 128, 256],
    "ema_decay": [0.0, 0.99, 0.999],
    "input_dropout": [0.0, 0.2, 0.4],
    "method": ["standard", "elr", "relabel"],
    "mixup_alpha": [0.0, 0.2, 1.0],
}
MAX_GRID_POINTS = 10_000


@dataclass(frozen=True)
class ResolvedFamily:
    """A loss and the space that one study searches for it."""

    loss: str
    """A loss's name, or `file.py:name`."""
    source: str | None
    """The digest of the user's file."""
    space: Space
    published: Params | None
    """The published default, if the study's bounds and fixed values allow it."""


def choose_tuned_settings(study: Study, has_features: bool = False) -> dict[str, Any]:
    """Return the mapping that `search.tune: auto` stands for.

    It leaves out every setting that the user wrote, and any that a user's loss has as a parameter.
    `has_features` is true if the samples are feature vectors.
    """
    if study.trainable:
        return {}
    training = study.training
    # A trial scores its raw weights as well as their average, so one value of ema_decay is enough.
    settings: dict[str, Any] = {"ema_decay": [0.998], "lr": None}
    if study.is_linear:
        # A head overfits noisy labels, so the search starts from stronger regularization.
        rates = [float(f"{training.lr * factor:.3g}") for factor in (0.01, 0.1, 1, 10)]
        settings["lr"] = {"bounds": rates[::3], "scale": "log", "grid": rates[1:3]}
        decays = [training.weight_decay, 0.3]
        settings["weight_decay"] = {"bounds": [1e-4, 1.0], "scale": "log", "grid": decays}
        settings["mixup_alpha"] = [0.0, 1.0]
    elif not training.pretrained and not training.augmix:
        settings |= {"mixup_alpha": [0.0, 1.0], "method": ["standard", "relabel"]}
    # Pixels are redundant, whereas a table's few columns may each be essential.
    if study.model == "mlp" and not has_features:
        settings["input_dropout"] = [0.2]
    excluded = {key.removeprefix("training.") for key in study.get_explicit_keys()}
    for loss in study.losses:
        if is_code_reference(loss.name):
            excluded |= {axis.name for axis in getattr(load_reference(loss.name), "axes", ())}
    return {name: entry for name, entry in settings.items() if name not in excluded}


def resolve_families(study: Study, class_count: int) -> dict[str, ResolvedFamily]:
    """Return the study's families by name, cross-entropy first.

    Raises:
        InputError: If a grid, a bound or a fixed value does not suit its loss.
    """
    losses = {BASELINE_FAMILY: LossConfig(name="ce")}
    losses |= {loss.family: loss for loss in study.losses}
    setting_axes = {}
    for name, entry in study.search.tuned_settings.items():
        try:
            setting_axes[name] = _create_setting_axis(name, entry, _get_setting(study, name))
        except ValueError as error:
            raise InputError(f"search.tune: {error}") from None
    families = {}
    for name, loss in losses.items():
        try:
            families[name] = _resolve_family(loss, study, class_count, setting_axes)
        except ValueError as error:
            raise InputError(f"losses: {name}: {error}") from None
    return families


def _resolve_family(
    loss: LossConfig, study: Study, class_count: int, setting_axes: dict[str, Axis | Choice]
) -> ResolvedFamily:
    fixed = convert_to_search_params(loss.name, loss.fixed)
    is_user_loss = is_code_reference(loss.name)
    if is_user_loss:
        space = _load_user_space(loss.name)
    else:
        task = Task(class_count, study.training.augmix, _count_terms(loss, fixed))
        space = search_spaces.space_of(loss.name, task)
    axes = {axis.name: axis for axis in space.axes}
    if "lambdas" in loss.fixed:
        fixed = dict.fromkeys(axes, 0.0) | fixed
    for key, value in fixed.items():
        if isinstance(value, list):
            raise ValueError(f"fixed.{key} is {value}; give one number, or move the list to grid")
        if isinstance(value, str) and not isinstance((axes | setting_axes).get(key), Choice):
            raise ValueError(f"fixed.{key} is {value!r:.80}; give a number")

    if conflicts := sorted(setting_axes.keys() & axes.keys()):
        raise ValueError(f"its parameter {conflicts[0]} is also in search.tune; rename it")
    axes |= setting_axes
    # An argument that the family does not search, such as RCE's A.
    extra_args = {key: value for key, value in fixed.items() if key not in axes}
    for key in (*loss.grid, *loss.bounds, *(extra_args if is_user_loss else ())):
        if key not in axes:
            fix = suggest_name(key, axes) if axes else "it has none"
            raise ValueError(f"{key} is not one of its parameters; {fix}")
    if extra_args:
        from tuner.losses.criterion import make_loss

        make_loss(loss.name, **convert_to_loss_args(loss.name, (space.default or {}) | extra_args))
        axes |= {key: Axis(key, (value,), (value, value)) for key, value in extra_args.items()}

    resolved_axes = tuple(
        _apply_overrides(axis, loss, fixed.get(key)) for key, axis in axes.items()
    )
    sizes = [len(axis.grid) for axis in resolved_axes if axis.name not in setting_axes]
    if (point_count := sum(sizes) if space.ascending else math.prod(sizes)) > MAX_GRID_POINTS:
        raise ValueError(f"its grid has {point_count:,} points; give at most {MAX_GRID_POINTS:,}")
    recipe_space = Space(tuple(axis for axis in resolved_axes if axis.name in setting_axes))
    study_values = {name: _get_setting(study, name) for name in setting_axes}
    recipe = dict(project_params(recipe_space, study_values))
    published = None if space.default is None else space.default | recipe
    constant_values = {axis.name: axis.grid[0] for axis in resolved_axes if len(axis.grid) == 1}
    default = None if published is None else published | constant_values
    numeric_axes = [axis for axis in resolved_axes if isinstance(axis, Axis)]
    if default and not all(a.bounds[0] <= default[a.name] <= a.bounds[1] for a in numeric_axes):
        default = None
    starts = () if loss.grid or loss.bounds or fixed else space.starts
    space = replace(space, axes=resolved_axes, default=default, starts=starts, recipe=recipe)
    published = default if default == published else None
    if loss.family == BASELINE_FAMILY and setting_axes and not study.trainable:
        # A setting that is left out of the parameters keeps the study's value.
        published = {
            name: value
            for name, value in study_values.items()
            if value is not None and isinstance(value, str) == isinstance(recipe[name], str)
        }
        space = replace(space, untuned=published)
    source_digest = compute_source_digest(loss.name) if is_user_loss else None
    return ResolvedFamily(loss.name, source_digest, space, published)


def _count_terms(loss: LossConfig, fixed: dict[str, float]) -> int | None:
    """Return `loss.terms`, or else enough terms for every λ_i that the study names."""
    if loss.name != "moments":
        if loss.terms:
            raise ValueError(f"terms is {loss.terms}; remove it, as only moments has terms")
        return None
    keys = (key.removeprefix("lambda_") for key in (*fixed, *loss.grid, *loss.bounds))
    orders = [int(key) for key in keys if key.isdecimal()]
    default_count = 2 if "lambdas" in loss.fixed else TERMS
    return loss.terms or max([default_count, *orders])


def _load_user_space(reference: str) -> Space:
    family = load_reference(reference)
    if not isinstance(family, search_spaces.Family):
        raise ValueError(f"{reference} is a {type(family).__name__}; make it a tuner.Family")
    names = [axis.name for axis in family.axes]
    if family.default is not None and sorted(family.default) != sorted(names):
        raise ValueError(f"its default is {family.default}; give a value for each of {names}")
    return Space(tuple(family.axes), family.default if names else {})


def _get_setting(study: Study, name: str) -> Any:
    """Return the study's value of a tuned setting. A training function's settings have none."""
    if study.trainable:
        return None
    return study.model if name == "model" else getattr(study.training, name)


def _create_setting_axis(name: str, entry: TuneEntry, value: Any) -> Axis | Choice:
    """Return the axis of one entry of `search.tune`. `value` is the study's own, or None."""
    if isinstance(entry, TunedRange):
        axis = Axis(
            name, tuple(entry.grid or entry.bounds), entry.bounds, entry.scale, entry.integer
        )
        if entry.grid:
            return axis
        positions = [axis.position(axis.grid[0]) + sixths / 6 * axis.span for sixths in (1, 3, 5)]
        grid = [axis.value(position) for position in positions]
        if isinstance(value, int | float) and axis.bounds[0] <= value <= axis.bounds[1]:
            distances = [abs(position - axis.position(value)) for position in positions]
            grid[distances.index(min(distances))] = value
        return replace(axis, grid=tuple(grid))
    if entry is not None:
        return Choice(name, (*entry, *([] if value is None else [value])), tuple(entry))
    if value is not None and name in _DEFAULT_CHOICES:
        return Choice(name, (value, *_DEFAULT_CHOICES[name]))
    if not value or name not in _DEFAULT_FACTORS:
        reason = f"training.{name} is 0" if value == 0 else f"{name} has no default range"
        raise ValueError(
            f"{reason}; give choices or a range, as in {name}: {{bounds: [LOW, HIGH]}}"
        )

    def scale_value(*factors: float) -> tuple[float, ...]:
        return tuple(float(f"{value * factor:.3g}") for factor in factors)

    grid_factor, bound_factor = _DEFAULT_FACTORS[name]
    low, high = scale_value(1 / bound_factor, bound_factor)
    return Axis(name, (*scale_value(1 / grid_factor, grid_factor), value), (low, high), "log")


def _apply_overrides(axis: Axis | Choice, loss: LossConfig, fixed: float | None) -> Axis | Choice:
    if isinstance(axis, Choice):
        values = loss.grid.get(axis.name, axis.grid) if fixed is None else [fixed]
        if axis.name in loss.bounds or not set(values) <= set(axis.values):
            raise ValueError(f"{axis.name} is a choice; give values from {list(axis.values)}")
        # `fixed` and `grid` hold numbers as floats, but a choice may be an integer or a Boolean.
        return replace(axis, grid=tuple(axis.values[axis.values.index(v)] for v in values))
    low, high = loss.bounds.get(axis.name, axis.bounds)
    if low < axis.bounds[0] or high > axis.bounds[1]:
        hard_bounds = "{:g} to {:g}".format(*axis.bounds)
        raise ValueError(f"bounds.{axis.name} is [{low:g}, {high:g}]; stay within {hard_bounds}")
    grid = [value for value in axis.grid if low <= value <= high]
    if len(grid) < min(len(axis.grid), 3):
        grid += [low, high]
    values = loss.grid.get(axis.name, grid) if fixed is None else [fixed]
    return replace(axis, grid=tuple(values), bounds=(low, high))
