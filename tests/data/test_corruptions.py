import colorsys
import math
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from tuner.data.corruptions import datasets, filters, functions
from tuner.data.dataset import Dataset, Split
from tuner.data.images import Preprocessing
from tuner.errors import InputError


def make_textures(count, *shape):
    fields = np.random.default_rng(0).normal(size=(count, *shape))
    fields = ndimage.gaussian_filter(fields, (0, 1.5, 1.5, 0.5))
    return (120 + 55 * fields / fields.std()).clip(0, 255).astype(np.uint8)


def apply_corruption(images, name, severity, seed=0):
    return functions.corrupt_images(images, name, severity, np.random.default_rng(seed))


def test_names_match_cifar_c_files_without_slow_imports():
    code = (
        "import sys; from tuner.data.corruptions.datasets import NAMES;"
        "print(*NAMES, *{'torch', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == (
        "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur "
        "snow frost fog brightness contrast elastic_transform pixelate jpeg_compression"
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(8, 8, 1), (28, 28, 1), (64, 64, 3), (13, 40, 3)])
@pytest.mark.parametrize("name", datasets.NAMES)
def test_corrupt_images_is_seeded_and_preserves_shape(name, shape):
    images = make_textures(8, *shape)
    images[0] = 0
    for severity in functions.SEVERITIES:
        result = apply_corruption(images, name, severity)
        assert (result.shape, result.dtype) == (images.shape, np.uint8)
        assert np.array_equal(result, apply_corruption(images, name, severity))
        assert 0.1 < abs(result[1:].astype(int) - images[1:]).mean() < 90


# The published elastic constants trade a large affine warp for local ones as severity rises.
@pytest.mark.parametrize("name", [name for name in datasets.NAMES if name != "elastic_transform"])
def test_corrupt_images_error_grows_with_severity(name):
    images = make_textures(16, 32, 32, 3)
    mild, severe = (
        abs(apply_corruption(images, name, level).astype(int) - images).mean() for level in (1, 5)
    )
    assert severe > 1.2 * mild


def test_noise_corruptions_match_published_strength():
    flat = np.full((30, 32, 32, 3), 102, np.uint8)
    assert apply_corruption(flat, "gaussian_noise", 3).std() == pytest.approx(255 * 0.08, rel=0.02)
    assert apply_corruption(flat, "shot_noise", 3).std() == pytest.approx(
        255 * 0.004**0.5, rel=0.02
    )
    values, counts = np.unique(apply_corruption(flat, "impulse_noise", 4), return_counts=True)
    assert values.tolist() == [0, 102, 255]
    assert counts / flat.size == pytest.approx([0.025, 0.95, 0.025], abs=0.002)


@pytest.mark.parametrize(
    ("radius", "sigma", "center"),
    [
        (0.3, 0.4, 0.84497),
        (0.4, 0.5, 0.61935),
        (0.5, 0.6, 0.44521),
        (1, 0.2, 0.2),
        (1.5, 0.1, 1 / 9),
    ],
)
def test_defocus_blur_matches_reference_kernel(radius, sigma, center):
    point = np.pad(np.ones((1, 1, 1, 1), np.float32), ((0, 0), (4, 4), (4, 4), (0, 0)))
    kernel = functions.defocus_blur(point, None, radius, sigma)
    assert (kernel[0, 4, 4, 0], kernel.sum()) == pytest.approx((center, 1), abs=1e-5)


def test_glass_blur_matches_reference_loop():
    images = make_textures(1, 9, 12, 3)
    up, left = np.random.default_rng(0).integers(2, size=(2, 9, 12))
    expected = images[0].copy()
    for row in range(8, 1, -1):
        for column in range(11, 1, -1):
            expected[row, column] = expected[row - up[row, column], column - left[row, column]]
    assert np.array_equal(apply_corruption(images, "glass_blur", 1)[0], expected)


def test_motion_blur_uses_each_images_angle():
    images, angles = make_textures(2, 10, 14, 3).astype(np.float32), np.array([33.0, -110.0])
    weights = np.exp(-(np.arange(13) ** 2) / 8)
    results = filters.apply_motion_blur(images, angles, 6, 2)
    for image, angle, result in zip(images, np.radians(angles), results, strict=True):
        taps = [
            ndimage.shift(
                image,
                [-math.ceil(tap * f(angle) - 0.5) for f in (np.sin, np.cos)] + [0],
                order=0,
                mode="nearest",
            )
            for tap in range(13)
        ]
        assert abs(np.average(taps, axis=0, weights=weights) - result).max() < 0.501


@pytest.mark.parametrize("factor", [1, 1.07, 1.25, 2.25])
def test_zoom_center_matches_scipy(factor):
    plane = make_textures(1, 32, 32, 1)[0, :, :, 0].astype(np.float32)

    def crop_center(square, side):
        start = (len(square) - side) // 2
        return square[start : start + side, start : start + side]

    enlarged = ndimage.zoom(
        crop_center(plane, math.ceil(32 / factor)), factor, order=1, mode="nearest"
    )
    assert np.allclose(filters.zoom_center(plane, factor), crop_center(enlarged, 32), atol=1e-3)


