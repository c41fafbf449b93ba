import copy

import pytest
import torch

from tests.training.pipelines import create_pipeline, create_task, write_model
from tuner.training.batches import iter_batch_blocks
from tuner.training.pack import Pack

TANH_NETWORK = """
from torch import nn
def build(classes):
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(64, classes))
"""


def test_pack_learns_noisy_digits(tmp_path):
    pipeline = create_pipeline(tmp_path, training={"epochs": 5})
    pack = Pack(pipeline, [create_task(pipeline), create_task(pipeline, "gce", "gce", {"q": 0.7})])
    for _ in range(5):
        pack.train_epoch()
    predictions = pack.predict("test").argmax(2).numpy()
    assert ((predictions == pipeline.dataset.test.labels).mean(1) > 0.8).all()


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw"])
def test_train_epoch_matches_a_plain_torch_loop(tmp_path, optimizer_name):
    training = {"epochs": 2, "lr": 0.003, "weight_decay": 0.01, "precision": "float32"}
    training["optimizer"] = optimizer_name
    pipeline = create_pipeline(
        tmp_path, model=write_model(tmp_path, TANH_NETWORK), training=training
    )
    pack = Pack(pipeline, [create_task(pipeline)])
    (member,) = pack.members
    network = copy.deepcopy(member.network).to(memory_format=torch.contiguous_format)
    if optimizer_name == "sgd":
        optimizer = torch.optim.SGD(network.parameters(), 0.003, 0.9, 0, 0.01, nesterov=True)
    else:
        groups = [
            {"params": [p for p in network.parameters() if p.ndim > 1], "weight_decay": 0.01},
            {"params": [p for p in network.parameters() if p.ndim == 1], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, 0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * member.steps_per_epoch)
    for epoch in range(2):
        pack.train_epoch()
        for block in iter_batch_blocks(pipeline, member.batch_key, epoch):
            for batch in block.batches:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(network(batch.inputs), batch.labels).backward()
                optimizer.step()
                schedule.step()
    actual = member.network.state_dict()
    torch.testing.assert_close(actual, network.state_dict(), rtol=1e-4, atol=1e-5)


def test_pack_takes_only_the_tasks_that_fit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.training.pack.get_free_bytes", lambda device: 6_000_000)
    pipeline = create_pipeline(tmp_path)
    tasks = [create_task(pipeline, str(index)) for index in range(8)]
    assert len(Pack(pipeline, tasks).members) == 3


def test_task_learning_rate_overrides_the_study(tmp_path):
    pipeline = create_pipeline(tmp_path)
    tasks = [create_task(pipeline), *(create_task(pipeline, lr=lr) for lr in (0.05, 0.001))]
    pack = Pack(pipeline, tasks)
    pack.train_epoch()
    default, equal, lower = pack.predict("validation")
    assert torch.equal(default, equal)
    assert not torch.allclose(default, lower)
