import json

import pytest

import tuner
from tuner.analysis.sweep import _load_published_rows
from tuner.driver import families
from tuner.losses.parameters import convert_to_loss_args
from tuner.spec import presets
from tuner.spec.loader import load_study

SOURCE = "data: {source: digits}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SOURCE + "trainig: {epochs: 3}", r"trainig .*is not a key; did you mean training\?"),
        (SOURCE + "training: {epoch: 3}", r"training.epoch \(set to 3\) .*did you mean epochs"),
        (
            SOURCE + "noise: {rate: 40}",
            "noise.rate is 40; give a fraction from 0 to 1, such as 0.4",
        ),
        (SOURCE + "noise: {rate: 40%}", "noise.rate is '40%'; give a fraction"),
        (SOURCE + "noise: {rate: .nan}", "noise.rate is nan"),
        (SOURCE + "noise: {rate: yes}", "noise.rate is True"),
        (SOURCE + "noise: {kind: symetric, rate: 0.1}", "did you mean symmetric"),
        (SOURCE + "noise: {kind: symmetric}", "needs noise.rate"),
        (SOURCE + "noise: 0.4", "noise is 0.4; give a mapping"),
        (SOURCE + "losses: [alpah]", r"losses holds alpah; did you mean alpha\?"),
        (SOURCE + "losses: alpha", "losses is 'alpha'; give a list"),
        (SOURCE + "losses: [alpha, alpha]", "two families called alpha"),
        (SOURCE + "losses: [{name: alpha, gird: {}}]", r"losses\[0\].gird .*did you mean grid"),
        (SOURCE + "losses: [{name: alpha, grid: {alpha: [x]}}]", r"losses\[0\].grid holds 'x'"),
        (SOURCE + "losses: [gone.py:family]", "gone.py:family, which does not exist"),
        (SOURCE + "model: cnn9", "model is cnn9; did you mean cnn8"),
        (SOURCE + "training: {frozen: true}", "no pretrained weights"),
        (SOURCE + "name: ../up", "name is '../up'"),
        (SOURCE + "search: {max_trials: 2}", "max_trials is 2; give 4 or more"),
        (SOURCE + "search: {max_time: soon}", "such as 30m"),
        (SOURCE + "seed: 1\nseed: 2", "line 3: not valid YAML: seed is given twice"),
        (SOURCE + "1: 2", "is not a key"),
        ("data:\n\tsource: digits", "line 2.*indent with spaces"),
        ("data: {source: photos}", "data.source is .*photos, which does not exist"),
        ("data: digits", "data is 'digits'; give a mapping"),
        ("name: x", "data is missing"),
        ("", "holds no keys"),
    ],
)
def test_load_study_error_names_file_key_value_and_fix(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(tuner.InputError, match=f"study.yaml.*{message}"):
        load_study(tmp_path / "study.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_study_reads_windows_encodings(tmp_path, encoding):
    text = "# café\r\ndata:\r\n  source: digits\r\ntraining:\r\n  lr: 1e-3\r\nsearch:\r\n"
    (tmp_path / "my study.yaml").write_bytes(text.encode(encoding))
    clean = {"name": "my-study", "data": {"source": "digits"}, "training": {"lr": 0.001}}
    assert load_study(tmp_path / "my study.yaml") == load_study(clean)


def test_paths_are_relative_to_file_and_overrides_to_working_directory(tmp_path, monkeypatch):
    (tmp_path / "project/photos").mkdir(parents=True)
    (tmp_path / "checked").mkdir()
    (tmp_path / "project/study.yaml").write_text("data: {source: photos/}")
    monkeypatch.chdir(tmp_path)
    data = load_study("project/study.yaml", ["data.validation=checked"]).data
    assert (data.source, data.validation) == (f"{tmp_path}/project/photos", f"{tmp_path}/checked")


def test_overrides_set_nested_and_absent_keys():
    study = load_study(
        "quickstart", ["noise.rate=0.2", "losses=[gce]", "search.max_time=2h", "name=7"]
    )
    assert (study.name, study.noise.rate, study.search.max_time) == ("7", 0.2, 7200)
    assert [loss.name for loss in study.losses] == ["gce"]


@pytest.mark.parametrize("name", presets.list_names())
def test_preset_round_trips_through_model_dump(name):
    study = load_study(name)
    assert study.name == name and presets.read_description(name).endswith(".")
    assert load_study(study.model_dump(mode="json")) == load_study(study) == study


@pytest.mark.parametrize(
    "name", [name for name in presets.list_names() if name.startswith("paper")]
)
def test_paper_presets_match_published_settings(name):
    study = load_study(name)
    table = (study.sweep.published, study.data.source, name.rpartition("-")[2])
    cells = [
        row for row in _load_published_rows() if (row["table"], row["data"], row["noise"]) == table
    ]
    resolved = families.resolve_families(study, 10).values()
    preset_losses = [(f.loss, convert_to_loss_args(f.loss, f.space.default)) for f in resolved]
    assert len(cells) == len(preset_losses) * len(study.sweep.rates)
    for cell in cells:
        assert (cell["loss"], json.loads(cell["params"])) in preset_losses
        assert float(cell["rate"]) in study.sweep.rates