@pytest.mark.parametrize(("repeat_edge", "mode"), [(True, "reflect"), (False, "mirror")])
def test_sample_bilinear_matches_scipy_beyond_border(repeat_edge, mode):
    images = make_textures(2, 9, 12, 1).astype(np.float32)
    y, x = np.random.default_rng(0).uniform(-6, 16, (2, 2, 9, 12))
    expected = ndimage.map_coordinates(images[1, :, :, 0], [y[1], x[1]], order=1, mode=mode)
    assert np.allclose(
        filters.sample_bilinear(images, y, x, repeat_edge)[1, :, :, 0], expected, atol=1e-3
    )


def test_elastic_transform_offset_is_bounded_by_jitter():
    ramps = np.tile(7 * np.indices((32, 32, 3), np.uint8)[1], (200, 1, 1, 1))
    offsets = apply_corruption(ramps, "elastic_transform", 1)[:, 6, 6, 0] / 7 - 6
    assert offsets.mean() == pytest.approx(0, abs=0.4)
    assert offsets.std() == pytest.approx(2.56 / math.sqrt(3), rel=0.2)


def test_brightness_adds_to_hsv_value():
    images = make_textures(1, 8, 8, 3)
    images[0, 0, 0] = 0
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in images.reshape(-1, 3) / 255]
    expected = 255 * np.array([colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv])
    assert (
        abs(apply_corruption(images, "brightness", 5).reshape(-1, 3) + 0.5 - expected).max() < 0.501
    )


def test_contrast_scales_channels_about_their_mean():
    images = make_textures(2, 16, 16, 3)
    result = apply_corruption(images, "contrast", 2)
    assert np.allclose(result.mean((1, 2)) + 0.5, images.mean((1, 2)), atol=0.3)
    assert np.allclose(result.std((1, 2)), images.std((1, 2)) / 2, rtol=0.01)


def test_fog_is_smooth_and_spans_its_range():
    fog = apply_corruption(np.full((8, 32, 32, 1), 255, np.uint8), "fog", 4).astype(int)
    assert np.allclose(fog.min((1, 2)), 127, atol=1)
    assert np.allclose(fog.max((1, 2)), 255, atol=1)
    assert abs(fog - np.roll(fog, 1, axis=2)).mean() < 8


@pytest.mark.parametrize("name", ["snow", "frost", "fog"])
def test_weather_corruptions_differ_between_images(name):
    results = apply_corruption(np.full((6, 32, 32, 3), 60, np.uint8), name, 3)
    assert len({result.tobytes() for result in results}) == 6
    assert results.std((1, 2)).min() > 2


def test_corrupt_validation_images_is_seeded_and_changes_images():
    images = make_textures(80, 12, 16, 3)
    mixed = datasets.corrupt_validation_images(images, 1)
    assert np.array_equal(mixed, datasets.corrupt_validation_images(images, 1))
    assert not np.array_equal(mixed, datasets.corrupt_validation_images(images, 2))
    assert (mixed != images).any((1, 2, 3)).mean() > 0.95


