"""CPU time of AugMix's two mixed views: whole batches in torch, against Pillow image by image.

The Pillow version uses the same random parameters, and the tests use it as their reference.
"""

import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageOps

from tuner.training.augmix import OPERATIONS, AugMixParams, augmix

BATCH_SIZE = 128
ROUND_COUNT = 7


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


PILLOW: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "autocontrast": lambda image, v: ImageOps.autocontrast(image),
    "equalize": lambda image, v: ImageOps.equalize(image),
    "posterize": lambda image, v: ImageOps.posterize(image, 4 - math.floor(0.4 * abs(v))),
    "rotate": lambda image, v: image.rotate(int(3 * v), Image.Resampling.BILINEAR),
    "solarize": lambda image, v: ImageOps.solarize(image, 256 - math.floor(25.6 * abs(v))),
    "shear_x": lambda image, v: _affine(image, 1, 0.03 * v, 0, 0, 1, 0),
    "shear_y": lambda image, v: _affine(image, 1, 0, 0, 0.03 * v, 1, 0),
    "translate_x": lambda image, v: _affine(image, 1, 0, int(image.width * v / 30), 0, 1, 0),
    "translate_y": lambda image, v: _affine(image, 1, 0, 0, 0, 1, int(image.height * v / 30)),
}


def pillow_augmix(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One mixed view of RGB `images` (N, H, W, 3)."""
    params = AugMixParams.draw(len(images), rng)
    operations = [PILLOW[name] for name in OPERATIONS]
    mixed = np.empty(images.shape, np.float32)
    for row, image in enumerate(images):
        clean, *weights = params.weights[:, row].astype(np.float32)
        mixed[row] = clean * image
        original = Image.fromarray(image)
        for chain, weight in enumerate(weights):
            result = original
            indices, levels = params.operations[:, chain, row], params.levels[:, chain, row]
            for index, level in zip(indices.tolist(), levels.tolist(), strict=True):
                if index >= 0:
                    result = operations[index](result, level)
            mixed[row] += weight * np.asarray(result)
    return mixed


def main() -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(BATCH_SIZE, 32, 32, 3), dtype=np.uint8)
    views = {
        "Pillow": lambda: pillow_augmix(images, rng),
        "tuner": lambda: augmix(torch.from_numpy(images), rng),
    }
    times: dict[str, list[float]] = {name: [] for name in views}
    for _ in range(ROUND_COUNT):
        for name, view in views.items():
            start = time.process_time()
            view()
            view()
            times[name].append(1000 * (time.process_time() - start))
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.1f} ms of CPU for two views of {BATCH_SIZE} images")
    print(f"ratio: {medians['Pillow'] / medians['tuner']:.1f}")


if __name__ == "__main__":
    main()
