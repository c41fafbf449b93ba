"""The results of a sweep over noise rates, each matched with its published figure."""

import csv
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tuner.analysis.results import FamilyResult, MeanStd, build_family_result, select_best_trials
from tuner.losses.parameters import convert_to_loss_args
from tuner.store.database import Database
from tuner.store.reader import get_study, list_study_names
from tuner.store.records import StudySnapshot
from tuner.trial import Params


@dataclass(frozen=True)
class PublishedResult:
    """A published mean and standard deviation, in percent, and its loss parameters."""

    mean: float
    std: float
    params: dict[str, Any]


@dataclass(frozen=True)
class SweepResult:
    """The test result of one family at one rate of injected noise."""

    rate: float
    family: str
    params: Params
    ours: MeanStd | None
    """The measured result; None if the trials diverged or have not finished."""
    published: PublishedResult | None
    metric: str
    """`accuracy`, `mCE` or `mCE (regenerated)`."""


def make_sweep_name(name: str, rate: float, retune: bool) -> str:
    """Return the stored name of the study that runs `name` at the noise rate `rate`."""
    return f"{name}/{'retune' if retune else 'sweep'}/{rate:g}"


def load_sweep_results(
    database: Database, name: str, retune: bool | None = None
) -> list[SweepResult]:
    """Return the results of every stored rate of the study `name`, in order of rate.

    If `retune` is None, load the sweep with fixed settings, or the retuned sweep if there is none.
    """
    study_names = list_study_names(database, f"{name}/{'retune' if retune else 'sweep'}/")
    if not study_names and retune is None:
        return load_sweep_results(database, name, retune=True)
    snapshots = [get_study(database, study_name) for study_name in study_names]
    snapshots.sort(key=_get_noise_rate)
    return [result for snapshot in snapshots for result in build_sweep_results(snapshot)]


def build_sweep_results(snapshot: StudySnapshot) -> list[SweepResult]:
    """Return one result for each family of `snapshot`, the study of a single rate."""
    spec = snapshot.metadata.spec
    metric = "accuracy"
    if spec["corruptions"]:
        metric = "mCE (regenerated)" if spec["corruptions"] == "generate" else "mCE"
    rate, sweep_results = _get_noise_rate(snapshot), []
    for family in snapshot.metadata.families:
        result = build_family_result(snapshot, family, select_best_trials(snapshot, family))
        params = result.params | result.training
        measured = result.mce if spec["corruptions"] else result.test
        published = _find_published_result(spec, result)
        sweep_results.append(SweepResult(rate, result.family, params, measured, published, metric))
    return sweep_results


def _get_noise_rate(snapshot: StudySnapshot) -> float:
    return float(snapshot.metadata.spec["noise"]["rate"])


@cache
def _load_published_rows() -> list[dict[str, str]]:
    """Load Tables 1 and 2 of "The Weighted Mean Trick" and the figures of Otstot's slides."""
    path = Path(__file__).parents[1] / "report" / "published.csv"
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def _find_published_result(spec: dict[str, Any], result: FamilyResult) -> PublishedResult | None:
    """Return the published figure for the same data, noise and loss, if there is one.

    The paper reports fixed settings, which must match `result`. The slides report tuned settings.
    """
    table, noise = spec["sweep"]["published"], spec["noise"]
    kind = "symmetric" if noise["kind"] == "symmetric" else "asymmetric"
    is_tuned = bool(table) and table.startswith("slides")
    if is_tuned != bool(spec["corruptions"]):
        return None
    key = (table, spec["data"]["source"], kind, noise["rate"], result.loss)
    for row in _load_published_rows():
        if (row["table"], row["data"], row["noise"], float(row["rate"]), row["loss"]) == key:
            params = json.loads(row["params"])
            if is_tuned or convert_to_loss_args(result.loss, params) == result.loss_args:
                return PublishedResult(float(row["mean"]), float(row["std"]), params)
    return None
