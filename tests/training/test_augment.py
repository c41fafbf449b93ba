import numpy as np
import pytest
import torch
from PIL import Image

from tuner.training import augment, augmix


def create_random_images(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize("shape", [(8, 8, 1), (9, 14, 3)])
def test_flip_crop_samples_windows_uniformly(shape):
    height, width, channels = shape
    image, fill = create_random_images(*shape), np.array([7, 8, 9], np.uint8)[:channels]
    padded = np.tile(fill, (height + 8, width + 8, 1))
    padded[4:-4, 4:-4] = image
    counts = {
        source[top : top + height, left : left + width].tobytes(): 0
        for source in (padded, padded[:, ::-1])
        for top in range(9)
        for left in range(9)
    }
    batch = torch.from_numpy(image).expand(162 * 50, -1, -1, -1)
    for crop in augment.flip_crop(batch, torch.from_numpy(fill), np.random.default_rng(1)).numpy():
        counts[crop.tobytes()] += 1
    assert len(counts) == 162
    assert 25 < min(counts.values()) <= max(counts.values()) < 80


def test_resized_crop_respects_area_and_aspect_ranges_and_flips_half():
    y, x = np.mgrid[:24, :40]
    ramps = np.stack([x * 6, y * 10, 0 * x], axis=2).astype(np.uint8)
    batch = torch.from_numpy(ramps).expand(1000, -1, -1, -1)
    crops = augment.resized_crop(batch, np.random.default_rng(0)).numpy().astype(float)
    width_fractions = (crops[:, 0, -2, 0] - crops[:, 0, 1, 0]) / (37 * 6)
    height_fractions = (crops[:, -2, 0, 1] - crops[:, 1, 0, 1]) / (21 * 10)
    area, aspect = abs(width_fractions) * height_fractions, abs(width_fractions) / height_fractions
    assert (area.min(), area.max()) == pytest.approx((0.35, 1), abs=0.03)
    assert (aspect.min(), aspect.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.02)
    assert (width_fractions < 0).mean() == pytest.approx(0.5, abs=0.05)
    assert crops.mean((0, 1, 2)) == pytest.approx(ramps.mean((0, 1)), abs=2)


def test_sample_bilinear_matches_pillow_resize():
    image = create_random_images(20, 30, 3)
    planes = torch.from_numpy(image).permute(2, 0, 1)[None]
    points = augment.compute_source_points(np.array([[[0.7, 0, 9], [0, 0.6, 1.5]]]), planes)
    actual = augment.sample_bilinear(planes, points)[0].permute(1, 2, 0).numpy()
    expected = Image.fromarray(image).resize(
        (30, 20), Image.Resampling.BILINEAR, (9, 1.5, 30, 13.5)
    )
    assert abs(actual - np.asarray(expected)).max() <= 1.01


def flip_crop(images, rng):
    return augment.flip_crop(images, images.new_zeros(images.shape[3]), rng)


parametrize_augmentations = pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (flip_crop, torch.uint8),
        (augment.resized_crop, torch.uint8),
        (augmix.augmix, torch.float32),
        (augmix.distort_images, torch.uint8),
    ],
)


@parametrize_augmentations
@pytest.mark.parametrize("shape", [(1, 8, 8, 1), (40, 28, 28, 1), (40, 12, 35, 3)])
def test_augmentation_is_seeded_and_does_not_modify_its_input(function, dtype, shape):
    images = torch.from_numpy(create_random_images(*shape))
    first, repeated, other = (function(images, np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert (first.shape, first.dtype, first.is_contiguous()) == (shape, dtype, True)
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert np.array_equal(images, create_random_images(*shape))


@parametrize_augmentations
def test_no_value_is_read_back_from_the_device(function, dtype):
    # Meta tensors hold no values, so anything that would make the host wait for a GPU raises.
    images = torch.empty(64, 16, 20, 3, dtype=torch.uint8, device="meta")
    result = function(images, np.random.default_rng(0))
    assert (result.shape, result.dtype, result.device) == (images.shape, dtype, images.device)


@parametrize_augmentations
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_matches_cpu_without_synchronizing(function, dtype):
    images = torch.from_numpy(create_random_images(256, 32, 32, 3))
    on_device = images.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = function(on_device, np.random.default_rng(0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.dtype == dtype
    expected = function(images, np.random.default_rng(0))
    assert (result.cpu().float() - expected).abs().mean() < 0.05


def test_crops_without_flip_preserve_orientation():
    images = (8 * torch.arange(32)).byte().view(1, 1, 32, 1).repeat(50, 32, 1, 1)
    rng = np.random.default_rng(0)
    for crops in (
        augment.flip_crop(images, images.new_zeros(1), rng, flip=False),
        augment.resized_crop(images, rng, flip=False),
    ):
        assert (crops[:, 16, 8] < crops[:, 16, 24]).all()
