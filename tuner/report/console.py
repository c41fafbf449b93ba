"""Results and status as plain text, shared by the terminal, the report and the dashboard."""

import io
import keyword
import math
import textwrap
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tuner.analysis.comparison import Comparison
from tuner.analysis.results import FamilyResult, Result
from tuner.report.text import format_duration, format_params
from tuner.trial import BASELINE_FAMILY

type TextTable = tuple[list[str], list[list[str]]]
"""The headings and the rows."""

_VERDICT_TEXT = {"better": "better", "no_clear_gain": "no clear gain", "worse": "worse"}
_MAX_FAILURES_SHOWN = 5
_LINE_WIDTH = 100
_STATUS_LEGEND = (
    "* leads so far. Stages: broad (initial search), narrow (around the best settings), confirm\n"
    "(finalists on new seeds). planned: an estimate of all trials. validation: the best score."
)


def is_trainable(result: Result) -> bool:
    """Return whether the study calls a user's training function, whose score has any unit."""
    return bool(result.spec.get("trainable"))


def format_code(result: Result) -> str | None:
    """Return Python that builds the recommended loss and states its recipe, if there is one."""
    if (best := get_recommendation(result)) is None:
        return None
    arguments = [repr(best.source or best.loss)]
    for name, value in best.params.items():
        is_keyword_argument = name.isidentifier() and not keyword.iskeyword(name)
        literal = _format_literal(value)
        arguments.append(
            f"{name}={literal}" if is_keyword_argument else f"**{{{name!r}: {literal}}}"
        )
    lines = ["import tuner", "", f"loss = tuner.make_loss({', '.join(arguments)})"]
    if recipe := best.recipe:
        # NUL stands for the spaces within an item, so that lines break only between items.
        items = (f"{key!r}: {_format_literal(value)}," for key, value in recipe.items())
        text = " ".join(item.replace(" ", "\0") for item in items)
        wrapped = textwrap.wrap(text, 92, break_long_words=False, break_on_hyphens=False)
        comment = "search.tune" if is_trainable(result) else "the study file's model and training"
        lines.append(f"recipe = {{  # Keys of {comment}")
        lines += [*("    " + line.replace("\0", " ") for line in wrapped), "}"]
    return "\n".join(lines)


def _format_literal(value: object) -> str:
    is_non_finite = isinstance(value, float) and not math.isfinite(value)
    return f"float('{value}')" if is_non_finite else repr(value)


def get_recommendation(result: Result) -> FamilyResult | None:
    """Return `result.best`, or None if it is at chance or has a negative test gain."""
    negative_gain = result.gain is not None and round(result.gain.mean, 9) < 0
    return None if result.at_chance or negative_gain else result.best


def format_headline(result: Result) -> list[str]:
    """Return the recommendation, then its comparison with cross-entropy, as sentences."""
    if (best := result.best) is None:
        ended = result.trials.keys() - {"running"}
        return [
            "No trial has a result: all diverged or failed." if ended else "No trial has ended."
        ]
    name = best.family + (f" ({format_params(best.params)})" if best.params else "")
    name += " and the tuned recipe" if best.training else ""
    if result.at_chance:
        suffix = [] if result.state == "finished" else [f"The study is {result.state}."]
        return ["No recommendation: the models are at chance.", *suffix]
    if result.state != "finished":
        return [f"Best so far: {name}. The study is {result.state}."]
    if best.family == BASELINE_FAMILY:
        return [f"Train with {name}: no robust loss beat cross-entropy on the validation set."]
    is_unclear = result.gain is not None and result.gain.verdict != "better"
    lines = [f"Train with {name}{', or keep cross-entropy' * is_unclear}."]
    if get_recommendation(result) is None:
        evidence = "on all seeds" if is_trainable(result) else "on the test set"
        lines = [f"No gain over cross-entropy: {name} led on validation, but not {evidence}."]
    if gain := result.gain:
        if is_trainable(result):
            baseline, spec, unit, scope = "", "+.3g", "", "over seeds only, not over the data"
        else:
            keep = (result.spec["training"] | result.baseline.training)["keep"]
            baseline = "early-stopped " if keep == "best" else "last-epoch "
            spec, unit, scope = "+.1f", " points", "for this training set"
        baseline += "cross-entropy" + " with its own tuned recipe" * bool(result.baseline.training)
        comparison = (
            f"{_VERDICT_TEXT[gain.verdict]}, {gain.mean:{spec}}{unit} "
            f"(95% interval {gain.low:{spec}} to {gain.high:{spec}}, {scope})."
            if gain.verdict
            else f"{gain.mean:{spec}}{unit} on one seed, which cannot show whether the difference "
            "is real. Set search.confirm_seeds to 3 or more."
        )
        lines.append(f"Against {baseline}: {comparison}")
    return lines


