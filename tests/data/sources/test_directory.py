import pytest

from tests.data.samples import (
    get_notices,
    get_split_sizes,
    make_images,
    prepare_source,
    write_class_directories,
)
from tuner.errors import InputError


def test_read_directory_skips_unrelated_files_with_notice(tmp_path):
    root = tmp_path / "a"
    write_class_directories(root, *make_images())
    expected = prepare_source(tmp_path, root)
    extra_files = [".DS_Store", "cat/._000.png", "dog/Thumbs.db", "cover.png", "__MACOSX/x.png"]
    for name in extra_files:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    (root / "unsorted").mkdir()
    (root / "cat/again").symlink_to(root)
    (root / "owl/2024").mkdir()
    (root / "owl/002.png").rename(root / "owl/2024/002.PNG")

    actual = prepare_source(tmp_path, root)

    assert actual.digest == expected.digest
    assert expected.notices == []
    for name in [*extra_files[:4], "__MACOSX", "unsorted", "cat/again"]:
        assert name in get_notices(actual)


def test_read_directory_uses_split_directories(tmp_path):
    for seed, (split, count) in enumerate({"Train": 12, "valid": 6, "test": 3, "old": 3}.items()):
        write_class_directories(tmp_path / "a" / split, *make_images(count, seed=seed))
    dataset = prepare_source(tmp_path, tmp_path / "a")
    assert get_split_sizes(dataset) == (12, 6, 3)
    assert (dataset.validation_labels, dataset.test_labels) == ("noisy", "noisy")
    assert "beside the split directories (1): old" in get_notices(dataset)


def test_read_directory_skips_unlabelled_test_directory(tmp_path):
    write_class_directories(tmp_path / "a/train", *make_images())
    write_class_directories(tmp_path / "a", *make_images(4, classes=["test"], seed=1))
    dataset = prepare_source(tmp_path, tmp_path / "a")
    assert dataset.test_labels == "noisy"
    assert "in no class directory (4)" in get_notices(dataset)


def test_read_directory_accepts_class_named_train(tmp_path):
    write_class_directories(tmp_path / "a", *make_images(classes=("car", "train")))
    assert prepare_source(tmp_path, tmp_path / "a").classes == ["car", "train"]


def test_read_directory_rejects_directory_without_classes(tmp_path):
    write_class_directories(tmp_path, *make_images(3))
    with pytest.raises(InputError, match="no images in class directories"):
        prepare_source(tmp_path, tmp_path / "cat")


def test_read_directory_reports_broken_link(tmp_path):
    write_class_directories(tmp_path / "a", *make_images(3))
    (tmp_path / "a/cat/link.png").symlink_to(tmp_path / "gone.png")
    with pytest.raises(InputError, match=r"link\.png is a broken link"):
        prepare_source(tmp_path, tmp_path / "a")
