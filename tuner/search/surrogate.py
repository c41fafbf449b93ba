"""One Gaussian process over the settings of all families, fitted to their validation scores.

An observed score is the sum of a setting's true score, a validation error that is the same for
every seed, and a training error that differs between seeds. More seeds reduce only the last.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from search_spaces import Axis, Choice, Space
from tuner.search.surface import get_default_point, get_searched_axes, resolve_score_std
from tuner.trial import BASELINE_FAMILY, Params, Point, Scores, TrialKey

Setting = tuple[str, Point]
"""A family's name and a point of its space."""

# The fraction of a score's error variance that more seeds do not reduce.
VALIDATION_ERROR_FRACTION = 0.5
# The Matérn kernel's length scale, as a fraction of the range of an axis's grid.
_LENGTH_SCALE = 0.6
# Candidates for the standard deviation of true scores, and the median of their log-normal prior.
_AMPLITUDES = (0.5, 1.0, 2.0, 4.0, 8.0)
_PRIOR_AMPLITUDE = 2.0
# The prior mean is lower by these multiples of `score_std` far from a family's default parameters,
# and far from the default recipe. A higher recipe penalty would leave the baseline undertuned.
_LOSS_PENALTY, _RECIPE_PENALTY = 1.0, 0.2
# Scores lower than the best by much more than this are compressed logarithmically.
_WARP_SCALE = 4.0


