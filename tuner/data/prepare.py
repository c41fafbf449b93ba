"""Building a study's `Dataset` from its sources, and summarizing a source without decoding it."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tuner.data.cache import ImageCacheEntry, load_image_cache, remove_unreadable
from tuner.data.classes import EncodedLabels, encode_labels
from tuner.data.corrections import apply_corrections, read_corrections, validate_corrected_names
from tuner.data.dataset import SPLITS, Dataset, Split
from tuner.data.label_noise import build_transition_matrix, flip_labels, load_human_labels
from tuner.data.revisions import (
    Samples,
    extend_splits,
    find_matches,
    get_split_codes,
    restore_injected_labels,
)
from tuner.data.scanning import choose_cached_shape, scan_image_shapes
from tuner.data.sources.base import Source
from tuner.data.sources.reader import read_sources
from tuner.data.splits import SplitIndices, assign_splits, compute_group_ids, remove_leaks
from tuner.data.text import format_notice
from tuner.errors import InputError
from tuner.fileio import hash_json
from tuner.spec.schema import Data, Study

_SUMMARY_SAMPLE_COUNT = 500


@dataclass(frozen=True)
class DatasetSummary:
    """Image counts and sizes of a source, from its labels and a sample of its file headers."""

    classes: dict[str, int]
    """The number of images of each class, over all splits."""
    images: int
    splits: dict[str, int]
    """The number of images in each split that the source defines, which includes `train`."""
    smallest: tuple[int, int]
    """The height and width of the smallest sampled image."""
    largest: tuple[int, int]
    size: tuple[int, int]
    """The height and width at which a study would train."""
    channels: int
    """3 if any sampled image is stored in a color mode, else 1."""
    notices: list[str]
    feature_count: int = 0
    """The length of the feature vectors, or 0 for images. With features, the sizes are (0, 0)."""

    def cache_bytes(self, image_size: int | None = None) -> int:
        """Return the size in bytes of the decoded images at `image_size`, or else at `size`."""
        if self.feature_count:
            return self.images * self.feature_count * 4
        return self.images * self.channels * (image_size**2 if image_size else math.prod(self.size))


def summarize_source(data: Data) -> DatasetSummary:
    """Summarize the sources that `data` names, without decoding any image.

    Raises:
        InputError: If a source or its labels are invalid.
    """
    source = read_sources(data)
    encoded = encode_labels(source, data.source)
    counts = np.bincount(encoded.labels, minlength=len(encoded.names))
    shapes = scan_image_shapes(source.parts.values(), _SUMMARY_SAMPLE_COUNT)
    feature_count = 0
    if source.parts["train"].is_features:
        (feature_count,), shapes = min(shapes), {(0, 0, 1)}
    sizes = sorted((shape[:2] for shape in shapes), key=lambda size: (math.prod(size), size))
    height, width, channel_count = choose_cached_shape(shapes, data.image_size)
    return DatasetSummary(
        classes=dict(zip(encoded.names, counts.tolist(), strict=True)),
        images=len(encoded.labels),
        splits={split: len(part.names) for split, part in source.parts.items()},
        smallest=(sizes[0][0], sizes[0][1]),
        largest=(sizes[-1][0], sizes[-1][1]),
        size=(height, width),
        channels=channel_count,
        notices=source.notices + encoded.notices,
        feature_count=feature_count,
    )


def prepare_dataset(
    study: Study, cache_directory: Path, previous: Dataset | None = None
) -> Dataset:
    """Read, decode and split the study's data, inject its label noise and apply its corrections.

    Args:
        study: Supplies the `data` and `noise` sections and the seed.
        cache_directory: Holds the decoded images, which later calls reuse.
        previous: The data set of the study's latest revision. Its samples keep their split and
            their injected noise, so unchanged data gives the same digest.

    Raises:
        InputError: If the data, the corrections or the noise settings are invalid.
        StudyError: If a download fails or the cache cannot be written.
    """
    data = study.data
    source = read_sources(data)
    if data.skip_unreadable:
        source = remove_unreadable(source, cache_directory, previous)
    encoded = encode_labels(source, data.source)
    labels, classes, names = encoded.labels, encoded.names, _get_sample_names(source)
    notices, corrections = source.notices + encoded.notices, dict[str, str]()
    # These come before decoding, so that invalid settings fail immediately.
    inject_noise = _create_noise_injector(study, source, encoded)
    if data.corrections is not None:
        path = Path(data.corrections)
        corrections, lines = read_corrections(path, names, classes, data.exclude_labels)
        notices += lines
    entry = load_image_cache(list(source.parts.values()), data, cache_directory, previous)

    source_splits, group_ids, lines = _get_source_splits(source, data, entry.hashes, labels, names)
    notices += lines
    matches = _match_previous(previous, entry, names, encoded)
    if previous is None or (matches < 0).all():
        split_indices = assign_splits(source_splits, labels, group_ids, data, study.seed)
    else:
        validate_corrected_names(corrections, names, previous, matches)
        codes = get_split_codes(previous, matches)
        split_indices = extend_splits(source_splits, labels, group_ids, data, study.seed, codes)
        split_indices, leaks = remove_leaks(split_indices, group_ids)
        notices += _describe_leaks(leaks, data, names)
    if entry.resized and data.image_size is None:
        side = entry.shape[0]
        notices.append(f"Images were resized to {side}×{side}; data.image_size sets another size")

    is_test_clean = any((data.test, study.noise, source.published_classes))
    is_clean = {
        "train": False,
        "validation": data.validation is not None,
        "test": data.test_labels == "clean" if data.test_labels else is_test_clean,
    }
    noise_digest = ""
    if study.noise is not None and study.noise.kind != "human":
        noise_keys = study.noise.model_dump(include={"kind", "rate", "exact", "matrix"})
        noise_digest = hash_json([noise_keys, study.seed])
    splits, uncorrected_splits, is_flipped = {}, {}, []
    for name in SPLITS:
        indices, is_noised = split_indices[name], study.noise is not None and not is_clean[name]
        noisy_labels = inject_noise(name, indices) if is_noised else labels[indices]
        split = Split(indices, noisy_labels, labels[indices])
        if is_noised and noise_digest and previous and previous.noise_digest == noise_digest:
            split = restore_injected_labels(split, classes, previous, name, matches)
        if corrections:
            uncorrected_splits[name] = split
            split = apply_corrections(split, corrections, names, classes, is_noised)
        splits[name] = split
        if name != "test" and is_noised:
            is_flipped.append(split.labels != split.source_labels)
        if name != "test" or name not in source_splits:
            absent_labels = np.setdiff1d(np.arange(len(classes)), split.source_labels)
            notices += format_notice(
                f"Classes with too few images or groups to have any in the {name} split",
                [classes[label] for label in absent_labels],
            )
    mean, std = entry.compute_statistics(splits["train"].indices)
    split_hashes = {name: _hash_split(split, entry.hashes) for name, split in splits.items()}
    return Dataset(
        images_file=entry.file,
        names=names,
        classes=classes,
        train=splits["train"],
        validation=splits["validation"],
        test=splits["test"],
        validation_labels="clean" if is_clean["validation"] else "noisy",
        test_labels="clean" if is_clean["test"] else "noisy",
        mean=mean,
        std=std,
        realised_noise=float(np.concatenate(is_flipped).mean()) if is_flipped else None,
        digest=hash_json([entry.shape, len(classes), is_clean, split_hashes]),
        notices=notices,
        preprocessing=entry.preprocessing,
        test_held_out="test" not in source_splits,
        hashes=entry.hashes,
        file_keys=entry.file_keys,
        group_ids=group_ids,
        stored_shape=entry.shape,
        corrections=corrections,
        uncorrected_splits=uncorrected_splits,
        noise_digest=noise_digest,
    )


def _get_sample_names(source: Source) -> list[str]:
    """Return all sample names. A name that an earlier split also has is prefixed by its split."""
    names: list[str] = []
    for split, part in source.parts.items():
        earlier_names = set(names)
        names += (f"{split}/{name}" if name in earlier_names else name for name in part.names)
    return names


def _match_previous(
    previous: Dataset | None, entry: ImageCacheEntry, names: list[str], encoded: EncodedLabels
) -> np.ndarray:
    """Return each sample's index in `previous`, or -1."""
    if previous is None:
        return np.full(len(names), -1)
    labels = np.array(encoded.names, object)[encoded.labels].tolist()
    ids, inputs = entry.hashes.view("S16").ravel(), np.load(entry.file, mmap_mode="r")
    samples = Samples(names, labels, ids, entry.shape, inputs)
    return find_matches(Samples.from_dataset(previous), samples)


