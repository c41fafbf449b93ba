from pathlib import Path

import pytest

from tests.data.samples import write_cifar
from tests.studies import run_in_process, sweep_in_process
from tuner.report import sweep
from tuner.spec import presets
from tuner.spec.loader import load_study

FASHION_MNIST_ROOT = Path("/usr/share/datasets/fashion-mnist")
SMALL_OVERRIDES = ["training.epochs=1", "training.batch_size=16", "search.confirm_seeds=1"]


def make_small_overrides(name, tmp_path):
    """Return overrides that keep a preset's data layout, noise and losses, but train an MLP."""
    source = load_study(name).data.source
    if source.startswith("cifar"):
        write_cifar(tmp_path / "cifar", int(source.removeprefix("cifar")), count_per_class=10)
    elif source == "fashion-mnist" and not FASHION_MNIST_ROOT.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    root = tmp_path / "cifar" if source.startswith("cifar") else FASHION_MNIST_ROOT
    limits = ["data.limit=200", "data.test_limit=10", "search.max_trials=8", "model=mlp"]
    return SMALL_OVERRIDES + limits + ([] if source == "digits" else [f"data.root={root}"])


@pytest.mark.parametrize("name", presets.list_names())
def test_every_preset_runs_at_reduced_size(name, tmp_path):
    result = run_in_process(name, tmp_path, overrides=make_small_overrides(name, tmp_path))
    assert result.state == "finished"
    # The adaptive strategy does not confirm a family that cannot win.
    is_grid = result.spec["search"]["strategy"] == "grid"
    families = result.families if is_grid else [result.best, result.baseline]
    assert is_grid == (name != "quickstart") and all(family.confirmed for family in families)
    assert (result.best.mce is not None) == name.startswith("slides")


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("paper-table1-cifar10-symmetric", "(77.1 ± "),
        ("paper-table2-cifar10-symmetric", "(77.1 ± "),
        ("slides-augmix-cifar10-asymmetric", "(16.77 ± 0.29)"),
    ],
)
def test_a_sweep_of_a_preset_shows_every_published_cell(name, row, tmp_path):
    cells = sweep_in_process(
        name, tmp_path, [0.4], 1, overrides=make_small_overrides(name, tmp_path)
    )
    assert all(cell.ours and cell.published for cell in cells)
    assert row in sweep.render_sweep(cells, "markdown")
