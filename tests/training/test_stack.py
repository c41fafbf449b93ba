import numpy as np
import pytest
import torch

import search_spaces
from tests.training.pipelines import create_pipeline, create_task, write_features
from tuner.losses.functions import LOSSES
from tuner.losses.parameters import convert_to_loss_args
from tuner.training.pack import Pack

LOSS_ARGS = {"nce": {}, "rce": {}} | {
    name: convert_to_loss_args(name, search_spaces.space_of(name, search_spaces.Task()).default)
    for name in search_spaces.names()
}
VARIANTS = [
    {},
    {"seed": 1, "lr": 0.003, "momentum": 0.5},
    {"weight_decay": 0.1, "linear_weight_decay": 0.02, "ema_decay": 0.9},
    {"mixup_alpha": 1.0, "l1_penalty": 0.001},
    {"method": "elr", "input_dropout": 0.2},
    {"method": "elr", "mixup_alpha": 0.5, "seed": 2},
    {"method": "relabel", "nesterov": False},
]


def create_feature_pipeline(directory, model, class_count=7, batch_size=37):
    data = {"source": write_features(directory, class_count)}
    training = {"epochs": 2, "lr": 0.01, "batch_size": batch_size, "precision": "float32"}
    return create_pipeline(directory, data=data, model=model, training=training)


def train_states(pipeline, tasks):
    pack = Pack(pipeline, tasks)
    pack.train_epoch()
    pack.train_epoch()
    return pack, [member.state_dict() for member in pack.members]


@pytest.mark.parametrize(("class_count", "batch_size"), [(2, 32), (7, 37)])
def test_every_loss_is_identical_at_every_stack_size(tmp_path, class_count, batch_size):
    assert LOSS_ARGS.keys() == LOSSES.keys()
    pipeline = create_feature_pipeline(tmp_path, "linear", class_count, batch_size)
    rates = np.geomspace(0.001, 0.1, 19)
    for loss, args in LOSS_ARGS.items():
        tasks = [create_task(pipeline, loss, loss, args, lr=lr) for lr in rates]
        pack, states = train_states(pipeline, tasks)
        assert [len(stack.members) for stack in pack._stacks] == [19]
        for indices in (slice(3, 4), slice(17, 19)):
            actual = train_states(pipeline, tasks[indices])[1]
            torch.testing.assert_close(actual, states[indices], rtol=0, atol=0)


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_mixed_stack_equals_solo_stacks_and_matches_the_eager_step(tmp_path, monkeypatch, model):
    pipeline = create_feature_pipeline(tmp_path, model)
    tasks = [
        create_task(pipeline, loss, loss, LOSS_ARGS[loss], **variant)
        for variant in VARIANTS
        for loss in ("gce", "moments")
    ]
    pack, states = train_states(pipeline, tasks)
    assert sum(len(stack.members) for stack in pack._stacks) == len(tasks)
    solo_states = [train_states(pipeline, [task])[1][0] for task in tasks]
    torch.testing.assert_close(solo_states, states, rtol=0, atol=0)

    monkeypatch.setattr("tuner.training.pack.create_stacks", lambda *_: [])
    torch.testing.assert_close(states, train_states(pipeline, tasks)[1], rtol=0.01, atol=0.003)


def test_members_that_cannot_be_stacked_train_beside_a_stack(tmp_path):
    pipeline = create_feature_pipeline(tmp_path, "linear")
    variants = [{}, {"optimizer": "adamw"}, {"clip_norm": 0.1}, {"batch_size": 16}]
    tasks = [create_task(pipeline, **variant) for variant in variants]
    pack, states = train_states(pipeline, tasks)
    assert [len(stack.members) for stack in pack._stacks] == [1, 1]
    solo_states = [train_states(pipeline, [task])[1][0] for task in tasks]
    torch.testing.assert_close(solo_states, states, rtol=0, atol=0)