def format_remarks(result: Result) -> list[str]:
    """Return the warnings and other facts that qualify the result, as sentences."""
    lines = [f"Warning: {warning['message']}" for warning in result.warnings]
    best = None if result.at_chance else result.best
    if best and (ranges := best.as_good):
        spans = [
            f"{name} {low:g} to {high:g}" for name, (low, high) in ranges.items() if low < high
        ]
        lines += [f"About as good: {', '.join(spans)}."] if spans else []
    gain = best.gain_over_default if best and best.family != BASELINE_FAMILY else None
    if best and best.default_params and gain and (gain.mean or gain.high):
        default = format_params(best.default_params)
        lines.append(f"Against its published default ({default}): {gain}.")
    if (detectable_gain := result.detectable_gain) is not None:
        lines.append(f"This much data can detect a gain of about {detectable_gain:.1f} points.")
    if (revision := result.revision) > 1:
        name = result.study.partition("@")[0]
        command = f"tuner compare {name}@{revision - 1} {name}@{revision}"
        lines.append(f"This is revision {revision}. To compare it with the previous one: {command}")
    if (realised := result.noise["realised_rate"]) is not None:
        lines.append(f"Injected noise changed {realised:.1%} of the labels.")
    if estimate := result.noise["estimate"]:
        lines.append(
            "Estimated wrong labels: {rate:.0%} ({low:.0%} to {high:.0%}).".format(**estimate)
        )
        if estimate["corrects"]:
            lines.append("Settings rank by a noise-corrected score, not by the validation column.")
    if not is_trainable(result) and result.provenance["data"]["test_labels"] == "noisy":
        lines.append(
            "There is no test set, so a held-out split is used. Its label noise shrinks gains."
            if result.provenance["data"]["test_held_out"]
            else "The test labels count as noisy, which lowers accuracies and shrinks gains. "
            "If they were checked, set data.test_labels: clean."
        )
    if result.spec.get("corruptions") == "generate":
        lines.append("mCE is on regenerated corruptions, not on the published CIFAR-C files.")
    if result.cut_short:
        lines.append("search.max_time cut the search short.")
    return lines + [
        f"{result.trials[state]} of {sum(result.trials.values())} trials {state}."
        for state in ("diverged", "failed")
        if state in result.trials
    ]


def build_steps_table(result: Result) -> TextTable | None:
    """Return what tuning the recipe and then the loss added, or None if no recipe was tuned."""
    untuned, baseline, best = (
        result.untuned_baseline,
        result.baseline,
        result.best,
    )
    if not (untuned and best and baseline.training and baseline.confirmed) or result.at_chance:
        return None
    steps = [("plain cross-entropy", untuned, None), ("tuned recipe", baseline, result.recipe_gain)]
    if best.family != BASELINE_FAMILY:
        steps.append((f"tuned loss: {best.family}", best, result.gain))
    return _build_table(
        {
            "step": [name for name, _, _ in steps],
            "settings": [format_params(f.params | f.training) for _, f, _ in steps],
            "score" if is_trainable(result) else "test": [
                f.test or f.validation for _, f, _ in steps
            ],
            "added (95%)": [gain for _, _, gain in steps],
        }
    )


def build_result_table(result: Result) -> TextTable:
    """Return each family's best setting, cross-entropy first. Empty columns are omitted."""
    families = [result.baseline, *(f for f in result.families if f.family != BASELINE_FAMILY)]
    keeps_best_epoch = result.spec.get("training", {}).get("keep") == "best"
    return _build_table(
        {
            "loss": [
                f.family + " *" * (f == result.best and not result.at_chance) for f in families
            ],
            "parameters": [format_params(f.params) for f in families],
            "recipe": _format_recipes(families),
            "validation": [f.validation or "no result" for f in families],
            "test": [f.test for f in families],
            "last epoch": [f.test_last_epoch if keeps_best_epoch else None for f in families],
            "mCE": [f.mce for f in families],
            "gain (95%)": [None, *(f.gain for f in families[1:])],
            "seeds": [f.validation and f.validation.n for f in families],
        }
    )


def _format_recipes(families: list[FamilyResult]) -> list[str]:
    """Return the tuned settings of the first family, then how each other one differs from it."""
    baseline = families[0].training
    differences = [
        format_params({k: v for k, v in f.training.items() if baseline.get(k) != v})
        or "as ce" * bool(f.training)
        for f in families[1:]
    ]
    return [format_params(baseline), *differences]


def _build_table(columns: dict[str, list[Any]]) -> TextTable:
    columns = {heading: column for heading, column in columns.items() if any(column)}
    rows = zip(*columns.values(), strict=True)
    return list(columns), [[str(cell or "") for cell in row] for row in rows]


