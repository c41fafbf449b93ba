"""Scores a finished study, and stock tools on the same features, splits and noisy labels."""

import json
from dataclasses import astuple
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict

import tuner
from tuner.data.dataset import Dataset, Split
from tuner.store.database import Database
from tuner.store.reader import get_study
from tuner.training.inputs import InputPipeline

_PENALTIES = (1, 10, 100, 300, 1000, 3000, 10_000, 30_000)
_RANKINGS = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")


def pool_noisy_splits(dataset: Dataset) -> Split:
    """Return the training split followed by the validation split."""
    return Split(
        *map(np.concatenate, zip(*map(astuple, (dataset.train, dataset.validation)), strict=True))
    )


def describe_list(is_wrong: np.ndarray, scores: np.ndarray, is_listed: np.ndarray) -> dict:
    """Return the quality of a ranking of suspect labels, and of the list cut from it."""
    figures = {"listed": 100 * is_listed.mean()}
    if is_wrong.any():
        figures["average_precision"] = average_precision_score(is_wrong, scores)
        figures["f1"] = 2 * (is_listed & is_wrong).sum() / (is_listed.sum() + is_wrong.sum())
    return figures


def measure_tuner(name: str, home: Path, dataset: Dataset, is_wrong: np.ndarray) -> dict:
    """Return the study's figures. `is_wrong` is in the order of `pool_noisy_splits`."""
    result, train_size = tuner.result(name, home=home), len(dataset.train.labels)
    by_row = {issue.row: issue.score for issue in tuner.labels(name, True, home=home)}
    scores = np.array([by_row[row] for row in pool_noisy_splits(dataset).indices])
    return {
        "untuned_baseline": result.untuned_baseline.test.mean,
        "baseline": result.baseline.test.mean,
        "best": result.best.test.mean,
        "gain": str(result.gain),
        "winner": {"loss": result.best.loss} | result.best.params | result.best.training,
        "trials": sum(result.trials.values()),
        "true_rate": is_wrong.mean(),
        "true_validation_rate": is_wrong[train_size:].mean(),
        "noise": result.noise["estimate"],
        **describe_list(is_wrong, scores, scores > 0.5),
        "listed_by_split": [100 * (part > 0.5).mean() for part in np.split(scores, [train_size])],
    }


def measure_cleanlab(
    labels: np.ndarray, probabilities: np.ndarray, is_wrong: np.ndarray
) -> tuple[np.ndarray, dict]:
    """Return cleanlab's list and its figures, with whichever of its rankings is best."""
    is_listed = find_label_issues(labels, probabilities, n_jobs=1)
    figures = [
        describe_list(
            is_wrong, -get_label_quality_scores(labels, probabilities, method=m), is_listed
        )
        for m in _RANKINGS
    ]
    return is_listed, max(figures, key=lambda row: row.get("average_precision", 0))


def print_comparison(name: str, home: Path, true_labels: np.ndarray | None = None) -> None:
    """Print one JSON line for a finished study of frozen features.

    Args:
        true_labels: The true class index of each sample. The default is the source's label.
    """
    snapshot = get_study(database := Database(home=home), name)
    dataset = Dataset.load(snapshot.directory.dataset)
    pipeline = InputPipeline(snapshot.study, dataset, database.cache)
    features = np.array(pipeline.samples.array, np.float64)
    train_features = features[dataset.train.indices]
    features = (features - train_features.mean(0)) / np.sqrt(train_features.var(0).mean())
    pool = pool_noisy_splits(dataset)
    is_wrong = pool.labels != (
        pool.source_labels if true_labels is None else true_labels[pool.indices]
    )

    def compute_accuracy(model: LogisticRegression, split: Split) -> float:
        return 100 * model.score(features[split.indices], split.labels)

    def fit_tuned_model(is_kept: np.ndarray) -> LogisticRegression:
        inputs, labels = features[dataset.train.indices[is_kept]], dataset.train.labels[is_kept]
        models = [LogisticRegression(alpha=a, max_iter=200).fit(inputs, labels) for a in _PENALTIES]
        return max(models, key=lambda model: compute_accuracy(model, dataset.validation))

    train_size = len(dataset.train.labels)
    model = fit_tuned_model(np.ones(train_size, bool))
    probabilities = cross_val_predict(
        model, features[pool.indices], pool.labels, method="predict_proba"
    )
    is_listed, cleanlab = measure_cleanlab(pool.labels, probabilities, is_wrong)
    cleanlab["test"] = compute_accuracy(fit_tuned_model(~is_listed[:train_size]), dataset.test)
    row = {
        "study": name,
        "tuner": measure_tuner(name, home, dataset, is_wrong),
        "logistic_regression": {
            "alpha": model.alpha,
            "test": compute_accuracy(model, dataset.test),
        },
        "cleanlab": cleanlab,
    }
    print(json.dumps(row), flush=True)
