import pytest

from tuner.data.classes import encode_labels
from tuner.data.sources.base import Source, SourceSplit, make_item_names
from tuner.errors import InputError


def encode_splits(**labels):
    parts = {
        split: SourceSplit.from_files(make_item_names(split, len(texts)), texts, [])
        for split, texts in labels.items()
    }
    return encode_labels(Source(parts), "mine")


def test_encode_labels_sorts_text_naturally():
    classes = encode_splits(train=["NA", "10", "007", "7", "b2", "b10", "2", "null"])
    assert classes.names == ["2", "007", "7", "10", "b2", "b10", "NA", "null"]


def test_encode_labels_reports_similar_names():
    (line,) = encode_splits(train=["007", "7", "-7", "cat", "cat.", "+", "="]).notices
    assert line.endswith("stay separate classes (2): '007' and '7', 'cat' and 'cat.'")


def test_encode_labels_merges_spellings_with_notice():
    classes = encode_splits(train=["Cat ", "cat", "cat", "caf\u00e9"], test=["cafe\u0301"])
    assert (classes.names, classes.labels.tolist()) == (["caf\u00e9", "cat"], [1, 1, 1, 0, 0])
    assert "'Cat ' as 'cat'" in classes.notices[0]


def test_encode_labels_keeps_case_of_single_letters():
    assert encode_splits(train=["a", "A"]).names == ["A", "a"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"train": ["cat", "CAT"]}, "have 1 different"),
        ({"train": list(map(str, range(1001)))}, "give 2 to 1,000 classes"),
        ({"train": ["cat", "dog"], "test": ["dogs"]}, r"test\[0\].*'dogs'.*did you mean dog"),
    ],
)
def test_encode_labels_rejects_invalid_labels(labels, message):
    with pytest.raises(InputError, match=message):
        encode_splits(**labels)
