import pytest
import torch

import search_spaces
import tuner
from tuner.losses.criterion import convert_to_tensors, get_loss_function

LOGITS = torch.randn(4, 3, 2, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[0, 1], [2, -100], [1, 1], [-100, 0]])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("name", "params"), [("ce", {}), ("gce", {"q": 0})])
def test_cross_entropy_matches_torch(name, params, reduction):
    options = {"weight": torch.tensor([1.0, 2, 3]), "reduction": reduction}
    loss, expected = (
        tuner.make_loss(name, **params, **options),
        torch.nn.CrossEntropyLoss(**options),
    )
    for inputs in [
        (LOGITS, LABELS),
        (LOGITS, LOGITS.flip(0).softmax(1)),
        (LOGITS, torch.full_like(LABELS, -100)),
        (LOGITS[0, :, 0], LABELS[0, 0]),
    ]:
        torch.testing.assert_close(loss(*inputs), expected(*inputs), equal_nan=True)


@pytest.mark.parametrize("name", search_spaces.names())
def test_ignored_labels_and_one_hot_targets(name):
    loss = tuner.make_loss(name, **search_spaces.space_of(name, search_spaces.Task(10)).default)
    logits, labels = LOGITS.movedim(1, -1)[LABELS >= 0], LABELS[LABELS >= 0]
    torch.testing.assert_close(loss(LOGITS, LABELS), loss(logits, labels))
    torch.testing.assert_close(loss(logits, torch.eye(3)[labels]), loss(logits, labels))
    with pytest.raises(tuner.InputError, match="integer class"):
        loss(logits, labels.float())
    with pytest.raises(tuner.InputError, match="one logit per class"):
        loss(logits[:, :1], labels)


def create_default_loss(name, **options):
    default = search_spaces.space_of(name, search_spaces.Task(10)).default
    return tuner.make_loss(name, **default, **options)


@pytest.mark.parametrize("name", ["moments", "moments_convex"])
def test_moments_supports_weight_and_reduction(name):
    weight, mask = torch.tensor([1.0, 2, 3]), LABELS >= 0
    losses = create_default_loss(name, reduction="none")(LOGITS, LABELS)
    torch.testing.assert_close(losses[mask].mean(), create_default_loss(name)(LOGITS, LABELS))
    assert (losses[~mask] == 0).all()
    weighted = create_default_loss(name, weight=weight, reduction="sum")(LOGITS, LABELS)
    torch.testing.assert_close(weighted, losses[mask] @ weight[LABELS[mask]])


@pytest.mark.parametrize(
    "name", sorted(set(search_spaces.names()) - {"term", "moments", "moments_convex"})
)
def test_probability_target_gives_expectation_over_labels(name):
    loss = create_default_loss(name, weight=torch.tensor([1.0, 0, 3]), reduction="none")
    target = LOGITS.flip(0).softmax(1)
    expected = sum(target[:, k] * loss(LOGITS, torch.full_like(LABELS, k)) for k in range(3))
    torch.testing.assert_close(loss(LOGITS, target), expected)


@pytest.mark.parametrize("name", search_spaces.names())
def test_probability_target_needs_memory_linear_in_class_count(name):
    # A tensor of n × K × K elements would take 80 GB.
    logits = torch.zeros(2, 100_000, requires_grad=True)
    create_default_loss(name)(logits, torch.full_like(logits, 1e-5)).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("name", search_spaces.names())
def test_loss_function_supports_vmap_over_members(name):
    args = convert_to_tensors(create_default_loss(name).args, LOGITS.device)
    function, logits, labels = get_loss_function(name), LOGITS.mT, LABELS.clamp(min=0)
    stacked = {key: value.expand(4, *value.shape) for key, value in args.items()}
    actual = torch.vmap(lambda x, y, values: function(x, y, **values))(logits, labels, stacked)
    expected = [function(x, y, **args) for x, y in zip(logits, labels, strict=True)]
    torch.testing.assert_close(actual, torch.stack(expected))
