"""Running a study at several noise rates."""

from collections.abc import Sequence
from typing import Any

from tuner.analysis.results import select_best_trials
from tuner.analysis.sweep import SweepResult, build_sweep_results, make_sweep_name
from tuner.driver.families import resolve_families
from tuner.driver.runner import run_studies
from tuner.errors import InputError
from tuner.spec import presets
from tuner.spec.loader import load_study
from tuner.spec.schema import Study
from tuner.store.database import Database
from tuner.store.reader import find_study, get_study
from tuner.store.records import StudySnapshot, inherit_settings, load_stored_study


def run_sweep(
    name: str,
    rates: Sequence[float] | None,
    seed_count: int | None,
    retune: bool,
    overrides: Sequence[str],
    database: Database,
    address: str | None,
) -> list[SweepResult]:
    """Run one stored study for each rate. See `tuner.sweep` for the arguments."""
    if name in presets.list_names() and find_study(database, name) is None:
        study = load_study(name, overrides)
    else:
        metadata = get_study(database, name).metadata
        if metadata.name != get_study(database, metadata.spec["name"]).metadata.name:
            raise InputError(f"{name} is an earlier revision; only the latest can be swept")
        study = inherit_settings(load_study(load_stored_study(metadata), overrides), metadata)
    if study.trainable:
        raise InputError(
            f"{study.name} has a trainable, so tuner cannot inject noise into its data"
        )
    if study.noise is not None and study.noise.rate is None:
        raise InputError(f"{study.name} has {study.noise.kind} noise, which has no rate to sweep")
    seed_count = study.search.confirm_seeds if seed_count is None else seed_count
    rate_overrides = [f"search.confirm_seeds={seed_count}", "search.extra_seeds=0"]
    if not retune:
        # The adaptive race confirms only the leading families, but every cell needs a result.
        rate_overrides.append("search.strategy=grid")
    studies = {
        rate: load_study(study, [*rate_overrides, f"noise.rate={rate}"])
        for rate in sorted(set(rates or study.sweep.rates))
    }
    if not retune and _has_searched_axes(study):
        run_studies({study.name: study}, database, address)
        snapshot = get_study(database, study.name)
        winners = _get_winning_losses(snapshot)
        tuned_settings = load_stored_study(snapshot.metadata).search.model_dump()["tune"]
        for rate, rate_study in studies.items():
            keys = rate_study.model_dump(exclude_unset=True)
            # The winners fix the tuned settings, which `auto` would not yet name at validation.
            keys["search"]["tune"] = tuned_settings
            studies[rate] = load_study(keys | {"losses": winners})
    latest = find_study(database, study.name)
    prefix = latest.metadata.name if latest else study.name
    named = {make_sweep_name(prefix, rate, retune): s for rate, s in studies.items()}
    run_studies(named, database, address)
    return [result for name in named for result in build_sweep_results(get_study(database, name))]


def _has_searched_axes(study: Study) -> bool:
    families = resolve_families(study, class_count=2).values()
    return study.search.tune == "auto" or any(
        len(axis.grid) > 1 for family in families for axis in family.space.axes
    )


def _get_winning_losses(snapshot: StudySnapshot) -> list[dict[str, Any]]:
    """Return a `losses` entry for each family that has a winner, fixed at its parameters."""
    terms = {loss.family: loss.terms for loss in load_stored_study(snapshot.metadata).losses}
    return [
        {"name": family.loss, "label": label, "fixed": trials[0].params, "terms": terms.get(label)}
        for label, family in snapshot.metadata.families.items()
        if (trials := select_best_trials(snapshot, label))
    ]