@pytest.mark.parametrize("count", [15, 100, 150])
def test_corrupt_validation_images_is_balanced_and_ordered(count, monkeypatch):
    def record_corruption(images, name, severity, rng):
        return images + np.array([0, datasets.NAMES.index(name), severity], np.uint8)

    monkeypatch.setattr(datasets, "corrupt_images", record_corruption)
    images = np.zeros((count, 1, 1, 3), np.uint8)
    images[:, 0, 0, 0] = np.arange(count)
    indices, names, severities = datasets.corrupt_validation_images(images, 0)[:, 0, 0].T
    assert indices.tolist() == list(range(count))
    pairs = zip(names, severities, strict=True)
    for values, kinds in ((names, 15), (severities, 5), (pairs, 75)):
        assert set(Counter(values).values()) <= {count // kinds, math.ceil(count / kinds)}


LABELS = np.array([0, 1, 2, 0, 2, 1, 1, 0, 2, 2])


def replace_test_indices(dataset, indices):
    return replace(dataset, test=Split(np.array(indices), LABELS[indices], LABELS[indices]))


@pytest.fixture
def dataset(tmp_path):
    """Ten images, of which the last six are the test set."""
    np.save(tmp_path / "images.npy", make_textures(10, 8, 8, 3))
    splits = [
        Split(indices, LABELS[indices], LABELS[indices])
        for indices in np.split(np.arange(10), [2, 4])
    ]
    names = list("0123456789")
    metadata = ("clean", "clean", [], [], None, "", [], Preprocessing(), False)
    return Dataset(tmp_path / "images.npy", names, names[:3], *splits, *metadata)


def test_generated_sets_preserve_test_order(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(functions, "_MAX_BATCH_VALUES", 2 * 8 * 8 * 3)
    dataset = replace_test_indices(dataset, [9, 4, 7])
    results = {
        key[:2]: key[2]
        for key in datasets.iter_corrupted_test_sets("generate", dataset, tmp_path / "cache")
    }
    assert list(results) == [
        (name, severity) for name in datasets.NAMES for severity in range(1, 6)
    ]
    assert all(isinstance(images, np.memmap) for images in results.values())
    assert np.array_equal(
        results["contrast", 4], apply_corruption(dataset.load_images()[[9, 4, 7]], "contrast", 4)
    )
    for name, severity, images in datasets.iter_corrupted_test_sets(
        "generate", dataset, tmp_path / "elsewhere"
    ):
        assert np.array_equal(images, results[name, severity])


def test_generated_cache_key_depends_on_pixels_and_version(dataset, tmp_path, monkeypatch):
    results = []
    monkeypatch.setattr(datasets, "corrupt_images", lambda images, *_: results.append(1) or images)

    def count_generated_sets(dataset):
        results.clear()
        list(datasets.iter_corrupted_test_sets("generate", dataset, tmp_path / "cache"))
        return len(results)

    assert count_generated_sets(dataset) == 75
    assert count_generated_sets(replace(dataset, digest="other labels")) == 0
    assert count_generated_sets(replace_test_indices(dataset, [4, 5, 6, 7, 9, 8])) == 75
    monkeypatch.setattr(datasets, "CORRUPTIONS_VERSION", functions.CORRUPTIONS_VERSION + 1)
    assert count_generated_sets(dataset) == 75


def test_validate_corruptions_checks_disk_space_for_missing_sets(dataset, tmp_path, monkeypatch):
    datasets.validate_corruptions("generate", dataset, tmp_path / "cache")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=70 * 6 * 192))
    with pytest.raises(InputError, match=r"MB is free.*data\.test_limit"):
        datasets.validate_corruptions("generate", dataset, tmp_path / "cache")
    next(datasets.iter_corrupted_test_sets("generate", dataset, tmp_path / "cache"))
    datasets.validate_corruptions("generate", dataset, tmp_path / "cache")


@pytest.fixture
def directory(tmp_path):
    """CIFAR-C's layout. An image's channels hold its corruption's number and its row."""
    directory = tmp_path / "CIFAR-10-C"
    directory.mkdir()
    np.save(directory / "labels.npy", np.tile(LABELS[4:], 5).astype(np.uint8))
    for index, name in enumerate(datasets.NAMES):
        images = np.full((30, 8, 8, 3), index, np.uint8)
        images[..., 1] = np.arange(30)[:, None, None]
        np.save(directory / f"{name}.npy", images)
    return directory


@pytest.mark.parametrize("indices", [[4, 5, 6, 7, 8, 9], [8, 5]])
def test_published_sets_are_sliced_by_severity_and_index(dataset, directory, tmp_path, indices):
    results = list(
        datasets.iter_corrupted_test_sets(
            str(directory), replace_test_indices(dataset, indices), tmp_path
        )
    )
    assert len(results) == 75
    for name, severity, images in results:
        expected = [[datasets.NAMES.index(name), 6 * (severity - 1) + row - 4] for row in indices]
        assert images[:, 0, 0, :2].tolist() == expected
        assert isinstance(images, np.memmap) or len(indices) < 6


def truncate_file(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "has no labels.npy"),
        (lambda directory: (directory / "labels.npy").unlink(), "has no labels.npy"),
        (lambda directory: (directory / "fog.npy").unlink(), "has no fog.npy"),
        (lambda directory: truncate_file(directory / "snow.npy", 1000), "snow.npy cannot be read"),
        (lambda directory: truncate_file(directory / "snow.npy", 0), "snow.npy cannot be read"),
        (
            lambda directory: np.save(directory / "fog.npy", make_textures(30, 9, 9, 3)),
            r"\(30, 8, 8, 3\)",
        ),
        (
            lambda directory: np.save(directory / "fog.npy", np.zeros((30, 8, 8, 3))),
            "holds float64",
        ),
        (lambda directory: np.save(directory / "labels.npy", LABELS[4:]), "repeated 5 times"),
        (
            lambda directory: np.save(directory / "labels.npy", np.tile(LABELS[:3:-1], 5)),
            "another order",
        ),
        (
            lambda directory: np.save(directory / "labels.npy", np.tile(LABELS[7:], 5)),
            "another test set",
        ),
    ],
)
def test_validate_corruptions_rejects_invalid_directory(dataset, directory, damage, message):
    datasets.validate_corruptions(str(directory), dataset, directory)
    damage(directory)
    with pytest.raises(InputError, match=message):
        datasets.validate_corruptions(str(directory), dataset, directory)
