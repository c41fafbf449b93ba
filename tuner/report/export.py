"""Results as JSON or YAML, and trials and label issues as CSV."""

import json
from operator import attrgetter

import yaml

from tuner.analysis.label_issues import LabelIssue
from tuner.analysis.results import Result
from tuner.report.text import format_csv
from tuner.store.records import StudySnapshot


def format_label_issues_csv(issues: list[LabelIssue]) -> str:
    """Return the output of `tuner labels`."""
    columns = ("file", "given", "suggested", "score", "split")
    return format_csv(columns, map(attrgetter(*columns), issues))


_RESULT_COLUMNS = ("validation", "kept_epoch", "test", "test_last", "mce", "reason")


def format_json(result: Result) -> str:
    """Return the export as JSON."""
    return json.dumps(result.to_dict(), indent=2, ensure_ascii=False) + "\n"


def format_yaml(result: Result) -> str:
    """Return the export as YAML, with the same content as the JSON."""
    return yaml.safe_dump(json.loads(format_json(result)), sort_keys=False, allow_unicode=True)


def format_trials_csv(snapshot: StudySnapshot) -> str:
    """Return one CSV row for each trial, in an order that does not depend on scheduling."""
    stages = ("broad", "narrow", "confirm")
    trials = sorted(
        snapshot.trials,
        key=lambda t: (t.family, stages.index(t.stage), [*t.params.items()], t.seed),
    )
    columns = ["loss", "stage", "seed", "params", "state", "epochs", *_RESULT_COLUMNS, "key"]
    rows = (
        [
            *(trial.family, trial.stage, trial.seed, json.dumps(trial.params), trial.state),
            trial.result.epochs if trial.result else 0,
            *(getattr(trial.result, column, None) for column in _RESULT_COLUMNS),
            trial.key,
        ]
        for trial in trials
    )
    return format_csv(columns, rows)
