import pytest

from tests.data.samples import (
    NOISE,
    get_assignments,
    get_notices,
    make_images,
    prepare_source,
    write_npz,
)
from tuner.data.corrections import read_corrections
from tuner.data.dataset import SPLITS, Dataset
from tuner.errors import InputError
from tuner.report.text import format_csv

NAMES = ["cat/a.png", "dog/b, c.png", "=x.png", "'-y.png", "'z.png"]
CLASSES = ["cat", "dog", "-1", "'=a", "NA"]
TEXT = 'file,label\ncat/a.png,dog\n"dog/b, c.png",\n'


def read_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return read_corrections(tmp_path / "a.csv", NAMES, CLASSES, ["Not sure"])[0]


def test_read_corrections_inverts_format_csv(tmp_path):
    expected = dict(zip(NAMES, CLASSES, strict=True))
    assert read_text(tmp_path, format_csv(["file", "label"], expected.items())) == expected
    assert read_text(tmp_path, "file,label\n") == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.removeprefix("file,label\n"),
        "Review\n\nLabel;File\r\nDog ;Cat\\A.png\r\n;\r\nnot sure;dog/b, c.png\r\n",
        "file,label\ncat/a.png,cat\ndeleted.png,cat\n" + TEXT,
    ],
)
def test_read_corrections_is_independent_of_formatting(tmp_path, text, encoding):
    assert read_text(tmp_path, text, encoding) == {"cat/a.png": "dog", "dog/b, c.png": ""}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\ncat/a.png,dgo\n", "line 2: 'dgo' is not a class; did you mean dog"),
        ("file,label\nother.png,dog\n", "names no sample: 'other.png'"),
        ("file,given,suggested\ncat/a.png,cat,dog\n", "rename suggested to label"),
        ("", "no header"),
    ],
)
def test_read_corrections_rejects_invalid_table(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text)


@pytest.mark.parametrize("noise", [None, NOISE])
def test_prepare_dataset_applies_and_reverts_corrections_in_every_split(tmp_path, noise):
    source, path = write_npz(tmp_path / "a.npz", *make_images(60)), tmp_path / "reviewed.csv"
    first = prepare_source(tmp_path, source, noise)
    expected, rows = get_assignments(first, first.names), []
    for split in SPLITS:
        names = [
            name for name, value in expected.items() if value[0] == split and value[1] != "owl"
        ]
        rows += [(names[0], "owl"), (names[1], "")]
        expected[names[0]] = (split, "owl")
        del expected[names[1]]
    path.write_text(format_csv(["file", "label"], rows))

    second = prepare_source(tmp_path, source, noise, previous=first, corrections=path)

    assert get_assignments(second, second.names) == expected
    assert "sets 3 labels and removes 3 samples" in get_notices(second)
    second.save(tmp_path / "dataset.npz")
    second = Dataset.load(tmp_path / "dataset.npz")
    assert second.corrections == dict(rows)
    for previous in (None, second):
        again = prepare_source(tmp_path, source, noise, previous=previous, corrections=path)
        assert again.digest == second.digest
    assert prepare_source(tmp_path, source, noise, previous=second).digest == first.digest


def test_prepare_dataset_rejects_correction_of_shifted_array_index(tmp_path):
    images, labels = make_images(60)
    (path := tmp_path / "reviewed.csv").write_text("file,label\nx_train[5],cat\n")
    first = prepare_source(tmp_path, write_npz(tmp_path / "a.npz", images, labels))
    source = write_npz(tmp_path / "a.npz", images[1:], labels[1:])
    with pytest.raises(InputError, match=r"x_train\[5\], but that sample is now x_train\[4\]"):
        prepare_source(tmp_path, source, previous=first, corrections=path)