class Surrogate:
    """The posterior of the true scores, on a warped scale on which the best observation is 0.

    Args:
        spaces: The search space of each family.
        scores: Observed scores in percentage points. A diverged trial counts as the lowest.
        score_std: The standard deviation of the difference between two equally good scores.
        favors_default: Whether the prior mean is highest at each space's default, or constant.
    """

    def __init__(
        self,
        spaces: Mapping[str, Space],
        scores: Scores,
        score_std: float,
        favors_default: bool = True,
    ) -> None:
        self._spaces, self._penalty_scale = spaces, score_std * favors_default
        self._settings = [(trial.family, trial.point) for trial in scores]
        finite = [score for score in scores.values() if score is not None] or [0.0]
        self._best, self._warp_scale = max(finite), _WARP_SCALE + score_std
        lowest = min(*finite, self._best - self._warp_scale)
        gaps = self._best - np.array([lowest if s is None else s for s in scores.values()])
        mean, signal, offset, validation = self._compute_prior(self._settings, self._settings)
        residuals = -self._warp_scale * np.log1p(gaps / self._warp_scale) - mean
        seeds = np.array([trial.seed for trial in scores])
        # Trials of one seed share their initial weights and batches, and so part of their error.
        training = np.eye(len(seeds)) + 0.3 * (seeds[:, None] == seeds)
        fraction = VALIDATION_ERROR_FRACTION
        noise = score_std**2 / 2 * (fraction * validation + (1 - fraction) * training)

        def compute_negative_log_posterior(amplitude: float) -> float:
            covariance = amplitude**2 * signal + offset + noise
            misfit = residuals @ np.linalg.solve(covariance, residuals)
            prior = np.log(amplitude / _PRIOR_AMPLITUDE) ** 2
            return round(float(misfit + np.linalg.slogdet(covariance)[1] + 2 * prior), 6)

        self._amplitude = min(_AMPLITUDES, key=compute_negative_log_posterior)
        self._precision = np.linalg.inv(self._amplitude**2 * signal + offset + noise)
        self._weights = self._precision @ residuals

    def predict(self, settings: Sequence[Setting]) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean (n,) and covariance (n, n) of the settings' true scores."""
        mean, signal, offset, _ = self._compute_prior(settings, settings)
        cross = self._amplitude**2 * self._compute_prior(settings, self._settings)[1] + offset
        covariance = self._amplitude**2 * signal + offset - cross @ self._precision @ cross.T
        # Rounding keeps ties independent of the machine's linear algebra library.
        return (mean + cross @ self._weights).round(6), covariance.round(6)

    def unwarp(self, values: np.ndarray) -> np.ndarray:
        """Convert values on the warped scale to scores."""
        return np.asarray(self._best - self._warp_scale * np.expm1(-values / self._warp_scale))

    def _compute_prior(
        self, rows: Sequence[Setting], columns: Sequence[Setting]
    ) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
        """Return the mean of `rows`, the signal kernel, the offset variance and error kernel."""
        (families, losses, recipes), other = (
            self._encode_settings(rows),
            self._encode_settings(columns),
        )
        same_family = families[:, None] == other[0]
        same_group = (families == BASELINE_FAMILY)[:, None] == (other[0] == BASELINE_FAMILY)
        loss_distances = _compute_distances(losses, other[1])
        recipe_distances = _compute_distances(recipes, other[2])
        loss_kernel = same_family * _compute_matern(loss_distances)
        recipe_kernel = _compute_matern(recipe_distances)
        # A recipe has a similar effect on all losses, and most similar on all the robust ones.
        signal = 0.5 * loss_kernel * (1 + recipe_kernel) + 0.2 * same_family
        signal = signal + 0.5 * recipe_kernel * (1 + same_group)
        error = same_family * _compute_matern(3 * np.hypot(loss_distances, recipe_distances))
        penalties = np.expm1(-3 * np.linalg.norm([losses, recipes], axis=2))
        mean = self._penalty_scale * np.dot([_LOSS_PENALTY, _RECIPE_PENALTY], penalties)
        return mean, signal, 10.0**2, error

    def _encode_settings(
        self, settings: Sequence[Setting]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the families, and the loss and recipe coordinates relative to the defaults."""
        columns: dict[tuple[str, Any], int] = {}
        for space in self._spaces.values():
            for axis in space.axes:
                for value in axis.values if isinstance(axis, Choice) else [None]:
                    columns.setdefault((axis.name, value), len(columns))
        losses, recipes = np.zeros((2, len(settings), len(columns)))
        defaults = {name: dict(get_default_point(space)) for name, space in self._spaces.items()}
        for index, (family, point) in enumerate(settings):
            space, params = self._spaces[family], dict(point)
            for axis in space.axes:
                row = (recipes if axis.name in space.recipe else losses)[index]
                value, default = params.get(axis.name), defaults[family][axis.name]
                if value == default:
                    continue
                if isinstance(axis, Choice):
                    row[columns[axis.name, default]] = -0.5
                    if value in axis.values:
                        row[columns[axis.name, value]] = 0.5
                elif value is None or not axis.bounds[0] <= value <= axis.bounds[1]:
                    # Only the untuned baseline can lie outside the space.
                    row[columns[axis.name, None]] = 1
                else:
                    offset = axis.position(value) - axis.position(default)
                    row[columns[axis.name, None]] = offset / (axis.span or abs(offset))
        return np.array([family for family, _ in settings], dtype=str), losses, recipes


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squared = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
    distances: np.ndarray = squared.clip(min=0) ** 0.5
    return distances


def _compute_matern(distances: np.ndarray) -> np.ndarray:
    """Return the Matérn 5/2 correlation at `distances`."""
    scaled = 5**0.5 * distances / _LENGTH_SCALE
    return np.asarray((1 + scaled + scaled**2 / 3) * np.exp(-scaled))


def predict_surface(
    axes: Sequence[Any],
    observations: Sequence[tuple[Params, float]],
    points: Sequence[Params],
    score_std: float | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit one family's scores, and return the mean and standard deviation at each of `points`.

    Args:
        axes: The family's stored axes, each with a `name` and a `scale`.
        observations: The parameters and score of at least one trial.
        points: The parameters at which to evaluate the fit.
        score_std: As for the planner. None estimates it, for scores in any unit.
    """
    every_params = [*(params for params, _ in observations), *points]
    fitted_axes: list[Axis | Choice] = []
    for axis in axes:
        values = tuple(sorted({params[axis.name] for params in every_params}, key=str))
        if axis.scale == "choice":
            fitted_axes.append(Choice(axis.name, values))
        else:
            fitted_axes.append(Axis(axis.name, values, (min(values), max(values)), axis.scale))
    best_params = max(observations, key=lambda observation: observation[1])[0]
    space = Space(tuple(fitted_axes), dict(best_params))
    names = [axis.name for axis in get_searched_axes(space)]
    space = Space(tuple(axis for axis in fitted_axes if axis.name in names), space.default)
    settings = [("", tuple((name, params[name]) for name in names)) for params in every_params]
    score_std, unit = resolve_score_std(score_std, [score for _, score in observations])
    scores = {
        TrialKey(*setting, 0): score / unit
        for setting, (_, score) in zip(settings, observations, strict=False)
    }
    surrogate = Surrogate({"": space}, scores, score_std / unit, favors_default=False)
    means, stds = [], []
    # Blocks bound the size of the covariance matrix, of which only the diagonal is needed.
    for start in range(len(observations), len(settings), 128):
        mean, covariance = surrogate.predict(settings[start : start + 128])
        std = np.sqrt(np.maximum(covariance.diagonal(), 0))
        means += list(surrogate.unwarp(mean))
        stds += list((surrogate.unwarp(mean + std) - surrogate.unwarp(mean - std)) / 2)
    return unit * np.array(means), unit * np.array(stds)