def _create_noise_injector(
    study: Study, source: Source, encoded: EncodedLabels
) -> Callable[[str, np.ndarray], np.ndarray]:
    """Return a function from a split's name and indices to its labels after noise injection."""
    noise, labels = study.noise, encoded.labels
    if noise is None:
        return lambda _, indices: labels[indices]
    if noise.kind == "human":
        if study.data.test_labels == "noisy":
            raise InputError(
                "data.test_labels is noisy, but noise.file labels no test image; remove the key"
            )
        clean_labels = labels[: len(source.parts["train"].labels)]
        human_labels = load_human_labels(noise, study.data.source, clean_labels)
        return lambda _, indices: human_labels[indices]
    matrix = build_transition_matrix(noise, len(encoded.names), study.data.source, study.seed)

    def inject_noise(split: str, indices: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng([study.seed, 4, SPLITS.index(split)])
        return flip_labels(labels[indices], matrix, noise.exact, rng)

    return inject_noise


def _get_source_splits(
    source: Source, data: Data, hashes: np.ndarray, labels: np.ndarray, names: list[str]
) -> tuple[SplitIndices, np.ndarray, list[str]]:
    """Return the splits that the source defines, each sample's group ID, and notices.

    A user's samples are sorted by content hash, so that file names and order have no effect.
    """
    ends = np.cumsum([len(part.names) for part in source.parts.values()])
    splits = dict(zip(source.parts, np.split(np.arange(len(names)), ends[:-1]), strict=True))
    if source.published_classes is None:
        for split, indices in splits.items():
            order = np.lexsort((labels[indices], *hashes[indices].T))
            splits[split] = indices[order]
    elif data.validation is None and data.test is None:
        return splits, np.arange(len(names)), []

    groups = [
        group for part in source.parts.values() for group in part.groups or [""] * len(part.names)
    ]
    group_ids = compute_group_ids(hashes, groups)
    splits, leaks = remove_leaks(splits, group_ids)

    notices = _describe_leaks(leaks, data, names)
    is_linked = np.bincount(group_ids)[group_ids] > 1
    first_indices: dict[bytes, int] = {}
    duplicates = [
        f"{names[index]} = {names[first]}"
        + " (with a different label)" * int(labels[index] != labels[first])
        for index in np.extract(is_linked.take(splits["train"]), splits["train"]).tolist()
        if (first := first_indices.setdefault(hashes[index].tobytes(), index)) != index
    ]
    notices += format_notice("Exact duplicates, kept in one split", duplicates)
    return splits, group_ids, notices


def _describe_leaks(leaks: SplitIndices, data: Data, names: list[str]) -> list[str]:
    reason = f"a duplicate or the same {data.group}" if data.group else "a duplicate"
    notices = []
    for split, indices in leaks.items():
        title = f"Left out of {split}: images with {reason} in another split"
        notices += format_notice(title, [names[index] for index in indices])
    return notices


def _hash_split(split: Split, hashes: np.ndarray) -> list[str]:
    arrays = (hashes[split.indices], split.labels, split.source_labels)
    return [hashlib.sha256(array.data).hexdigest() for array in arrays]
