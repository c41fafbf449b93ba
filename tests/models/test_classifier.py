from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision import models

from tests.studies import create_digits_pipeline
from tuner.models import export, factory
from tuner.models.classifier import Classifier, ModelMetadata, load_model
from tuner.models.factory import build_model


def create_classifier(channel_count):
    metadata = ModelMetadata(
        "mlp", ["a", "b"], [8, 8, channel_count], *[[0.5] * channel_count] * 2, {}
    )
    return Classifier(metadata, build_model("mlp", 2, (channel_count, 8, 8))).eval()


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    ("shape", "expected_count"),
    [((20, 30, 3), 1), ((20, 30), 1), ((8, 8, 1), 1), ((5, 20, 30), 5), ((5, 20, 30, 3), 5)],
)
def test_predict_returns_one_prediction_per_image(channel_count, shape, expected_count):
    predictions = create_classifier(channel_count).predict(np.zeros(shape, np.uint8))
    assert len(predictions) == expected_count


def test_probabilities_accepts_an_output_with_logits():
    model, image = create_classifier(1), np.zeros((8, 8), np.uint8)
    expected = model.probabilities([image])
    model.network.register_forward_hook(lambda _, __, output: SimpleNamespace(logits=output))
    assert torch.equal(model.probabilities([image]), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_load_model_restores_a_pretrained_architecture(tmp_path, monkeypatch, name):
    local_weights = models.get_model(name, init_weights=False).state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: local_weights)
    model = f"torchvision/{name}"
    network = build_model(model, 2, (3, 80, 80), pretrained=True).eval()
    arguments = factory.get_constructor_arguments(model, pretrained=True)
    metadata = ModelMetadata(
        model, ["a", "b"], [80, 80, 3], *factory.IMAGENET, {}, arguments=arguments
    )
    export.write_model_metadata(
        tmp_path, export.write_model_files(tmp_path, metadata, network.state_dict())
    )
    monkeypatch.undo()
    loaded, inputs = load_model(tmp_path), torch.ones(1, 3, 80, 80)
    assert loaded.network.transform_input
    assert torch.equal(loaded(inputs), network(inputs))


@pytest.mark.parametrize(
    ("normalization", "expected_mean"), [("weights", [0.5] * 3), ("imagenet", factory.IMAGENET[0])]
)
def test_bench_normalizes_like_the_pretrained_weights(tmp_path, normalization, expected_mean):
    training = {"torchvision_normalization": normalization}
    bench = create_digits_pipeline(
        tmp_path, model="torchvision/efficientnet_v2_l", training=training
    )
    assert bench.normalizer.mean == expected_mean


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("torchvision/efficientnet_v2_l", "bicubic"),
        ("torchvision/resnet18", "bilinear"),
        ("timm/resnet18.tv_in1k", "bilinear"),
        ("timm/resnet18.a1_in1k", "bicubic"),
    ],
)
def test_get_interpolation_returns_the_pretraining_filter(model, expected):
    assert factory.get_interpolation(model) == expected
