import re

import pytest

from tests.data.samples import (
    get_notices,
    make_images,
    prepare_source,
    write_class_directories,
    write_table,
)
from tuner.errors import InputError

VARIANTS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "windows": lambda text: text.replace("/", "\\").replace("\n", "\r\n"),
    "windows case": lambda text: text.replace("cat/", "Cat/").replace(".png", ".PNG"),
    "another machine": lambda text: re.sub(r"\n(?=.)", r"\nC:\\Users\\me\\", text),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,\n\n"),
    "title": lambda text: "Pets; spring, 2024\n\n" + text,
    "title with a heading's name": lambda text: "File,pets.csv\n" + text,
    "no extensions": lambda text: text.replace(".png", ""),
    "other headings": lambda text: text.replace("file,label", "Image ID,Breed"),
    "quotes and spaces": lambda text: re.sub(r"(.+),(.+)", r'"\1", "\2" ', text),
    "index column": lambda text: re.sub(r"\n(?=.)", "\n0,", "," + text),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "label case": lambda text: text.replace(",cat", ",Cat ", 1),
    "no header": lambda text: text.partition("\n")[2],
    "no header, title": lambda text: "Pets\n" + text.partition("\n")[2],
    "no header, list": lambda text: text.partition("\n")[2].replace(",", " "),
    "other headings, unknown": lambda text: text.replace("file,label", "Bild,Tier"),
    "fname": lambda text: text.replace("file", "fname"),
    "declared delimiter": lambda text: "sep=;\n" + text.replace(",", ";"),
    "repeated header": lambda text: text + "file,label\n",
    "unlabelled by #N/A": lambda text: text + "other.png,#N/A\n",
    "unlabelled total": lambda text: text + "Total,12\n",
    "unlabelled row": lambda text: text + "other.png,\n",
}
INVALID_VARIANTS = {
    r"'cat/9.png' \(line 2\).*data.root": lambda text: text.replace("000", "9"),
    "line 2 has more cells": lambda text: text.replace(",cat", ",cat, tabby", 1),
    "line 2: .*quote": lambda text: text.replace(",cat", ',"cat', 1),
    "two columns named label": lambda text: text.replace("label", "label,label"),
    "line 2: split is ''": lambda text: text.replace("label", "label,split"),
    "no row with a file and a label": lambda text: "file,label\n",
}


@pytest.fixture
def table(tmp_path):
    images, labels = make_images(12, classes=("cat", "NA", "007"))
    names = write_class_directories(tmp_path, images, labels)
    return write_table(tmp_path / "a.csv", "file,label", names, labels)


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_table_is_independent_of_formatting(tmp_path, table, variant):
    expected = prepare_source(tmp_path, table)
    table.write_bytes(VARIANTS[variant](table.read_text()).encode())
    actual = prepare_source(tmp_path, table)
    assert (actual.digest, actual.classes) == (expected.digest, ["007", "cat", "NA"])
    variants_with_notice = (
        "no header",
        "title",
        "other headings",
        "quotes",
        "another machine",
        "label case",
        "unlabelled",
    )
    assert (actual.notices != expected.notices) == variant.startswith(variants_with_notice)


@pytest.mark.parametrize("message", INVALID_VARIANTS)
def test_read_table_rejects_invalid_table(tmp_path, table, message):
    table.write_text(INVALID_VARIANTS[message](table.read_text()))
    with pytest.raises(InputError, match=message):
        prepare_source(tmp_path, table)


def test_read_table_rejects_binary_content(tmp_path, table):
    table.write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match="save it as CSV UTF-8"):
        prepare_source(tmp_path, table)


def test_read_table_rejects_ambiguous_id(tmp_path, table):
    (tmp_path / "cat/000.jpg").touch()
    table.write_text(table.read_text().replace(".png", ""))
    with pytest.raises(InputError, match=r"could be 000\.jpg or 000\.png"):
        prepare_source(tmp_path, table)


def test_read_table_uses_configured_columns_and_root(tmp_path):
    images, labels = make_images(12)
    names = write_class_directories(tmp_path / "images", images, labels)
    table = write_table(tmp_path / "a.csv", "shot,label,class", names, "xy" * 6, labels)
    keys = {"root": tmp_path / "images", "file_column": "shot"}
    assert prepare_source(tmp_path, table, label_column="class", **keys).classes == [
        "cat",
        "dog",
        "owl",
    ]
    assert "Labels come from the column label" in get_notices(
        prepare_source(tmp_path, table, **keys)
    )
    for key in ("label_column", "group"):
        with pytest.raises(InputError, match=f"data.{key} is clas,.*did you mean class"):
            prepare_source(tmp_path, table, **keys, **{key: "clas"})


def test_read_table_merges_spellings_of_group(tmp_path):
    images, labels = make_images(40, classes="ab")
    names = write_class_directories(tmp_path, images, labels)
    groups = [f"p{index // 4}" for index in range(40)]
    mixed_case = [group.upper() if index % 3 else group for index, group in enumerate(groups)]
    expected, actual = (
        prepare_source(
            tmp_path,
            write_table(tmp_path / "a.csv", "file,label,who", names, labels, column),
            group="who",
        )
        for column in (groups, mixed_case)
    )
    assert actual.digest == expected.digest
    assert "'P0' as 'p0'" in get_notices(actual)


def test_read_table_never_infers_group_column_as_labels(tmp_path, table):
    table.write_text(table.read_text().replace("label", "patient"))
    with pytest.raises(InputError, match="no header that names its files and labels"):
        prepare_source(tmp_path, table, group="patient")
