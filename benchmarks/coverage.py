"""Measure how often the gain's interval contains the true gain, in simulated studies.

A prediction is correct if the sum of a loss effect, a sample effect, a seed effect and a residual
is positive. The random terms are normal, so each loss's true accuracy has a closed form.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from tuner.search.statistics import compute_paired_gain

STUDY_COUNT = 1000
BASELINE_ACCURACY = 0.8
_SAMPLE_STD = 2.0
_INTERACTION_STD = 0.5  # The loss-by-sample interaction.
_SLOPE = 28.0  # points of accuracy for a unit of the standardised sum, near the baseline


@dataclass(frozen=True)
class SimulationResult:
    coverage: float
    better_rate: float
    width: float


def simulate_studies(
    true_gain: float, seed_count: int, sample_count: int, seed_std: float, study_count: int
) -> SimulationResult:
    """Simulate studies in which one loss's accuracy varies by `seed_std` points over seeds."""
    rng = np.random.default_rng(0)
    residual_std = np.sqrt(_SAMPLE_STD**2 + _INTERACTION_STD**2 + 1)
    latent_seed_std = residual_std * seed_std / _SLOPE
    offsets = ndtri([BASELINE_ACCURACY + true_gain / 100, BASELINE_ACCURACY]) * np.hypot(
        residual_std, latent_seed_std
    )
    gains = []
    for _ in range(study_count):
        latent = (
            offsets[:, None, None]
            + rng.normal(0, _SAMPLE_STD, sample_count)
            + rng.normal(0, _INTERACTION_STD, (2, 1, sample_count))
            + rng.normal(0, latent_seed_std, (2, seed_count, 1))
            + rng.standard_normal((2, seed_count, sample_count), dtype=np.float32)
        )
        gains.append(compute_paired_gain(*(latent > 0)))
    return SimulationResult(
        100 * float(np.mean([gain.low <= true_gain <= gain.high for gain in gains])),
        100 * float(np.mean([gain.verdict == "better" for gain in gains])),
        float(np.mean([gain.high - gain.low for gain in gains])),
    )


def main() -> None:
    print("| Seeds | Test images | Seed spread | Coverage | Width | Better at 0 | at 2 | at 5 |")
    print("|---" * 8 + "|")
    for seed_count in (2, 3, 5):
        for sample_count, seed_std in (
            (360, 1.0),
            (2000, 0.0),
            (2000, 0.5),
            (2000, 2.0),
            (10000, 0.3),
        ):
            runs = [
                simulate_studies(true_gain, seed_count, sample_count, seed_std, STUDY_COUNT)
                for true_gain in (0, 2, 5)
            ]
            better = " | ".join(f"{run.better_rate:.1f}%" for run in runs)
            coverage = min(run.coverage for run in runs)
            cells = f"{seed_count} | {sample_count} | {seed_std} | {coverage:.1f}%"
            print(f"| {cells} | {runs[1].width:.1f} | {better} |")


if __name__ == "__main__":
    main()
