"""The keys that choose what is tuned and what trains: search.tune, the methods and trainable."""

import pytest

import tuner
from tuner.spec.loader import iter_path_fields, load_study
from tuner.spec.schema import Study, TunedRange

DIGITS = "data: {source: digits}\n"
TRAINABLE = "trainable: train.py:train\n"


@pytest.fixture
def load_text(tmp_path):
    (tmp_path / "train.py").touch()

    def load(text):
        (tmp_path / "study.yaml").write_text(text)
        return load_study(tmp_path / "study.yaml")

    return load


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ("lr", "search.tune is 'lr'; give auto, a list"),
        ("true", "search.tune is True; give auto"),
        ("[weight_decy]", r"weight_decy, which is not a training key; did you mean weight_decay\?"),
        ("[{lr: [1, 2]}]", "is not a setting's name"),
        ("{lr: 0.1}", "lr is 0.1; give a list"),
        ("{lr: []}", r"lr is \[\]; give a list"),
        ("{lr: [0.1, 1e-1]}", "lr holds 0.1 twice"),
        ("{lr: [.nan]}", "lr holds nan; give finite"),
        ("{lr: [[1, 2]]}", r"lr holds \[1, 2\]"),
        ("{lr: [0.1, -1]}", "search.tune.lr holds -1; give a positive number"),
        ("{lr: {bound: [1, 2]}}", r"lr.bound is not a key; did you mean bounds\?"),
        ("{lr: {scale: log}}", "lr.bounds is missing; give two numbers"),
        ("{lr: {bounds: [1]}}", r"lr.bounds is \[1\]; give two numbers"),
        ("{lr: {bounds: [2, 1]}}", "give the lower one first"),
        ("{lr: {bounds: [1, 2], scale: lg}}", "lr.scale is 'lg'; give linear, log"),
        ("{lr: {bounds: [1, 2], grid: [3]}}", "lr is 3; give a value from 1 to 2"),
        ("{weight_decay: {bounds: [0, 1], scale: log}}", "give bounds above 0"),
        ("{ema_decay: {bounds: [0.9, 1]}}", "ema_decay holds 1.0; give 0 .off. or"),
        ("{batch_size: [64.5]}", "batch_size holds 64.5; give a whole number"),
        ("{method: [elr, dividemix]}", "holds 'dividemix'; give standard, elr, relabel"),
        ("{nesterov: {bounds: [0, 1]}}", r"give \[true, false\]"),
        ("[model]", "needs a list of models"),
        ("{model: [cnn8, cnn9]}", r"search.tune.model holds cnn9; did you mean cnn8\?"),
        ("{model: [gone.py:build]}", "gone.py:build, which does not exist"),
        ("{pretrained: [true, false]}", "no pretrained weights"),
    ],
)
def test_invalid_tune_is_refused(load_text, tune, message):
    with pytest.raises(tuner.InputError, match=f"study.yaml.*{message}"):
        load_text(DIGITS + f"search: {{tune: {tune}}}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DIGITS + "training: {l1_penalty: -1}", "l1_penalty is -1; give auto, or 0 or more"),
        (DIGITS + "training: {ema_decay: true}", "ema_decay is True; give 0"),
        (DIGITS + "resources: {gpus_per_trial: 0.5}", "applies only to a trainable"),
        ("data: {source: digits, corrections: gone.csv}", "data.corrections is .*does not exist"),
        (DIGITS + TRAINABLE, "data cannot be combined with trainable"),
        ("trainable: train.py", "trainable is 'train.py'; give a function"),
        ("trainable: gone.py:train", "gone.py:train, which does not exist"),
        (TRAINABLE + "search: {tune: [lr]}", "search.tune.lr has no values"),
        (TRAINABLE + "resources: {gpus_per_trial: 1.5}", "is 1.5; give a fraction of one GPU"),
    ],
)
def test_invalid_key_is_refused(load_text, text, message):
    with pytest.raises(tuner.InputError, match=f"study.yaml.*{message}"):
        load_text(text)


def test_tune_values_take_the_types_of_their_keys(load_text):
    tune = "{lr: [1e-3, 1], epochs: {bounds: [2, 8]}, nesterov: [true, false], momentum: }"
    study = load_text(DIGITS + f"search: {{tune: {tune}}}")
    settings = study.search.tuned_settings
    assert repr([settings["lr"], settings["nesterov"]]) == "[[0.001, 1.0], [True, False]]"
    assert settings["epochs"] == TunedRange(bounds=(2, 8), integer=True)
    assert study.search.tuned_names == ("lr", "epochs", "nesterov", "momentum")
    assert load_study(study.model_dump(mode="json")) == load_study(study) == study


def test_explicit_auto_is_resolved_as_a_default(load_text):
    study = load_text(DIGITS + "search: {tune: auto}")
    resolved = study.with_defaults({"search.tune": {"lr": TunedRange(bounds=(0.01, 0.1))}})
    assert (study.search.tuned_names, resolved.search.tuned_names) == ((), ("lr",))
    assert "search.tune" not in resolved.get_explicit_keys()


def test_tuned_models_are_resolved_and_the_first_is_the_default(load_text, tmp_path):
    study = load_text(DIGITS + "search: {tune: {model: [cnn8, train.py:build]}}")
    paths = [container[key] for _, container, key in iter_path_fields(study.model_dump())]
    assert (study.model, paths) == ("cnn8", [f"{tmp_path}/train.py:build"])


def test_trainable_study_serializes_without_placeholders(load_text, tmp_path):
    study = load_text(TRAINABLE + "search: {tune: {rate: [1e-3, 0.1], head: [linear, mlp]}}")
    document = study.model_dump(mode="json")
    assert study.trainable == f"{tmp_path}/train.py:train"
    assert study.search.tune == {"rate": [0.001, 0.1], "head": ["linear", "mlp"]}
    assert not {"data", "model", "training"} & document.keys()
    assert load_study(document) == load_study(study) == study.with_defaults({}) == study


def test_feature_defaults_keep_explicit_keys():
    study = Study(data={"source": "x.npz"}, training={"epochs": 7}).with_feature_defaults()
    assert (study.model, study.training.epochs, study.training.augment) == ("linear", 7, "none")
    assert study.get_explicit_keys() == ["data.source", "training.epochs"]
    assert Study(data={"source": "x.npz"}, model="mlp").with_feature_defaults().model == "mlp"


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("timm/vit_small_patch14_dinov2.lvd142m", (1e-5, "fitted")),
        ("timm/resnet18", (3e-4, "random")),
    ],
)
def test_fine_tuning_defaults_depend_on_backbone(model, expected):
    training = Study(data={"source": "cifar10"}, model=model).training
    assert (training.lr, training.head_init) == expected
