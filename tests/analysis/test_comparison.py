import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.report.studies import set_results
from tuner.analysis.comparison import compare_studies
from tuner.artifacts import StudyDirectory
from tuner.data.dataset import Dataset, Split
from tuner.errors import InputError, StudyError


@pytest.fixture
def revisions(snapshot):
    """Two revisions with equal data, whose winners are 60% and 90% accurate."""
    root = shutil.copytree(snapshot.directory.root, snapshot.directory.root.with_name("second"))
    second = replace(copy.deepcopy(snapshot), directory=StudyDirectory(root))
    second.metadata.name, second.metadata.revision = "tiny@2", 2
    return [
        set_results(snapshot, 2, [0.6] * 3, [0.5] * 3),
        set_results(second, 2, [0.9] * 3, [0.5] * 3),
    ]


def edit_dataset(snapshot, edit):
    dataset = Dataset.load(snapshot.directory.dataset)
    replace(dataset, **edit(dataset)).save(snapshot.directory.dataset)


def add_to_train(dataset, count):
    parts = zip(vars(dataset.train).values(), vars(dataset.test).values(), strict=True)
    return {"train": Split(*(np.concatenate([train, test[:count]]) for train, test in parts))}


def test_compare_studies_pairs_each_study_with_the_first(revisions):
    comparison = compare_studies(revisions)
    first, second = comparison.studies
    assert (first.study, second.study, first.gain) == ("tiny@1", "tiny@2", None)
    assert second.gain.mean == pytest.approx(30, abs=0.5)
    assert second.gain.verdict == "better"
    assert second.test == second.best.test
    assert compare_studies(revisions[::-1]).studies[1].gain.verdict == "worse"


def test_compare_studies_uses_the_labels_of_the_latest_revision(revisions):
    edit_dataset(revisions[1], lambda d: {"test": replace(d.test, labels=(d.test.labels + 1) % 10)})
    comparison = compare_studies(revisions[::-1])
    assert comparison.labels_from == "tiny@2"
    assert [row.test.mean for row in comparison.studies] == pytest.approx([10, 40], abs=0.5)


def test_compare_studies_matches_classes_by_name(revisions):
    edit_dataset(revisions[0], lambda d: {"classes": [*d.classes[1:], d.classes[0]]})
    assert compare_studies(revisions).studies[0].test.mean == 0


def test_compare_studies_excludes_samples_that_a_study_trained_on(revisions):
    total = compare_studies(revisions).sample_count
    edit_dataset(revisions[0], lambda dataset: add_to_train(dataset, 50))
    comparison = compare_studies(revisions)
    assert (comparison.sample_count, comparison.excluded_count) == (total - 50, 50)
    edit_dataset(revisions[0], lambda dataset: add_to_train(dataset, total))
    with pytest.raises(InputError, match="share no test sample"):
        compare_studies(revisions)


def test_compare_studies_refuses_one_study_or_an_unconfirmed_one(revisions):
    with pytest.raises(InputError, match="two or more"):
        compare_studies(revisions[:1])
    searched = [trial for trial in revisions[1].trials if trial.stage != "confirm"]
    with pytest.raises(StudyError, match="tiny@2 has no confirmed winner"):
        compare_studies([revisions[0], replace(revisions[1], trials=searched)])
