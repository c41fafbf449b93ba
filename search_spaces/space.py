"""The types that describe a loss family's search space."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Scale = Literal["linear", "log", "logit", "inverse", "asinh"]
Params = dict[str, Any]

# asinh is linear within this distance of zero and logarithmic beyond it, on either side.
_ASINH_LINEAR_WIDTH = 0.1
_SCALES: dict[str, tuple[Callable[[float], float], Callable[[float], float]]] = {
    "linear": (float, float),
    "log": (math.log, math.exp),
    "logit": (lambda v: math.log(v / (1 - v)), lambda x: 1 / (1 + math.exp(-x))),
    "inverse": (lambda v: -1 / v, lambda x: -1 / x),
    "asinh": (
        lambda v: math.asinh(v / _ASINH_LINEAR_WIDTH),
        lambda x: _ASINH_LINEAR_WIDTH * math.sinh(x),
    ),
}


@dataclass(frozen=True)
class Axis:
    """One numeric parameter of a search space.

    Attributes:
        name: The name of the parameter.
        grid: The values at which the search starts. A single value fixes the parameter.
        bounds: The lowest and highest values that the search may try.
        scale: The transform in which steps and distances are measured.
        integer: Whether the values are integers.

    Raises:
        ValueError: If the grid, bounds and scale are inconsistent.
    """

    name: str
    grid: tuple[float, ...]
    bounds: tuple[float, float]
    scale: Scale = "linear"
    integer: bool = False

    def __post_init__(self) -> None:
        low, high = self.bounds
        if self.scale not in _SCALES:
            raise ValueError(f"{self.name} has scale {self.scale}; give {', '.join(_SCALES)}")
        if low > high:
            raise ValueError(f"{self.name} has bounds {low:g}, {high:g}; give the lower one first")
        if self.scale in ("log", "inverse", "logit") and low <= 0:
            raise ValueError(f"{self.name} has a {self.scale} scale; give bounds above 0")
        if self.scale == "logit" and high >= 1:
            raise ValueError(f"{self.name} has a logit scale; give bounds below 1")
        if not self.grid:
            raise ValueError(f"{self.name} has an empty grid; give at least one value")
        for value in self.grid:
            if not low <= value <= high:
                raise ValueError(f"{self.name} is {value:g}; give a value from {low:g} to {high:g}")
            if self.integer and value != int(value):
                raise ValueError(f"{self.name} is {value:g}; give a whole number")
        number_type = int if self.integer else float
        object.__setattr__(self, "grid", tuple(sorted({number_type(value) for value in self.grid})))
        object.__setattr__(self, "bounds", (number_type(low), number_type(high)))

    @property
    def span(self) -> float:
        """The range of the grid on the axis's scale."""
        return self.position(self.grid[-1]) - self.position(self.grid[0])

    def position(self, value: float) -> float:
        """Return `value` on the axis's scale. The transform is increasing."""
        return _SCALES[self.scale][0](value)

    def value(self, position: float) -> float:
        """Invert `position`, clamping to the bounds and rounding to three significant digits."""
        low, high = self.bounds
        if position <= self.position(low) or position >= self.position(high):
            return low if position <= self.position(low) else high
        value = _SCALES[self.scale][1](position)
        if self.integer:
            return round(value)
        if self.scale == "logit" and value > 0.5:
            value = round(1 - float(f"{1 - value:.3g}"), 12)
        else:
            value = float(f"{round(value, 12):.3g}") + 0.0
        return min(max(value, low), high)


@dataclass(frozen=True)
class Choice:
    """One categorical parameter of a search space.

    Attributes:
        name: The name of the parameter.
        values: Its possible values: numbers, strings or booleans.
        grid: The values to search. The default is all of `values`.
    """

    name: str
    values: tuple[Any, ...]
    grid: tuple[Any, ...] = ()
    scale: ClassVar[str] = "choice"

    def __post_init__(self) -> None:
        if not self.values:
            raise ValueError(f"{self.name} has no values; give at least one")
        object.__setattr__(self, "values", tuple(dict.fromkeys(self.values)))
        object.__setattr__(self, "grid", tuple(dict.fromkeys(self.grid or self.values)))


@dataclass(frozen=True)
class Space:
    """A family's axes and published default."""

    axes: tuple[Axis | Choice, ...] = ()
    default: Params | None = field(default=None, hash=False)
    """The published setting: a value for each axis."""
    ascending: bool = False
    """Tune one axis at a time, in order, with the later ones at their default."""
    starts: tuple[Params, ...] = field(default=(), hash=False)
    """The adaptive strategy's first settings, most promising first. Empty: it chooses them."""
    recipe: Params = field(default_factory=dict, hash=False)
    """The starting value of each axis that is a training setting and not a loss parameter."""
    untuned: Params | None = field(default=None, hash=False)
    """For the baseline, the study's own settings, which are always confirmed."""


@dataclass(frozen=True)
class Task:
    """The properties of a study that a family's grid and default depend on."""

    classes: int = 10
    augmix: bool = False
    terms: int | None = None

    @property
    def many_classes(self) -> bool:
        """Whether `classes` is closer to 100 than to 10 on a log scale."""
        return self.classes > 31

    @property
    def is_standard(self) -> bool:
        """Whether this is the kind of task on which the families' `starts` were chosen."""
        return not (self.many_classes or self.augmix)


@dataclass(frozen=True)
class Family:
    """A user's loss and its search space.

    Attributes:
        loss: `loss(logits, labels, **parameters)`, which returns the batch's loss. Each parameter
            is a scalar tensor on the device of the logits.
        axes: The parameters to search.
        default: A value for each axis. This setting is always confirmed.
    """

    loss: Callable[..., Any]
    axes: tuple[Axis, ...] = ()
    default: Params | None = None
