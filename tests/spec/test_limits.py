import pytest

import tuner
from tuner.driver import families
from tuner.spec.loader import load_study

SOURCE = "data: {source: digits}\n"


def make_alias_bomb(template):
    levels = [
        f"a{level}: &a{level} " + template.format(", ".join([f"*a{level - 1}"] * 9))
        for level in range(1, 10)
    ]
    return "\n".join(["a0: &a0 {x: 1}", *levels])


def make_grid(size):
    k = [1 + index / size for index in range(size)]
    c = [0.5 + index / (4 * size) for index in range(size)]
    return f"losses: [{{name: nce_rce, grid: {{k: {k}, c: {c}}}}}]"


OVERSIZED = {
    "aliases": (make_alias_bomb("[{}]"), "over 10,000 keys and values"),
    "merge_keys": (make_alias_bomb("{{<<: [{}]}}"), "over 10,000 keys and values"),
    "recursive_alias": ("name: &a [*a]", "name is"),
    "keys": ("".join(f"k{index}: 1\n" for index in range(100_000)), "over 10,000 keys"),
    "depth": ("name: " + "[" * 30 + "]" * 30, "over 20 levels deep"),
    "parser_depth": ("name: " + "[" * 100_000 + "]" * 100_000, "nesting"),
    "integer": ("seed: " + "9" * 5000, "over 2,000 characters"),
    "date": ("name: 2027-13-45", "line 2.*2027-13-45 is not a valid timestamp"),
    "tag": ("seed: !!bool maybe", "maybe is not a valid bool"),
    "axis": (make_grid(3000), "grid.k has 3,000 values; give at most 1,000"),
    "grid": (make_grid(1000), "1,000,000 points; give at most 10,000"),
    "terms": ("losses: [{name: moments, terms: 100000000}]", "terms is 100000000.*2 to 20"),
    "lambda": ("losses: [{name: moments, fixed: {lambda_100000000: 1}}]", "beyond the last term"),
}


@pytest.mark.parametrize(("text", "message"), OVERSIZED.values(), ids=OVERSIZED)
def test_oversized_study_is_refused(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(SOURCE + text)
    with pytest.raises(tuner.InputError, match=message):
        families.resolve_families(load_study(tmp_path / "study.yaml"), 10)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=2027-13-45", "not valid YAML"),
        ("losses=" + "[" * 30 + "]" * 30, "over 20 levels deep"),
        ("a." * 5000 + "a=1", "over 20 levels deep"),
        ("training=" + make_alias_bomb("[{}]"), "over 10,000 keys and values"),
    ],
    ids=["date", "depth", "key_depth", "aliases"],
)
def test_overrides_have_the_same_limits(override, message):
    with pytest.raises(tuner.InputError, match=message):
        load_study("quickstart", [override])


def test_noise_matrix_has_its_own_limit(tmp_path):
    matrix = [[int(row == column) for column in range(120)] for row in range(120)]
    (tmp_path / "study.yaml").write_text(SOURCE + f"noise: {{kind: matrix, matrix: {matrix}}}")
    assert load_study(tmp_path / "study.yaml").noise.matrix == matrix
