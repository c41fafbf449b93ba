import csv
import io

import pytest

import tuner
from tests.studies import TINY, patch_executor, run_in_process, sweep_in_process
from tuner.analysis import sweep as sweep_results
from tuner.report import sweep
from tuner.store.database import Database


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    result = run_in_process(TINY, home)
    return home, result, sweep_in_process("tiny", home, [0.6, 0], 2)


def test_sweep_tests_the_winner_at_every_rate(swept):
    _, result, results = swept
    alpha = {item.rate: item for item in results if item.family == "alpha"}
    assert [item.params for item in alpha.values()] == [result.families[0].params] * 2
    assert alpha[0].ours.n == 2
    assert alpha[0].ours.mean > alpha[0.6].ours.mean + 5


def test_finished_sweep_trains_nothing_and_is_unlisted(swept):
    home, _, results = swept
    with patch_executor(lambda *_: pytest.fail("it trained")):
        assert tuner.sweep("tiny", [0, 0.6], 2, home=home) == results
    assert sweep_results.load_sweep_results(Database(home=home), "tiny") == results
    assert tuner.names(home=home) == ["tiny"]


def test_sweep_with_retune_searches_at_each_rate(swept):
    home = swept[0]
    sweep_in_process("tiny", home, [0.2], 1, retune=True)
    rows = csv.DictReader(io.StringIO(tuner.export("tiny/retune/0.2", "csv", home=home)))
    assert sum(row["loss"] == "alpha" and row["stage"] == "broad" for row in rows) == 3


def test_render_sweep_contains_results_in_every_format(swept):
    results = swept[2]
    measured = results[0].ours
    assert f"| ce |  | {measured} |" in sweep.render_sweep(results, "markdown")
    assert rf"{measured.mean:.1f} $\pm$ {measured.std:.1f}" in sweep.render_sweep(results, "latex")
    assert (
        float(next(csv.DictReader(io.StringIO(sweep.render_sweep(results, "csv"))))["mean"])
        == measured.mean
    )


def test_sweep_rejects_rate_in_percent(swept):
    with pytest.raises(tuner.InputError, match=r"noise.rate is 40.*fraction"):
        tuner.sweep("tiny", [40], home=swept[0])
