import numpy as np
import pytest
import torch

from tests.training.pipelines import create_pipeline, create_task, iter_updates, write_model
from tuner.training.features import FrozenBackbone
from tuner.training.pack import Pack

FROZEN = {"frozen": True, "epochs": 1, "batch_size": 16}


def create_image_pipeline(directory, rows, **data):
    images = np.random.default_rng(0).integers(256, size=(400, 8, 8), dtype=np.uint8)[rows]
    path = directory / f"{len(images)}.npz"
    np.savez(path, x_train=images, y_train=np.arange(400)[rows] % 3)
    training = FROZEN | {"normalize": "half"}
    data = {"source": str(path)} | data
    return create_pipeline(directory, data=data, model=write_model(directory), training=training)


def get_progress(pipeline, directory):
    updates = iter_updates(pipeline, directory, create_task(pipeline))
    return [update.embedded for update in updates if update.embedded]


def test_extraction_reports_progress_and_embeds_only_new_images(tmp_path):
    first = create_image_pipeline(tmp_path, slice(100, 300))
    progress = get_progress(first, tmp_path / "first")
    assert progress[:3] == [(0, 200), (64, 200), (128, 200)]
    assert progress[-1] == (200, 200)

    second = create_image_pipeline(tmp_path, slice(70, 300))
    assert get_progress(second, tmp_path / "second")[-1] == (30, 30)
    assert get_progress(create_image_pipeline(tmp_path, slice(70, 300)), tmp_path / "third") == []
    expected = second.backbone.compute_features(second.images)
    assert np.array_equal(second.samples.array, expected)


def test_extraction_skips_images_outside_the_splits(tmp_path):
    pipeline = create_image_pipeline(tmp_path, slice(400), limit=100, test_limit=20)
    splits = pipeline.dataset.train, pipeline.dataset.validation, pipeline.dataset.test
    used_count = sum(len(split.indices) for split in splits)
    assert get_progress(pipeline, tmp_path)[-1] == (used_count, used_count)
    assert used_count < 200


def test_other_normalization_does_not_reuse_features(tmp_path):
    pipelines = [
        create_pipeline(tmp_path, training=FROZEN | {"normalize": normalize})
        for normalize in ("half", "data")
    ]
    assert not np.allclose(pipelines[0].samples.array, pipelines[1].samples.array)


@pytest.mark.parametrize(
    ("head_init", "accuracy_range"), [("fitted", (85, 100)), ("random", (0, 30))]
)
def test_fine_tuning_starts_from_the_fitted_head(tmp_path, head_init, accuracy_range):
    training = {"pretrained": True, "head_init": head_init, "normalize": "data"}
    data = {"source": "digits", "image_size": 8}
    pipeline = create_pipeline(tmp_path, data=data, model=write_model(tmp_path), training=training)
    predictions = Pack(pipeline, [create_task(pipeline)]).predict("test")[0].argmax(1).numpy()
    accuracy = 100 * (predictions == pipeline.dataset.test.labels).mean()
    assert accuracy_range[0] <= accuracy <= accuracy_range[1]


def test_reduced_precision_features_are_close_to_float32(tmp_path):
    pipeline = create_pipeline(tmp_path, training=FROZEN)
    network = pipeline.build_full_network(0)
    reduced = FrozenBackbone(network, pipeline.normalizer, (8, 8, 1), torch.bfloat16, tmp_path)
    actual, expected = (
        b.compute_features(pipeline.images[:20]) for b in (reduced, pipeline.backbone)
    )
    assert actual.dtype == np.float32
    assert actual == pytest.approx(expected, abs=0.02)
