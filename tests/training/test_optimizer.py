import pytest
import torch

from tuner.spec.schema import Training
from tuner.training.optimizer import Optimizer, compute_learning_rate


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"epochs": 15, "lr": 0.01, "schedule": "step", "step_epochs": 5},
            {0: 0.01, 49: 0.01, 50: 0.001, 149: 0.0001},
        ),
        ({"epochs": 10, "lr": 0.1, "final_lr": 1e-6}, {0: 0.1, 50: 0.0500005, 100: 1e-6}),
        ({"epochs": 10, "lr": 0.1, "warmup_epochs": 1}, {0: 0.01, 9: 0.1}),
    ],
)
def test_compute_learning_rate_follows_the_schedule(settings, expected):
    actual = {step: compute_learning_rate(Training(**settings), step, 10) for step in expected}
    assert actual == pytest.approx(expected)


def create_optimizer(name="sgd", **options):
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -2.0]])
    training = Training(epochs=1, lr=0.1, optimizer=name, weight_decay=0, nesterov=False)
    optimizer = Optimizer(layer, training, torch.device("cpu"), **options)
    optimizer.lr.fill_(0.1)
    return layer.weight, optimizer


def test_l1_penalty_adds_its_gradient():
    weight, optimizer = create_optimizer(l1_penalty=0.5)
    optimizer.minimize(weight.sum())
    assert weight[0].tolist() == pytest.approx([1 - 0.1 * 1.5, -2 - 0.1 * 0.5])


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_loss_scaling_skips_an_overflow_and_otherwise_leaves_the_update_unchanged(name):
    weight, optimizer = create_optimizer(name, scales_loss=True)
    optimizer.minimize((100 * weight.half()).float().sum())
    assert (weight[0].tolist(), optimizer.loss_scale) == ([1, -2], 512)
    optimizer.minimize((100 * weight.half()).float().sum())
    expected, unscaled = create_optimizer(name)
    unscaled.minimize(100 * expected.sum())
    torch.testing.assert_close(weight, expected)
    assert optimizer.loss_scale > 512
