"""Table formats, column conventions and downloaded directory layouts."""

from pathlib import Path
from urllib.parse import quote

import pandas as pd
import pytest
from PIL import Image

from tests.data.samples import make_images, prepare_source, write_class_directories
from tuner.data.sources.reader import read_sources
from tuner.data.sources.table import list_image_paths
from tuner.errors import InputError
from tuner.spec.schema import Data

LABELS = ["cat", "dog", "owl"] * 4
NAMES = [f"p{index}.png" for index in range(12)]
WRITERS = {
    "utf16.csv": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16", index=False),
    "cp1252.csv": lambda frame, path: frame.to_csv(path, sep=";", encoding="cp1252", index=False),
    "index.csv": lambda frame, path: frame.to_csv(path),
    "headerless_index.csv": lambda frame, path: frame.to_csv(path, header=False),
    "list.txt": lambda frame, path: frame.to_csv(path, sep=" ", header=False, index=False),
    "a.xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "index.parquet": lambda frame, path: frame.set_index("file").to_parquet(path),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "one_hot.csv": lambda frame, path: pd.get_dummies(frame, columns=["label"]).to_csv(path),
}


def write_images(directory, names=NAMES):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(directory / name)


def write_csv(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def read_parts(source, **keys):
    return read_sources(Data(source=str(source), **keys)).parts


def read_labels(source, **keys):
    return {split: part.labels for split, part in read_parts(source, **keys).items()}


def read_columns(tmp_path, keys=(), **columns):
    write_images(tmp_path)
    return read_labels(write_csv(tmp_path / "a.csv", **{"file": NAMES} | columns), **dict(keys))


@pytest.mark.parametrize("classes", [("café crème", "NA", "007"), (0, 1, 2)])
@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_digest_of_the_class_directories(tmp_path, name, classes):
    images, labels = make_images(12, classes=classes)
    names = write_class_directories(tmp_path / "images", images, labels)
    expected = prepare_source(tmp_path, tmp_path / "images")
    WRITERS[name](pd.DataFrame({"file": names, "label": labels}), tmp_path / name)
    actual = prepare_source(tmp_path, tmp_path / name, root=tmp_path / "images")
    assert (actual.digest, actual.classes) == (expected.digest, expected.classes)


@pytest.mark.parametrize("label", ["é", "Größe", "猫", "кот", "5 µm ℃", "🐈", "€±§"])
def test_utf8_labels_are_decoded_as_utf8(tmp_path, label):
    labels = [label, "a"] * 6
    assert read_columns(tmp_path, label=labels) == {"train": labels}


@pytest.mark.parametrize(
    ("heading", "values", "split"),
    [
        ("is_valid", (False, True), "validation"),
        ("isTest", (0, 1), "test"),
        ("is_training_image", (1, 0), "test"),
        ("test", ("no", "yes"), "test"),
        ("set", ("TRAIN", "TEST"), "test"),
        ("Subset", ("training", "dev"), "validation"),
        ("Usage", ("Training", "PublicTest"), "test"),
        ("purpose", ("train", "val"), "validation"),
    ],
)
@pytest.mark.parametrize("label_heading", ["label", "species"])
def test_split_columns_are_applied(tmp_path, heading, values, split, label_heading):
    columns = {label_heading: LABELS, heading: [values[0]] * 9 + [values[1]] * 3}
    assert read_columns(tmp_path, **columns) == {"train": LABELS[:9], split: LABELS[9:]}


@pytest.mark.parametrize("classes", ["XYZ", "XY", ("car", "train", "bus")])
def test_one_hot_headings_are_the_classes(tmp_path, classes):
    labels = list(classes) * (12 // len(classes))
    columns = {name: [float(label == name) for label in labels] for name in classes}
    assert read_columns(tmp_path, **columns) == {"train": labels}


def test_boolean_attributes_do_not_replace_the_label_column(tmp_path):
    labels = read_columns(tmp_path, target=[0, 1] * 6, benign=[1, 0] * 6, valid=[1] * 12)
    assert labels == {"train": ["0", "1"] * 6}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (("0", "1", "-1"), ("0", "1")),
        (("0", "1", "'-1"), ("0", "1")),
        (("a", "b", "#N/A"), ("a", "b")),
        (("-1", "1", "1"), ("-1", "1", "1")),
        (("NA", "null", "-1"), ("NA", "null", "-1")),
        (('["a"]', '{"choices": ["b"]}', "[]"), ("a", "b")),
    ],
)
def test_unlabelled_markers_are_not_classes(tmp_path, values, expected):
    assert read_columns(tmp_path, label=values * 4) == {"train": list(expected) * 4}


