import pytest
import torch

from tuner.errors import InputError
from tuner.models.factory import NETWORKS, build_model
from tuner.spec import schema


@pytest.mark.parametrize(
    ("name", "classes", "shape", "count"),
    [
        ("cnn8", 10, (3, 32, 32), 1_639_794),
        ("fashion-cnn", 10, (1, 28, 28), 3_390_634),
        ("resnet34", 100, (3, 32, 32), 21_335_972),
        ("resnet34-cifar", 100, (3, 32, 32), 21_328_292),
        ("wrn-40-2", 10, (3, 32, 32), 2_243_546),
        ("wrn-40-2", 100, (3, 32, 32), 2_255_156),
    ],
)
def test_parameter_counts_equal_the_sources(name, classes, shape, count):
    assert sum(p.numel() for p in build_model(name, classes, shape).parameters()) == count


@pytest.mark.parametrize("name", schema.NETWORKS)
def test_every_network_takes_small_grey_oblong_images(name):
    assert build_model(name, 3, (1, 8, 13))(torch.zeros(2, 1, 8, 13)).shape == (2, 3)


def test_schema_lists_every_network():
    assert set(NETWORKS) == set(schema.NETWORKS)


def test_initial_weights_depend_only_on_seed():
    def get_first_weights(seed):
        return next(build_model("mlp", 2, (1, 4, 4), seed=seed).parameters())

    before = torch.get_rng_state()
    assert torch.equal(get_first_weights(1), get_first_weights(1)) and not torch.equal(
        get_first_weights(1), get_first_weights(2)
    )
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["timm/resnet10t", "torchvision/resnet18"])
def test_hub_networks_are_built_by_name(name):
    assert build_model(name, 5, (3, 32, 32))(torch.zeros(2, 3, 32, 32)).shape == (2, 5)
    with pytest.raises(InputError, match="did you mean resnet"):
        build_model(name.replace("resnet", "resnit"), 5, (3, 32, 32))
