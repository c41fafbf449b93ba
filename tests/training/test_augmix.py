import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from benchmarks.augmix import PILLOW, pillow_augmix
from tuner.training.augmix import OPERATIONS, AugMixParams, augmix

GEOMETRIC = ("rotate", "shear_x", "shear_y")
EXACT = [name for name in PILLOW if name not in GEOMETRIC]
SHAPES = [(32, 32, 3), (28, 28, 1), (8, 8, 1), (21, 64, 3)]


def create_noise(shape):
    return np.random.default_rng(0).integers(256, size=(24, *shape), dtype=np.uint8)


def create_scenes(shape):
    """Smooth shading of varied contrast, with blown highlights, a black band and a flat channel."""
    rng = np.random.default_rng(1)
    fields = ndimage.gaussian_filter(rng.normal(size=(24, *shape)), (0, 2, 2, 0.5))
    scenes = 130 + fields / fields.std() * np.geomspace(2, 120, 24).reshape(-1, 1, 1, 1)
    scenes[::3, :3] = 0
    scenes[1, :, :, 0] = 77
    return scenes.clip(0, 255).astype(np.uint8)


def compute_pillow_errors(name, images):
    levels = np.linspace(0.1, 2.999, len(images)) * (-1) ** np.arange(len(images))
    planes = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    actual = OPERATIONS[name](planes, levels).permute(0, 2, 3, 1).numpy()
    assert actual.dtype == np.uint8
    expected = [
        np.atleast_3d(PILLOW[name](Image.fromarray(image.squeeze()), level))
        for image, level in zip(images, levels, strict=True)
    ]
    return abs(actual.astype(int) - expected)


@pytest.mark.parametrize("create_images", [create_noise, create_scenes])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", EXACT)
def test_lookup_and_translation_operations_equal_pillow(name, shape, create_images):
    assert compute_pillow_errors(name, create_images(shape)).max() == 0


@pytest.mark.parametrize("create_images", [create_noise, create_scenes])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", GEOMETRIC)
def test_rotation_and_shear_are_within_one_level_of_pillow(name, shape, create_images):
    assert compute_pillow_errors(name, create_images(shape)).max() <= 1


def test_augmix_matches_pillow_with_the_same_parameters():
    images = create_scenes((32, 32, 3))
    actual = augmix(torch.from_numpy(images), np.random.default_rng(5)).numpy()
    errors = abs(actual - pillow_augmix(images, np.random.default_rng(5)))
    # A later posterize or solarize can magnify a warp's one level of difference, so not the worst.
    assert errors.mean() < 0.05
    assert np.quantile(errors, 0.99) < 1
    assert abs(actual - images).mean() > 5
    assert 0 <= actual.min() <= actual.max() < 255.001


@pytest.fixture(scope="module")
def params():
    return AugMixParams.draw(30_000, np.random.default_rng(0))


def compute_frequencies(values):
    return np.bincount(values.ravel()) / values.size


def test_depths_and_operations_are_uniform(params):
    used = params.operations >= 0
    assert compute_frequencies(used.sum(0)) == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.01)
    assert compute_frequencies(params.operations[used]) == pytest.approx([1 / 9] * 9, abs=0.005)
    repeats = (params.operations[0] == params.operations[1])[used[1]]
    assert repeats.mean() == pytest.approx(1 / 9, abs=0.005)


def test_levels_and_signs_are_uniform(params):
    quantiles = np.linspace(0, 1, 11)
    actual = np.quantile(abs(params.levels), quantiles)
    assert actual == pytest.approx(0.1 + 2.9 * quantiles, abs=0.01)
    assert (params.levels > 0).mean() == pytest.approx(0.5, abs=0.005)


def test_clean_weight_is_uniform_and_chain_weights_are_dirichlet(params):
    quantiles = np.linspace(0, 0.9, 10)
    clean, *chains = params.weights
    assert np.allclose(params.weights.sum(0), 1)
    assert np.quantile(clean, quantiles) == pytest.approx(quantiles, abs=0.01)
    for chain in chains:
        actual = np.quantile(chain / (1 - clean), quantiles)
        assert actual == pytest.approx(1 - np.sqrt(1 - quantiles), abs=0.01)
