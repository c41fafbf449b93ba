import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_digits

import tuner
from tests.report.studies import list_codes, load_snapshot, set_results
from tests.studies import TINY, run_in_process
from tuner.analysis import results
from tuner.analysis.comparison import compare_studies
from tuner.report import console, export, html
from tuner.report.dashboard.studies import format_note
from tuner.report.figures.context import FigureContext


def test_outputs_with_one_seed_have_no_interval_or_verdict(tmp_path):
    search = TINY["search"] | {"confirm_seeds": 1}
    run_in_process(TINY | {"search": search}, tmp_path)
    snapshot = set_results(load_snapshot(tmp_path), 2, [0.9], [0.4])
    result = results.summarize_study(snapshot)
    gain = result.to_dict()["gain"]
    assert (gain["low"], gain["high"], gain["verdict"]) == (None, None, None)
    page = html.render_report(FigureContext(snapshot, "finished", [])).partition("</main>")[0]
    for output in (console.render_result(result), page, format_note(result, [], [])):
        assert "one seed" in output
        assert "better" not in output.partition("</style>")[2 if output is page else 0]
        assert "interval over" not in output


def test_format_headline_with_negative_gain_keeps_the_winner(snapshot):
    result = results.summarize_study(set_results(snapshot, 2, [0.79] * 3, [0.8] * 3))
    assert (result.best.family, result.best.params) == ("alpha", {"alpha": 2})
    assert console.format_headline(result)[0].startswith("No gain over cross-entropy")
    for output in (console.render_result(result), format_note(result, [], [])):
        assert "Train with" not in output and "make_loss" not in output


@pytest.mark.parametrize(("alpha", "expected"), [(2, []), (4, ["on_bound"])])
def test_winner_on_bound_is_reported(snapshot, alpha, expected):
    snapshot = set_results(snapshot, alpha, [0.9] * 3, [0.8] * 3)
    result = results.summarize_study(snapshot)
    assert (list_codes(result), result.to_dict()["format"]) == (expected, 1)
    for output in (
        console.render_result(result),
        console.render_status(results.build_status(snapshot, "finished")),
    ):
        assert ("alpha = 4 is on its upper bound" in output) == bool(expected)


def test_outputs_at_chance_have_no_recommendation_noise_rate_or_label_issues(tmp_path):
    images = np.uint8(load_digits().images[:900] * 15)
    random_labels = np.random.default_rng(0).integers(0, 4, len(images))
    np.savez(tmp_path / "random.npz", x_train=images, y_train=random_labels)
    data = {"source": str(tmp_path / "random.npz")}
    result = run_in_process(TINY | {"data": data, "noise": None, "model": "mlp"}, tmp_path)
    assert list_codes(result) == ["at_chance"]
    assert json.loads(tuner.export("tiny", "json", home=tmp_path))["noise"]["estimate"] is None
    assert tuner.labels("tiny", home=tmp_path) == []
    assert tuner.status("tiny", home=tmp_path)["warnings"] == result.warnings
    page = tuner.report_page("tiny", home=tmp_path).partition("</main>")[0]
    for output in (console.render_result(result), page, format_note(result, [], [])):
        assert "No recommendation" in output
        for claim in ("Train with", "make_loss", "Estimated", "About as good", "Label review"):
            assert claim not in output


@pytest.mark.parametrize("has_test_split", [True, False])
def test_noisy_test_labels_are_described_and_listed(tmp_path, has_test_split):
    digits = load_digits(n_class=3)
    images = np.uint8(digits.images * 15)
    arrays = {"x_train": images[:400], "y_train": digits.target[:400]}
    if has_test_split:
        arrays |= {"x_test": images[400:], "y_test": digits.target[400:]}
    np.savez(tmp_path / "digits.npz", **arrays)
    data = {"source": str(tmp_path / "digits.npz"), "test_labels": "noisy"}
    study = TINY | {"data": data, "noise": None, "model": "mlp"}
    result = run_in_process(
        study, tmp_path, overrides=["training.epochs=8", "training.augment=none"]
    )
    remarks = " ".join(console.format_remarks(result))
    assert ("There is no test set" in remarks) != has_test_split
    assert ("data.test_labels: clean" in remarks) == has_test_split
    header, *rows = csv.reader(
        io.StringIO(export.format_label_issues_csv(tuner.labels("tiny", True, home=tmp_path)))
    )
    assert header == ["file", "given", "suggested", "score", "split"]
    assert sum(row[-1] == "test" for row in rows) == result.provenance["data"]["sizes"]["test"]


def test_terminal_tables_explain_their_columns(snapshot):
    result = results.summarize_study(snapshot)
    output = " ".join(console.render_result(result).split())
    for heading in ("*", "validation", "test", "last epoch", "gain (95%)"):
        assert f"{heading}: " in output
    assert "* leads so far" in console.render_status(results.build_status(snapshot, "finished"))


@pytest.mark.parametrize("family", ["alpha", "nce_rce", "moments", "mine"])
def test_format_code_runs_and_uses_the_headline_parameters(home, family):
    result = tuner.result("rich", home=home)
    best = next(item for item in result.families if item.family == family)
    code = console.format_code(replace(result, best=best, gain=None))
    exec(code, namespace := {})
    assert repr(namespace["loss"]) == repr(
        tuner.make_loss(best.source or best.loss, **best.loss_args)
    )
    assert all(name in code for name in best.params)


def test_render_comparison_states_the_samples_and_verdict(snapshot):
    output = " ".join(console.render_comparison(compare_studies([snapshot, snapshot])).split())
    assert "on the 360 test samples that all share" in output
    assert "tiny@1 against tiny@1: no clear gain, +0.0" in output


def test_result_displays_as_escaped_table_in_a_notebook(home):
    fragment = tuner.result("rich", home=home)._repr_html_()
    assert "<td>nce_rce" in fragment and "&lt;i&gt;" in fragment and "<i>" not in fragment