def test_a_test_split_labelled_minus_one_is_skipped(tmp_path):
    labels = read_columns(
        tmp_path, label=[0, 1] * 5 + [-1] * 2, split=["train"] * 10 + ["test"] * 2
    )
    assert labels == {"train": ["0", "1"] * 5}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"cat": [1] * 12, "dog": [0, 1] * 6}, r"line 3 has several labels \(cat, dog\)"),
        ({"label": ["cat", "dog", "cat|dog"] * 4}, "line 4 .*multi-label"),
        ({"label": ["a", "b", "c", "a b", "b c", "a c"] * 2}, "multi-label"),
        ({"label": ["['cat', 'dog']"] * 12}, "multi-label"),
        ({"label": [index + 0.37 for index in range(12)]}, "regression"),
        ({"label": LABELS, "partition": [0, 1, 2] * 4}, "split is '0'"),
        ({"label": LABELS, "is_valid": ["no", "maybe"] * 6}, "is_valid has values other than"),
        ({"breed": LABELS, "colour": LABELS}, r"set data\.label_column"),
    ],
)
def test_unsupported_or_ambiguous_columns_are_refused(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read_columns(tmp_path, **columns)


def test_exclude_labels_skips_rows_even_if_their_files_are_missing(tmp_path):
    columns = {"file": [*NAMES, "missing.png"], "label": [*LABELS, "Not sure"]}
    assert read_columns(tmp_path, {"exclude_labels": ["not sure"]}, **columns) == {"train": LABELS}
    with pytest.raises(InputError, match=r"data\.exclude_labels has 'cta'.*did you mean cat"):
        read_columns(tmp_path, {"exclude_labels": ["cta"]}, label=LABELS)


def test_skip_unreadable_skips_missing_files(tmp_path):
    columns = {"file": [*NAMES, "missing.png"], "label": [*LABELS, "cat"]}
    with pytest.raises(InputError, match=r"'missing\.png' \(line 14\).*data\.skip_unreadable"):
        read_columns(tmp_path, **columns)
    assert read_columns(tmp_path, {"skip_unreadable": True}, **columns) == {"train": LABELS}
    data = Data(source="a.csv", skip_unreadable=True)
    assert list_image_paths(tmp_path / "a.csv", data, [tmp_path]) == [tmp_path / n for n in NAMES]


@pytest.mark.parametrize(
    "template",
    [
        "/data/local-files/?d={path}",
        "/data/upload/3/0a1b2c3d-{name}",
        "s3://bucket/{path}?signature=1",
        "../input/pets/{path}",
        "{name}",
    ],
)
def test_paths_resolve_to_images_in_several_directories(tmp_path, template):
    paths = [f"scan {index % 2}/{name}" for index, name in enumerate(NAMES)]
    write_images(tmp_path, paths)
    cells = [template.format(path=quote(p) if "?" in template else p, name=p[7:]) for p in paths]
    part = read_parts(write_csv(tmp_path / "a.csv", image=cells, label=LABELS))["train"]
    assert list(part.items()) == [str(tmp_path / path) for path in paths]


def test_a_missing_file_never_matches_one_in_another_directory(tmp_path):
    write_images(tmp_path / "images", ["cat/1.png", "dog/1.png", "dog/2.png"])
    path = write_csv(tmp_path / "a.csv", file=["cat/1.png", "cat/2.png"], label=["a", "b"])
    with pytest.raises(InputError, match=r"not under .*'cat/2\.png'"):
        read_parts(path)
    with pytest.raises(InputError, match=r"1\.png could be .*cat/1\.png or .*dog/1\.png"):
        read_parts(write_csv(path, file=["1.png"], label=["a"]))


def test_row_numbers_are_not_preferred_to_file_names(tmp_path):
    names = [f"{index}.png" for index in reversed(range(12))]
    write_images(tmp_path, names)
    path = write_csv(tmp_path / "a.csv", id=range(12), scan=names, label=LABELS)
    assert read_parts(path)["train"].names == names


@pytest.mark.parametrize(
    ("images", "table"),
    [
        ("{split}", "{split}/metadata.csv"),
        ("{split}", "{split}.csv"),
        ("{split}_images", "{split}Labels.csv"),
        ("pets/{split}/{split}", "pets/annotations/{split}.csv"),
    ],
)
def test_flat_split_directories_are_labelled_by_their_tables(tmp_path, images, table):
    expected = {"train": LABELS, "test": LABELS[2::-1]}
    for split, labels in expected.items():
        write_images(tmp_path / images.format(split=split), NAMES[: len(labels)])
        write_csv(tmp_path / table.format(split=split), id=NAMES[: len(labels)], label=labels)
    write_csv(tmp_path / "sample_submission.csv", id=NAMES[:3], label="cat")
    (tmp_path / "README.txt").write_text('Image, "pets\n')
    assert read_labels(tmp_path) == expected
    for split, part in read_parts(tmp_path).items():
        assert {Path(item).parent for item in part.items()} == {
            tmp_path / images.format(split=split)
        }


@pytest.mark.parametrize(
    "directories", [("train", "test"), ("Training", "val"), ("seg_train", "seg_test")]
)
def test_flat_split_directories_without_a_table_are_refused(tmp_path, directories):
    for directory in directories:
        write_images(tmp_path / directory)
    with pytest.raises(InputError, match="name splits, so they are not classes"):
        read_parts(tmp_path)


@pytest.mark.parametrize(
    ("directories", "sizes"),
    [
        (("part_1", "part_2"), {"train": 12}),
        (("north", "south"), {"train": 12}),
        (("train", "test"), {"train": 6, "test": 6}),
    ],
)
def test_one_table_labels_the_images_of_several_directories(tmp_path, directories, sizes):
    write_images(tmp_path / directories[0], NAMES[:6])
    write_images(tmp_path / directories[1], NAMES[6:])
    write_csv(tmp_path / "labels.csv", file=NAMES, label=LABELS)
    assert read_labels(tmp_path) == {split: LABELS[:size] for split, size in sizes.items()}


@pytest.mark.parametrize("column", [{"label": LABELS[::-1]}, {"photographer": list("ab" * 6)}])
def test_class_directories_are_preferred_to_a_table_beside_them(tmp_path, column):
    paths = [f"{label}/{name}" for label, name in zip(LABELS, NAMES, strict=True)]
    write_images(tmp_path, paths)
    write_csv(tmp_path / "a.csv", file=paths, **column)
    assert read_labels(tmp_path) == {"train": sorted(LABELS)}
    ((heading, values),) = column.items()
    assert read_labels(tmp_path, label_column=heading) == {"train": values}


def test_nested_archive_directories_are_not_classes(tmp_path):
    for split in ("seg_train", "seg_test"):
        write_images(tmp_path / "archive" / split / split, ["cat/1.png", "dog/1.png"])
    assert read_labels(tmp_path) == {"train": ["cat", "dog"], "test": ["cat", "dog"]}


def test_two_tables_for_one_split_are_refused(tmp_path):
    write_images(tmp_path / "images")
    for name in ("clean.csv", "noisy.csv"):
        write_csv(tmp_path / name, file=NAMES, label=LABELS)
    with pytest.raises(InputError, match=r"clean\.csv and noisy\.csv; set data\.source"):
        read_parts(tmp_path)
