import numpy as np
import pytest

from tests.data.samples import (
    get_notices,
    get_split_sizes,
    make_images,
    prepare_source,
    write_class_directories,
    write_npz,
    write_table,
)
from tuner.data import splits
from tuner.data.dataset import SPLITS
from tuner.errors import InputError
from tuner.spec.schema import Data


def split_labels(labels, test_count=10, group_ids=None, seed=0, **keys):
    source_splits = {"train": np.arange(len(labels))}
    if test_count:
        source_splits["test"] = len(labels) + np.arange(test_count)
    group_ids = np.arange(len(labels)) if group_ids is None else group_ids
    return splits.assign_splits(
        source_splits, np.asarray(labels), group_ids, Data(source="x", **keys), seed
    )


@pytest.mark.parametrize(
    ("images", "test_count", "keys", "expected"),
    [
        (1000, 10, {}, (800, 200, 10)),
        (1000, 0, {}, (600, 200, 200)),
        (10_000, 10, {}, (9000, 1000, 10)),
        (60_000, 10, {"limit": 10_000, "holdout": 1 / 3}, (10_000, 5000, 10)),
        (60_000, 10, {"limit": 2000}, (2000, 500, 10)),
        (1000, 0, {"limit": 100, "test_limit": 5}, (100, 25, 5)),
        (1000, 10, {"limit": 900, "test_limit": 99}, (800, 200, 10)),
    ],
)
def test_assign_splits_sizes_follow_holdout_and_limits(images, test_count, keys, expected):
    indices = split_labels(np.arange(images) % 10, test_count, **keys)
    assert tuple(len(indices[name]) for name in SPLITS) == expected
    assert len(np.unique(np.concatenate(list(indices.values())))) == sum(expected)


def test_assign_splits_preserves_class_proportions():
    labels = np.repeat([0, 1, 2], [800, 150, 50])
    for indices in split_labels(labels, test_count=0, limit=400).values():
        assert (np.bincount(labels[indices]) / len(indices)).tolist() == [0.8, 0.15, 0.05]


def test_assign_splits_is_determined_by_seed():
    first, again, other = (
        split_labels(np.arange(99) % 3, seed=n)["train"].tolist() for n in (0, 0, 1)
    )
    assert first == again != other


@pytest.mark.parametrize("seed", range(5))
def test_assign_splits_keeps_groups_whole_and_stratified(seed):
    rng = np.random.default_rng(seed)
    group = rng.integers(0, 150, 1500)
    labels = np.where(rng.random(1500) < 0.8, group % 3, rng.integers(0, 3, 1500))
    indices = split_labels(labels, test_count=0, group_ids=group, seed=seed)
    assert sum(len(set(group[part])) for part in indices.values()) == len(set(group))
    for name in ("validation", "test"):
        assert np.abs(np.bincount(labels[indices[name]]) - 0.2 * np.bincount(labels)).max() <= 10


def test_compute_group_ids_links_transitively():
    group_ids = splits.compute_group_ids(
        np.array([[7], [7], [1], [2], [3], [4]]), ["", "p", "p", "q", "", ""]
    )
    assert splits.renumber_groups(group_ids).tolist() == [0, 0, 0, 3, 4, 5]


def test_duplicates_stay_in_one_split(tmp_path):
    images, labels = make_images(40)
    source = write_npz(tmp_path / "a.npz", np.tile(images, (2, 1, 1, 1)), labels + labels[::-1])
    dataset = prepare_source(tmp_path, source)
    distinct = [len(set(dataset.get_split(name).indices % 40)) for name in SPLITS]
    assert sum(distinct) == 40 and min(distinct) > 0 and sum(get_split_sizes(dataset)) == 80
    assert "Exact duplicates, kept in one split (40)" in get_notices(dataset)


def test_remove_leaks_drops_training_duplicate_of_test_image(tmp_path):
    images, labels = make_images()
    source = write_npz(tmp_path / "a.npz", images, labels, x_test=images[4:5], y_test=["cat"])
    dataset = prepare_source(tmp_path, source)
    assert 4 not in {*dataset.train.indices, *dataset.validation.indices}
    assert "a duplicate in another split (1): x_train[4]" in get_notices(dataset)
    with pytest.raises(InputError, match="every train image is also in another split"):
        prepare_source(tmp_path, source, validation=write_npz(tmp_path / "b.npz", images, labels))


def test_remove_leaks_keeps_each_group_in_one_split(tmp_path):
    images, labels = make_images(60)
    names, patient = write_class_directories(tmp_path, images, labels), np.arange(60) // 4
    source_splits = ["test"] * 6 + ["train"] * 54
    table = write_table(
        tmp_path / "a.csv", "file,label,who,split", names, labels, patient, source_splits
    )
    dataset = prepare_source(tmp_path, table, group="who")
    patient_by_name = dict(zip(names, patient, strict=True))
    patients_by_split = [
        {patient_by_name[dataset.names[row]] for row in dataset.get_split(name).indices}
        for name in SPLITS
    ]
    assert sum(map(len, patients_by_split)) == 15 and sum(get_split_sizes(dataset)) == 58
    assert "the same who in another split (2)" in get_notices(dataset)


def test_singleton_class_stays_in_training_with_notice(tmp_path):
    images, labels = make_images()
    dataset = prepare_source(tmp_path, write_npz(tmp_path / "a.npz", images, ["yak", *labels[1:]]))
    assert 0 in dataset.train.indices
    assert "to have any in the validation split (1): yak" in get_notices(dataset)


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        (np.arange(6) % 2, {}, "6 training images are too few"),
        (np.arange(20), {}, "too few to split"),
        (np.arange(50) % 5, {"limit": 4}, "data.limit is 4; give at least 5"),
        (np.arange(50) % 2, {"group_ids": np.arange(50) % 2, "group": "shop"}, "each shop"),
    ],
)
def test_assign_splits_rejects_unsplittable_data(labels, keys, message):
    with pytest.raises(InputError, match=message):
        split_labels(labels, **keys)
