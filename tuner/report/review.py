"""The data of the report's label review: every label issue, with a thumbnail."""

import base64
import io
import statistics
from typing import Any

import numpy as np

from tuner.analysis.label_issues import find_label_issues
from tuner.data.images import convert_to_pillow
from tuner.fileio import CorruptFileError, hash_json
from tuner.report.figures.context import FigureContext

MAX_THUMBNAIL_BYTES = 20_000_000
"""The limit on all thumbnails of a page together, as data URLs."""
_THUMBNAIL_SIDES = (256, 192, 160, 128, 96, 64)
# Lossy compression would make images up to this side length unrecognizable.
_MAX_LOSSLESS_SIDE = 32
_SIZE_SAMPLE_COUNT = 48


def build_review(context: FigureContext) -> tuple[dict[str, Any] | None, list[str]]:
    """Return the data for `assets/review.js`, and a sentence for each part that is omitted.

    The data is None if the study has no label issues to report yet.
    """
    is_confirmed = any(result.confirmed for result in context.family_results.values())
    if context.result.at_chance or not is_confirmed or not context.snapshot.metadata.data.classes:
        return None, []
    try:
        issues, dataset = find_label_issues(context.snapshot), context.dataset
    except CorruptFileError as error:
        return None, [f"Left out the label review: {error}."]
    thumbnails, omissions = [], []
    if not dataset.is_features:
        try:
            thumbnails = encode_thumbnails(dataset.load_images(), [issue.row for issue in issues])
        except OSError, ValueError, EOFError:
            omissions.append(
                f"Left out the images of the label review: {dataset.images_file} is missing or "
                "damaged. Run the study again to restore it."
            )
    class_indices = {name: index for index, name in enumerate(dataset.classes)}
    review = {
        # Decisions are stored in the browser under this key, so they apply only to the same data.
        "key": hash_json([context.snapshot.metadata.name, dataset.digest, dataset.names]),
        "classes": dataset.classes,
        "issues": [
            [i.file, class_indices[i.given], class_indices[i.suggested], round(i.score, 3), i.split]
            for i in issues
        ],
        "thumbnails": thumbnails,
        "corrections": list(dataset.corrections.items()),
    }
    return review, omissions


def encode_thumbnails(images: np.ndarray, indices: list[int]) -> list[str]:
    """Return `images[indices]` as WebP data URLs, at the largest size that fits the limit.

    The list ends early if even the smallest size exceeds MAX_THUMBNAIL_BYTES.
    """
    if not indices:
        return []
    sample = indices[:: max(1, len(indices) // _SIZE_SAMPLE_COUNT)]
    for side in _THUMBNAIL_SIDES:
        mean_size = statistics.fmean(len(_encode_image(images[index], side)) for index in sample)
        # The margin covers the sampling error of `mean_size`.
        if mean_size * len(indices) <= 0.85 * MAX_THUMBNAIL_BYTES:
            break
    urls, total_size = [], 0
    for index in indices:
        url = _encode_image(images[index], side)
        if (total_size := total_size + len(url)) > MAX_THUMBNAIL_BYTES:
            break
        urls.append(url)
    return urls


def _encode_image(pixels: np.ndarray, max_side: int) -> str:
    image = convert_to_pillow(np.array(pixels))
    image.thumbnail((max_side, max_side))
    is_lossless = max(image.size) <= _MAX_LOSSLESS_SIDE
    image.save(buffer := io.BytesIO(), "WEBP", lossless=is_lossless, quality=70, method=1)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
