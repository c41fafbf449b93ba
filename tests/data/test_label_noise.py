from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.data.samples import prepare_source, write_cifar
from tuner.data.label_noise import SUPERCLASS, build_transition_matrix, flip_labels
from tuner.errors import InputError
from tuner.spec.schema import Noise


def build_matrix(kind, classes=10, source="mine", seed=0, rate=0.4):
    return build_transition_matrix(Noise(kind=kind, rate=rate), classes, source, seed)


def get_flip_rates(transition_matrix):
    return {
        (a, b): round(transition_matrix[a, b], 6)
        for a, b in np.argwhere(transition_matrix).tolist()
        if a != b
    }


def count_flips(transition_matrix, exact=True, count_per_class=1000):
    """Return the confusion matrix of true and noisy labels."""
    labels = np.arange(count_per_class * len(transition_matrix)) % len(transition_matrix)
    counts = np.zeros(transition_matrix.shape, int)
    np.add.at(
        counts, (labels, flip_labels(labels, transition_matrix, exact, np.random.default_rng(0))), 1
    )
    return counts


def test_flip_labels_exact_rounds_class_counts_down():
    assert set(count_flips(build_matrix("symmetric")).diagonal()) == {600}
    assert set(count_flips(build_matrix("symmetric"), count_per_class=9).diagonal()) == {6}
    assert set(
        count_flips(build_matrix("symmetric", rate=0.29), count_per_class=100).diagonal()
    ) == {71}
    assert set(count_flips(build_matrix("symmetric", rate=1)).diagonal()) == {0}
    assert set(count_flips(build_matrix("symmetric", rate=0)).diagonal()) == {1000}


@pytest.mark.parametrize("exact", [True, False])
def test_flip_labels_follows_transition_matrix(exact):
    rows = [[0.5, 0.4, 0.1], [0, 1, 0], [0.3, 0, 0.7]]
    counts = count_flips(
        build_transition_matrix(Noise(kind="matrix", matrix=rows), 3, "", 0), exact, 20_000
    )
    assert counts / 20_000 == pytest.approx(np.array(rows), abs=0.01)
    assert (counts[0, 0] == 10_000) == exact
    assert counts[2, 1] == 0


def test_flip_labels_higher_rate_flips_superset():
    labels = np.arange(500) % 10
    low, high = (
        flip_labels(labels, build_matrix("symmetric", rate=rate), True, np.random.default_rng(0))
        for rate in (0.2, 0.4)
    )
    assert np.array_equal(low[low != labels], high[low != labels])


def test_asymmetric_matrix_depends_on_dataset():
    pairs = [(9, 1), (2, 0), (3, 5), (5, 3), (4, 7)]
    assert get_flip_rates(build_matrix("asymmetric")) == dict.fromkeys(pairs, 0.4)
    assert get_flip_rates(build_matrix("asymmetric", 3)) == dict.fromkeys(
        [(0, 1), (1, 2), (2, 0)], 0.4
    )
    assert get_flip_rates(build_matrix("asymmetric", 100, "cifar100")) == get_flip_rates(
        build_matrix("superclass", 100, "cifar100")
    )


def test_sequential_matrix_reverts_some_flips():
    counts = count_flips(build_matrix("sequential"))
    assert (counts[3, 5], counts[5, 3], 10_000 - counts.trace()) == (240, 400, 1840)


def test_cifar100_matrices_follow_their_definitions():
    superclass, pairs, cyclic = (
        get_flip_rates(build_matrix(kind, 100, "cifar100"))
        for kind in ("superclass", "superclass_pairs", "block_cyclic")
    )
    assert len(superclass) == 400 and set(superclass.values()) == {0.1}
    assert all(SUPERCLASS[a] == SUPERCLASS[b] for a, b in superclass)
    assert set(pairs) == {(b, a) for a, b in pairs} <= set(superclass)
    assert np.bincount([SUPERCLASS[a] for a, _ in pairs]).tolist() == [2] * 20
    assert pairs != get_flip_rates(build_matrix("superclass_pairs", 100, "cifar100", seed=1))
    assert len(cyclic) == 100 and {(0, 1), (4, 0), (99, 95)} <= set(cyclic)
    assert len(set(cyclic) & set(superclass)) == 6


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        ({"kind": "superclass", "rate": 0.1}, "needs data.source: cifar100"),
        ({"kind": "sequential", "rate": 0.1}, "needs 10 classes, not 2"),
        ({"kind": "block_cyclic", "rate": 0.1}, "a multiple of 5"),
        ({"kind": "matrix", "matrix": [[1, 0], [1]]}, "give 2 rows of 2"),
        ({"kind": "matrix", "matrix": [[1, 0], [0.5, 0.4]]}, "row 2 sums to 0.9"),
    ],
)
def test_build_transition_matrix_rejects_incompatible_noise(noise, message):
    with pytest.raises(InputError, match=message):
        build_transition_matrix(Noise(**noise), 2, "mine", 0)


@pytest.fixture
def label_sets(tmp_path):
    (_, clean), _ = write_cifar(tmp_path, 10)
    return {"clean_label": clean, "worse_label": np.sort(clean), "aggre_label": (clean + 1) % 10}


def prepare_with_human_labels(tmp_path, label_sets, source="cifar10", **keys):
    torch.save(label_sets, tmp_path / "human.pt")
    noise = {"kind": "human", "file": tmp_path / "human.pt", **keys}
    return prepare_source(tmp_path, source, noise, root=tmp_path)


@pytest.mark.parametrize("name", [None, "aggre_label"])
def test_load_human_labels_assigns_label_by_index(tmp_path, label_sets, name):
    dataset = prepare_with_human_labels(tmp_path, label_sets, labels=name)
    expected = label_sets[name or "worse_label"]
    for split in (dataset.train, dataset.validation):
        assert np.array_equal(split.labels, expected[split.indices])
    assert np.array_equal(dataset.test.labels, dataset.test.source_labels)
    assert dataset.realised_noise == np.mean(expected != label_sets["clean_label"])


def test_load_human_labels_rejects_mismatched_inputs(tmp_path, label_sets):
    with pytest.raises(InputError, match="clean_label does not match"):
        prepare_with_human_labels(tmp_path, label_sets | {"clean_label": label_sets["worse_label"]})
    with pytest.raises(InputError, match="did you mean worse_label"):
        prepare_with_human_labels(tmp_path, label_sets, labels="worst_label")
    with pytest.raises(InputError, match="use cifar10 or cifar100"):
        prepare_with_human_labels(tmp_path, label_sets, "digits")


def test_load_human_labels_unpickles_only_arrays(tmp_path, label_sets):
    with pytest.raises(InputError, match="not a file of label arrays"):
        prepare_with_human_labels(tmp_path, label_sets | {"other": Fraction(1, 2)})
