import numpy as np
import pandas as pd
import pytest

from tests.data.samples import get_notices, get_split_sizes, prepare_source, write_npz
from tuner.errors import InputError

FEATURES = np.random.default_rng(0).normal(size=(30, 3)).round(4)
FRAME = pd.DataFrame(FEATURES, columns=["a", "b", "c"]).assign(label=["x", "y", "z"] * 10)
WRITERS = {
    "plain.csv": lambda path: FRAME.to_csv(path, index=False),
    "index.csv": lambda path: FRAME.to_csv(path),
    "german.csv": lambda path: FRAME.to_csv(path, sep=";", decimal=",", index=False),
    "ids.csv": lambda path: FRAME.assign(id=range(70, 100), city="Rome").to_csv(path, index=False),
    "a.parquet": lambda path: FRAME.to_parquet(path),
    "a.xlsx": lambda path: FRAME.to_excel(path, startrow=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_feature_table_matches_npz(tmp_path, name):
    WRITERS[name](tmp_path / name)
    dataset = prepare_source(tmp_path, tmp_path / name)
    expected = prepare_source(tmp_path, write_npz(tmp_path / "a.npz", FEATURES, list(FRAME.label)))
    assert dataset.digest == expected.digest
    assert "Features come from the columns (3): a, b, c" in get_notices(dataset)


def test_read_feature_table_uses_split_column(tmp_path):
    FRAME.assign(split=["train"] * 21 + ["val"] * 6 + ["test"] * 3).to_csv(tmp_path / "a.csv")
    assert get_split_sizes(prepare_source(tmp_path, tmp_path / "a.csv")) == (21, 6, 3)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"b": [1.5, None] * 15}, "line 3: b is ''; expected a finite number"),
        ({"b": ["999", "1,234"] * 15}, "line 3: b is '1,234'"),
        ({"label": FEATURES[:, 0]}, "regression"),
        ({"image": range(30)}, "lists files that are not under"),
    ],
)
def test_read_feature_table_rejects_invalid_columns(tmp_path, columns, message):
    FRAME.assign(**columns).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=message):
        prepare_source(tmp_path, tmp_path / "a.csv")


def test_read_sources_rejects_test_table_with_other_column_order(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv")
    FRAME[["b", "a", "c", "label"]].to_csv(tmp_path / "b.csv")
    with pytest.raises(InputError, match=r"the column b where data\.source has a"):
        prepare_source(tmp_path, tmp_path / "a.csv", test=tmp_path / "b.csv")
