from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import (
    NOISE,
    get_assignments,
    get_split_sizes,
    get_splits_by_name,
    make_images,
    prepare_source,
    write_class_directories,
    write_npz,
    write_table,
)
from tuner.data import cache, scanning
from tuner.data.dataset import Dataset
from tuner.data.revisions import describe_changes, match_samples


@pytest.mark.parametrize("keys", [{}, {"limit": 60}, {"test_limit": 9}, {"noise": NOISE}])
@pytest.mark.parametrize("seed", range(3))
def test_prepare_dataset_keeps_splits_and_is_idempotent_over_random_edits(tmp_path, keys, seed):
    rng = np.random.default_rng(seed)
    images, labels = make_images(400, (4, 4), seed=seed)
    images[390:] = images[:10]
    labels, is_present, previous = np.array(labels), np.arange(400) < 150, None
    for _ in range(4):
        order = rng.permutation(np.flatnonzero(is_present))
        source = write_npz(tmp_path / "a.npz", images[order], labels[order])
        current = prepare_source(tmp_path, source, previous=previous, **keys)
        old, new = (
            get_assignments(each, each.sample_ids) for each in (previous or current, current)
        )
        assert all(old[key][0] == new[key][0] for key in old.keys() & new.keys())
        assert len(old.keys() & new.keys()) > 0.7 * len(old)
        current.save(tmp_path / "dataset.npz")
        previous = Dataset.load(tmp_path / "dataset.npz")
        write_npz(source, images[order[::-1]], labels[order[::-1]])
        assert prepare_source(tmp_path, source, previous=previous, **keys).digest == current.digest
        fresh_sizes = get_split_sizes(prepare_source(tmp_path, source, **keys))
        assert get_split_sizes(current)[1:] == pytest.approx(fresh_sizes[1:], abs=6)
        assert len(current.train.indices) >= fresh_sizes[0] - 6
        is_present ^= rng.random(400) < np.where(is_present, 0.05, 0.2)
        labels[rng.choice(np.arange(10, 390), 15)] = "dog"


def test_prepare_dataset_keeps_injected_noise_unless_rate_changes(tmp_path):
    images, labels = make_images(200)
    first = prepare_source(
        tmp_path, write_npz(tmp_path / "a.npz", images[:150], labels[:150]), NOISE
    )
    source = write_npz(tmp_path / "a.npz", images, labels)
    second = prepare_source(tmp_path, source, NOISE, previous=first)
    old_assignments = get_assignments(first, first.sample_ids)
    assert old_assignments.items() <= get_assignments(second, second.sample_ids).items()
    swept = prepare_source(tmp_path, source, {"rate": 0.1}, previous=second)
    assert swept.realised_noise <= 0.1
    assert np.array_equal(swept.test.indices, second.test.indices)


def test_prepare_dataset_decodes_only_new_and_changed_files(tmp_path, monkeypatch):
    root = tmp_path / "a"
    write_class_directories(root, *make_images(60, (8, 8)))
    first = prepare_source(tmp_path, root, skip_unreadable=True)
    (root / "cat/000.png").rename(root / "dog/moved.png")
    (root / "dog/001.png").unlink()
    Image.new("L", (8, 8), 7).save(root / "owl/002.png")
    Image.new("RGB", (50, 30), "red").save(root / "owl/new.png")
    opened, open_image = set(), cache.open_image
    for module in (cache, scanning):
        monkeypatch.setattr(module, "open_image", lambda x: opened.add(x) or open_image(x))

    second = prepare_source(tmp_path, root, previous=first, skip_unreadable=True)

    assert opened == {f"{root}/{x}.png" for x in ("dog/moved", "owl/002", "owl/new")}
    assert second.input_shape == (8, 8, 3)
    fresh = prepare_source(tmp_path, root, image_size=8)
    assert np.array_equal(second.load_images(), fresh.load_images())
    old, new = get_splits_by_name(first), get_splits_by_name(second)
    new["cat/000.png"] = new.pop("dog/moved.png")
    assert all(old[name] == new[name] for name in old.keys() - {"dog/001.png"})
    assert describe_changes(first, second) == "Samples: 1 added, 1 removed, 1 relabelled."
    assert prepare_source(tmp_path, root, previous=second).digest == second.digest


def test_extend_splits_puts_new_sample_with_its_group(tmp_path):
    images, labels = make_images(120)
    names, groups = write_class_directories(tmp_path, images, labels), np.arange(120) % 40
    datasets = [None]
    for count in (80, 120):
        columns = (column[:count] for column in (names, labels, groups))
        table = write_table(tmp_path / "a.csv", "file,label,patient", *columns)
        datasets.append(prepare_source(tmp_path, table, group="patient", previous=datasets[-1]))
    old, new = map(get_splits_by_name, datasets[1:])
    assert new == {name: old[names[group]] for name, group in zip(names, groups, strict=True)}


@pytest.mark.parametrize("has_cache", [True, False])
def test_prepare_dataset_continues_dataset_without_stored_hashes(tmp_path, has_cache):
    write_class_directories(tmp_path / "a", *make_images(60))
    first = prepare_source(tmp_path, tmp_path / "a", NOISE)
    old = replace(first, hashes=None, file_keys=None, stored_shape=None, noise_digest="")
    if not has_cache:
        old.images_file.unlink()
    assert prepare_source(tmp_path, tmp_path / "a", NOISE, previous=old).digest == first.digest
    (tmp_path / "a/cat/000.png").unlink()
    second = prepare_source(tmp_path, tmp_path / "a", NOISE, previous=old)
    assert get_splits_by_name(second).items() < get_splits_by_name(first).items()


def test_match_samples_uses_names_only_for_recomputed_inputs(tmp_path):
    images, labels = make_images(90)
    source = write_npz(tmp_path / "a.npz", images, labels)
    small, large = (prepare_source(tmp_path, source, image_size=size) for size in (8, 16))
    assert match_samples(small, large).tolist() == list(range(90))
    other_labels = np.random.default_rng(0).permutation(labels)
    other = prepare_source(tmp_path, write_npz(source, make_images(90, seed=1)[0], other_labels))
    assert set(match_samples(small, other)) == {-1}
