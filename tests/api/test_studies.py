import csv
import io
import json

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import tuner
from tests.studies import TINY, patch_executor, run_in_process

USER_LOSS = """
import tuner
from torch.nn.functional import cross_entropy
def compute_smoothed_loss(logits, labels, amount):
    return cross_entropy(logits, labels) - amount * logits.log_softmax(1).mean()
smoothing = tuner.Family(compute_smoothed_loss, (tuner.Axis("amount", (0.1, 0.5), (0.1, 0.5)),))
"""


def read_trials(home, name="tiny"):
    return list(csv.DictReader(io.StringIO(tuner.export(name, "csv", home=home))))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    return home, run_in_process(TINY, home)


def test_export_has_the_documented_keys(finished):
    export = json.loads(tuner.export("tiny", home=finished[0]))
    assert (export["study"], export["state"], export["baseline"]["loss"]) == (
        "tiny",
        "finished",
        "ce",
    )
    assert [family["loss"] for family in export["families"]] == ["alpha"]
    for entry in (export["best"], export["baseline"]):
        assert {"loss", "params", "loss_args"} <= entry.keys()
        assert entry["validation"].keys() == entry["test"].keys() == {"mean", "std", "n"}
    gain = export["gain"]
    assert gain["mean"] == pytest.approx(
        export["best"]["test"]["mean"] - export["baseline"]["test"]["mean"]
    )
    assert gain["low"] <= gain["mean"] <= gain["high"] and gain["labels"] == "clean"
    assert tuner.Study(**export["spec"]).training.epochs == 3
    assert export["provenance"]["versions"]["torch"] in torch.__version__
    assert export["noise"]["realised_rate"] == pytest.approx(0.4, abs=0.02)


def test_only_confirm_trials_have_test_scores_and_fresh_seeds(finished):
    for row in read_trials(finished[0]):
        assert (row["stage"] == "confirm") == (row["test"] != "") == (row["seed"] != "0")


@pytest.mark.parametrize("format", ["json", "yaml"])
def test_load_loss_builds_the_exported_winner(finished, tmp_path, format):
    home, result = finished
    (path := tmp_path / f"best.{format}").write_text(tuner.export("tiny", format, home=home))
    loss = tuner.load_loss(path)
    assert (loss.name, loss.args) == (result.best.loss, result.best.loss_args)


def test_load_loss_rejects_a_file_that_is_not_an_export(finished, tmp_path):
    (path := tmp_path / "trials.csv").write_text(tuner.export("tiny", "csv", home=finished[0]))
    with pytest.raises(tuner.InputError, match=r"trials\.csv is not a JSON or YAML export"):
        tuner.load_loss(path)


def test_run_trains_nothing_for_a_finished_study(finished):
    home, result = finished
    with patch_executor(lambda *_: pytest.fail("it trained")):
        assert tuner.run(TINY, home=home).best == result.best


def test_run_refuses_changed_settings_and_lists_them(finished):
    with pytest.raises(tuner.InputError, match=r"noise.rate was 0.4, is 0.2\n.*epochs was 3, is 4"):
        run_in_process(TINY, finished[0], overrides=["training.epochs=4", "noise.rate=0.2"])
    assert tuner.status("tiny", home=finished[0])["state"] == "finished"


def test_pack_size_does_not_change_trials(finished, tmp_path):
    run_in_process(TINY, tmp_path, overrides=["resources.pack_size=1"])
    assert read_trials(tmp_path) == read_trials(finished[0])


def test_run_extends_a_study_and_trains_shared_settings_once(tmp_path):
    run_in_process(TINY, tmp_path)
    before = read_trials(tmp_path)
    gce = {"name": "gce", "grid": {"q": [0.5, 0.75]}, "bounds": {"q": [0.5, 0.75]}}
    extended_study = TINY | {"losses": [*TINY["losses"], gce]}
    result = run_in_process(extended_study, tmp_path, overrides=["search.confirm_seeds=3"])
    after = read_trials(tmp_path)
    assert all(row in after for row in before) and result.baseline.test.n == 3
    keys = {(r["loss"], r["params"]): r["key"] for r in after if r["stage"] == "broad"}
    assert keys["gce", '{"q": 0.5}'] == keys["alpha", '{"alpha": 2.0}']
    assert len(list(tmp_path.glob("studies/*/results/*"))) == len({row["key"] for row in after})


def write_digits(path, scramble=False, test=True):
    digits = load_digits()
    x, y = (digits.images * 15).astype(np.uint8), digits.target
    y_test = np.random.default_rng(0).permutation(y[1400:]) if scramble else y[1400:]
    np.savez(
        path,
        x_train=x[:1400],
        y_train=y[:1400],
        **({"x_test": x[1400:], "y_test": y_test} if test else {}),
    )
    return {"data": {"source": str(path)}, "model": "mlp"}