def format_result_legend(result: Result) -> str:
    """Return the explanation of the columns and marks of the steps and result tables."""
    metric, data = result.spec["search"]["metric"].replace("_", " "), result.provenance["data"]
    score, compared = f"{metric} (%) on {data['validation_labels']} labels", "test"
    if result.spec["search"].get("cross_validate"):
        score = f"cross-validated {score}"
    if is_trainable(result):
        score, compared = "the training function's score", "validation"
    legend = {
        "added (95%)": "the gain over the step above",
        "recipe": "tuned training settings, where they differ from those of ce",
        "validation": f"{score}, mean ± standard deviation over seeds",
        "test": f"the same on {data['test_labels']} test labels",
        "last epoch": "test, without early stopping",
        "mCE": "mean test error (%) on corrupted images",
        "gain (95%)": f"{compared} minus that of ce, with its 95% confidence interval",
    }
    headings = build_result_table(result)[0] + (build_steps_table(result) or [[]])[0]
    text = "".join(f" {name}: {text}." for name, text in legend.items() if name in headings)
    if result.state == "finished" and any(
        f.validation and not f.confirmed for f in result.families
    ):
        text += " A loss without a gain fell too far behind to finish its confirm trials."
    return f"ce: cross-entropy. *: the winner, selected on validation data.{text}"


def format_table(headings: list[str], rows: list[list[str]]) -> str:
    """Return a table as aligned plain text."""
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    buffer = io.StringIO()
    Console(file=buffer, width=400, markup=False, emoji=False, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def render_result(result: Result) -> str:
    """Return the output of `tuner run`."""
    tables = filter(None, [build_steps_table(result), build_result_table(result)])
    parts = [
        *(format_table(*table) for table in tables),
        textwrap.fill(format_result_legend(result), _LINE_WIDTH),
        "\n".join(format_headline(result)),
        format_code(result),
        "\n".join(format_remarks(result)),
    ]
    return "\n\n".join(filter(None, parts))


def render_comparison(comparison: Comparison) -> str:
    """Return the output of `tuner compare`."""
    first, *others = studies = comparison.studies
    table = _build_table(
        {
            "study": [study.study for study in studies],
            "winner": [study.best.family for study in studies],
            "parameters": [format_params(study.best.params) for study in studies],
            "training samples": [f"{study.train_size:,}" for study in studies],
            "test": [study.test for study in studies],
            "gain (95%)": [study.gain for study in studies],
        }
    )
    legend = (
        f"test: {comparison.metric.replace('_', ' ')} (%) on the {comparison.sample_count:,} test "
        f"samples that all share, against the {comparison.labels} labels of "
        f"{comparison.labels_from}; mean ± standard deviation over seeds. gain (95%): test minus "
        f"that of {first.study}, with its 95% confidence interval."
    )
    if comparison.excluded_count:
        legend += (
            f" {comparison.excluded_count:,} test samples are excluded, because a study used them "
            "to train or validate."
        )
    verdicts = [
        f"{study.study} against {first.study}: "
        f"{_VERDICT_TEXT.get(study.gain.verdict or '', 'no verdict')}, {study.gain} points."
        for study in others
        if study.gain
    ]
    parts = format_table(*table), textwrap.fill(legend, _LINE_WIDTH), "\n".join(verdicts)
    return "\n\n".join(filter(None, parts))


def render_status(status: dict[str, Any]) -> str:
    """Return the output of `tuner status` for the value of `build_status`."""
    line = f"{status['study']}: {status['state']} after {format_duration(status['seconds'])}"
    if status["state"] == "running":
        left = status["seconds_left"]
        line += f", by {status['driver']}" + (
            f"; at least {format_duration(left)} left" if left else ""
        )
    elif status["state"] != "finished":
        line += f" ({status['error'] or 'no driver is running it'}); run it again to continue"
    rows = [
        [
            name + " *" * (status["best"] is not None and status["best"]["loss"] == name),
            family["stage"],
            ", ".join(f"{count} {state}" for state, count in family["trials"].items()),
            str(family["planned"]),
            format_params(family["params"]),
            "" if family["validation"] is None else f"{family['validation']:.4g}",
        ]
        for name, family in status["families"].items()
    ]
    headings = ["loss", "stage", "trials", "planned", "best so far", "validation"]
    notes = [
        f"\nFailed: {failure['loss']} {format_params(failure['params'])}: {failure['reason']}"
        for failure in status["failed"][:_MAX_FAILURES_SHOWN]
    ]
    notes += [f"\nWarning: {warning['message']}" for warning in status["warnings"]]
    if status["faults"] and status["state"] != "finished":
        notes.append(f"\nLatest fault: {status['faults'][-1]}")
    return f"{line}\n\n{format_table(headings, rows)}\n\n{_STATUS_LEGEND}{''.join(notes)}"
