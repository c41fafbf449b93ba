import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

from tests.training.pipelines import create_pipeline, create_task, run_tasks
from tuner.fileio import read_archive
from tuner.losses.functions import LOSSES
from tuner.training import methods
from tuner.training.batches import BatchKey, iter_batch_blocks
from tuner.training.pack import Pack

GENERATOR = torch.Generator().manual_seed(0)
LOGITS, LABELS = torch.randn(6, 4, generator=GENERATOR), torch.tensor([0, 1, 2, 3, 0, 1])


def test_mixup_of_cross_entropy_equals_mixed_targets():
    weight = torch.tensor(0.7)
    actual = methods.compute_objective(LOSSES["ce"], {}, 0, LOGITS, LABELS, weight)
    targets = 0.7 * one_hot(LABELS) + 0.3 * one_hot(LABELS.roll(1))
    torch.testing.assert_close(actual, cross_entropy(LOGITS, targets))


@pytest.mark.parametrize("augmix", [False, True])
def test_mixup_blends_each_input_with_the_previous_one(tmp_path, augmix):
    pipeline = create_pipeline(tmp_path, training={"precision": "float32", "augmix": augmix})
    keys = (BatchKey.from_task(create_task(pipeline, mixup_alpha=alpha)) for alpha in (0.0, 1.0))
    plain, mixed = (next(iter_batch_blocks(pipeline, key, 0)).batches[1] for key in keys)
    assert 0.5 <= mixed.mixup_weight < 1
    views = plain.inputs.unflatten(0, (-1, 128))
    expected = torch.lerp(views.roll(1, 1), views, mixed.mixup_weight).flatten(0, 1)
    torch.testing.assert_close(mixed.inputs, expected)
    assert mixed.labels.tolist() == pipeline.dataset.train.labels[mixed.indices].tolist()


def test_input_dropout_zeroes_a_fraction_of_the_inputs_and_rescales_the_rest(tmp_path):
    pipeline = create_pipeline(tmp_path, training={"precision": "float32"})
    keys = (BatchKey.from_task(create_task(pipeline, input_dropout=p)) for p in (0.0, 0.25, 0.25))
    plain, dropped, repeated = (next(iter_batch_blocks(pipeline, k, 0)).batches for k in keys)
    is_kept = dropped[0].inputs != 0
    assert is_kept.float().mean() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(dropped[0].inputs, is_kept * plain[0].inputs / 0.75)
    assert torch.equal(repeated[0].inputs, dropped[0].inputs)
    assert not torch.equal(dropped[1].inputs != 0, is_kept)


def test_elr_matches_its_formula():
    probabilities, previous = LOGITS.softmax(1), torch.full((6, 4), 0.2)
    targets = methods.update_elr_targets(previous, LOGITS)
    torch.testing.assert_close(targets, 0.7 * previous + 0.3 * probabilities)
    actual = methods.compute_objective(LOSSES["ce"], {}, 0, LOGITS, LABELS, None, targets)
    penalty = (1 - (targets * probabilities).sum(1)).log().mean()
    torch.testing.assert_close(actual, cross_entropy(LOGITS, LABELS) + 3 * penalty)


def test_correct_labels_overrides_a_label_only_against_a_confident_prediction():
    probabilities = torch.tensor([[0.9, 0.05, 0.05], [0.45, 0.4, 0.15], *[[0.1, 0.1, 0.8]] * 6])
    labels = torch.tensor([1, 1, *[2] * 6])
    assert methods.correct_labels(probabilities.log(), labels).tolist() == [0, 1, *[2] * 6]


@pytest.mark.parametrize(("noise_rate", "min_accuracy"), [(0.4, 0.85), (0.0, 0.98)])
def test_relabel_recovers_the_true_labels(tmp_path, noise_rate, min_accuracy):
    training = {"epochs": 15, "method": "relabel"}
    pipeline = create_pipeline(tmp_path, noise={"rate": noise_rate}, training=training)
    pack = Pack(pipeline, [create_task(pipeline)])
    for _ in range(15):
        (member,) = pack.train_epoch()
    true_labels = pipeline.dataset.train.source_labels
    assert (member.sample_state["labels"].numpy() == true_labels).mean() > min_accuracy


def test_weight_average_follows_its_formula_and_leaves_training_unchanged(tmp_path):
    # Each epoch has four steps, and so one update of the average.
    pipeline = create_pipeline(tmp_path, training={"batch_size": 256})
    pack = Pack(pipeline, [create_task(pipeline), create_task(pipeline, ema_decay=0.6)])
    plain, averaged = pack.members
    expected = copy.deepcopy(plain.network.state_dict())
    for decay in (5 / 14, 9 / 18, 13 / 22, 0.6):
        pack.train_epoch()
        for name, tensor in plain.network.state_dict().items():
            if tensor.is_floating_point():
                expected[name] = decay**4 * expected[name] + (1 - decay**4) * tensor
    torch.testing.assert_close(averaged.networks[1].state_dict(), expected)
    torch.testing.assert_close(
        averaged.network.state_dict(), plain.network.state_dict(), rtol=0, atol=0
    )


def test_result_and_weights_are_those_of_the_better_network(tmp_path):
    training = {"epochs": 8, "schedule": "constant", "lr": 0.5, "batch_size": 16}
    pipeline = create_pipeline(tmp_path, model="linear", training=training)
    tasks = [create_task(pipeline, str(d), confirm=True, ema_decay=d) for d in (0.0, 0.998)]
    raw, averaged = run_tasks(pipeline, tmp_path, *tasks).values()
    assert (raw.is_averaged, averaged.is_averaged) == (False, True)
    assert averaged.test > raw.test + 5
    weights = read_archive(tmp_path / "weights/0.998.npz")[0]
    network = pipeline.build_full_network(0)
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    test = pipeline.dataset.test
    predictions = network(pipeline.transform(pipeline.samples.take(test.indices))).argmax(1)
    assert 100 * np.mean(predictions.numpy() == test.labels) == pytest.approx(averaged.test)


def test_l1_penalty_is_the_authors_value_or_the_given_one(tmp_path):
    pipeline = create_pipeline(tmp_path)
    cases = [("anl", "auto", 10), ("jal", "auto", 100), ("ce", "auto", 10), ("anl", 0.0, 10)]
    actual = [
        methods.get_l1_penalty(create_task(pipeline, loss=loss, l1_penalty=penalty), class_count)
        for loss, penalty, class_count in cases
    ]
    assert actual == [5e-5, 5e-6, 0, 0]