def test_test_labels_do_not_affect_any_choice(tmp_path):
    wide = {"losses": ["alpha", "moments"], "search": {"confirm_seeds": 2, "extra_seeds": 1}}
    results, choices = [], []
    for scramble in (False, True):
        home = tmp_path / str(scramble)
        results.append(
            run_in_process(TINY | wide | write_digits(tmp_path / "d.npz", scramble), home).best
        )
        masked_columns = dict.fromkeys(("test", "test_last", "key"))
        choices.append([row | masked_columns for row in read_trials(home)])
    assert choices[0] == choices[1]
    assert (results[0].loss, results[0].params) == (results[1].loss, results[1].params)
    assert results[0].test.mean > 60 > 20 > results[1].test.mean


def test_gain_is_marked_noisy_for_a_held_out_test_split(tmp_path):
    result = run_in_process(
        TINY | write_digits(tmp_path / "d.npz", test=False) | {"noise": None}, tmp_path
    )
    assert result.gain.labels == "noisy"


def test_run_retrains_an_edited_loss(tmp_path):
    (file := tmp_path / "mine.py").write_text(USER_LOSS)
    study = TINY | {"losses": [f"{file}:smoothing"]}

    def run_user_family():
        result = run_in_process(study, tmp_path)
        return result, [row for row in read_trials(tmp_path) if row["loss"] == "smoothing"]

    _, first = run_user_family()
    file.write_text(USER_LOSS.replace("- amount", "- 9 * amount"))
    result, second = run_user_family()
    assert not {row["key"] for row in first} & {row["key"] for row in second}
    assert result.families[0].source == f"{file}:smoothing"
    file.write_text(USER_LOSS)
    assert run_user_family()[1] == first


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".mean()", "", "one differentiable number"),
        ("labels) -", "lables) -", "does not run: NameError"),
        ("(0.1, 0.5), (", "(0.1, 5), (", "amount is 5"),
        ("smoothing =", "smothing =", "did you mean smothing"),
    ],
)
def test_run_refuses_a_broken_loss_before_storing(tmp_path, old, new, message):
    (file := tmp_path / "mine.py").write_text(USER_LOSS.replace(old, new))
    with pytest.raises(tuner.InputError, match=message):
        run_in_process(TINY | {"losses": [f"{file}:smoothing"]}, tmp_path)
    assert tuner.names(home=tmp_path) == []


def test_diverging_family_is_reported_and_does_not_win(tmp_path):
    (file := tmp_path / "mine.py").write_text(USER_LOSS.replace("- amount", "- 1e38 * amount"))
    result = run_in_process(TINY | {"losses": [f"{file}:smoothing"]}, tmp_path)
    assert (result.best.loss, result.families[0].validation) == ("ce", None)
    assert (result.gain.verdict, result.trials["diverged"] > 1) == ("no_clear_gain", True)


@pytest.mark.parametrize("budget", ["search.max_trials=6", "search.max_time=0.001"])
def test_run_confirms_a_winner_when_the_budget_ends_the_search(tmp_path, budget):
    study = TINY | {"losses": ["alpha", "nce_rce"]}
    result = run_in_process(study, tmp_path, overrides=[budget])
    rows = read_trials(tmp_path)
    assert 0 < sum(row["stage"] != "confirm" for row in rows) <= 6
    assert result.best.confirmed and result.best.test.n == 2
    with patch_executor(lambda *_: pytest.fail("it trained")):
        assert tuner.run(study, [budget], home=tmp_path).best == result.best
    assert not run_in_process(study, tmp_path).cut_short
    assert len(read_trials(tmp_path)) > 30


def test_adaptive_search_tunes_lr_for_every_family(tmp_path):
    search = {"strategy": "adaptive", "tune": ["lr"], "confirm_seeds": 1, "extra_seeds": 0}
    result = run_in_process(
        TINY | {"search": search, "training": {"epochs": 2, "lr": 0.002}}, tmp_path
    )
    assert result.baseline.training["lr"] > 0.002 < result.families[0].training["lr"]
    assert result.families[0].loss_args.keys() == {"alpha"}


def test_dry_run_shows_the_plan_and_stores_no_study(tmp_path):
    plan = tuner.dry_run("quickstart", home=tmp_path)
    assert "1,149 training, 288 validation and 360 test" in plan
    assert "k 0.5, 1, 2, 5, 10; c 0.8, 0.9, 0.99, 0.999" in plan
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
