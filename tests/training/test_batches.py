import numpy as np
import torch

from tests.training.pipelines import create_pipeline, create_task, run_tasks
from tuner.fileio import read_archive
from tuner.spec.defaults import choose_data_defaults
from tuner.training.batches import BatchKey, iter_batch_blocks, sample_balanced_indices


def get_first_batch(pipeline, epoch=0, **options):
    key = BatchKey.from_task(create_task(pipeline, **options))
    return next(iter_batch_blocks(pipeline, key, epoch)).batches[0]


def test_batches_depend_only_on_key_and_epoch(tmp_path):
    pipeline = create_pipeline(tmp_path, training={"augment": "flip_crop", "augmix": True})
    inputs = get_first_batch(pipeline, 2, seed=1).inputs
    assert inputs.shape == (3 * 128, 1, 8, 8)
    assert torch.equal(inputs, get_first_batch(pipeline, 2, seed=1, lr=1.0).inputs)
    assert not torch.equal(inputs, get_first_batch(pipeline, 3, seed=1).inputs)
    assert not torch.equal(inputs, get_first_batch(pipeline, 2, seed=2).inputs)


def test_augmix_puts_the_unmixed_view_first(tmp_path):
    pipeline = create_pipeline(tmp_path)
    mixed, plain = get_first_batch(pipeline, augmix=True), get_first_batch(pipeline)
    assert torch.equal(mixed.inputs[:128], plain.inputs)
    assert torch.equal(mixed.labels, plain.labels)


def test_data_defaults_follow_class_counts():
    assert choose_data_defaults([500, 480]) == {}
    assert choose_data_defaults([680, 320])["training.sampling"] == "balanced"
    assert choose_data_defaults([30, 30]) == {"training.batch_size": 8}


def test_balanced_sampling_equalizes_classes():
    labels = np.repeat([0, 2], [95, 5])
    indices = sample_balanced_indices(labels, 100, np.random.default_rng(0))
    assert np.bincount(labels[indices]).tolist() == [50, 0, 50]


def test_default_augmentation_learns_classes_that_are_mirror_images(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    images = rng.integers(60, size=(400, 32, 32), dtype=np.uint8)
    images[:, :, :12] += 150
    images[labels == 1] = images[labels == 1][:, :, ::-1]
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels)
    data = {"source": str(tmp_path / "data.npz")}
    default_augment = create_pipeline(tmp_path, data=data, noise=None).study.training.augment
    assert default_augment != "none"
    # The perceptron is much faster than the default network, and sees the same batches.
    pipeline = create_pipeline(tmp_path, data=data, noise=None, model="mlp")
    tasks = [
        create_task(pipeline, augment, confirm=True, augment=augment, epochs=4, batch_size=32)
        for augment in (default_augment, "flip_crop")
    ]
    results = run_tasks(pipeline, tmp_path, *tasks)
    assert results[default_augment].test == 100
    default, flipped = (
        read_archive(tmp_path / f"results/{task.key}.npz")[0]["test_label_probability"].mean()
        for task in tasks
    )
    assert default > 0.95
    assert flipped < 0.75
