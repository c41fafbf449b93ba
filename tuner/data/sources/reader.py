"""Reader selection, and the union of `data.source`, `data.validation` and `data.test`."""

from dataclasses import replace
from pathlib import Path

from tuner.data import classes
from tuner.data.dataset import SPLITS
from tuner.data.sources.base import Source, SourceSplit
from tuner.data.sources.builtin import read_builtin
from tuner.data.sources.directory import find_tables, read_directory
from tuner.data.sources.feature_table import read_feature_table
from tuner.data.sources.npz import read_npz
from tuner.data.sources.table import is_table, read_table
from tuner.data.sources.table_formats import SUFFIXES
from tuner.data.sources.torch_dataset import read_torch_dataset
from tuner.data.text import format_notice, normalize_text
from tuner.errors import InputError, suggest_name
from tuner.spec.schema import NAMED_DATA, Data
from tuner.user_code import is_code_reference


def read_sources(data: Data) -> Source:
    """Read the sources that `data` names, without unlabelled images and excluded labels.

    Raises:
        InputError: If a source is invalid or has no training images, or a key has no effect.
        StudyError: If a built-in data set cannot be downloaded.
    """
    _check_keys(data)
    is_builtin = data.source in NAMED_DATA
    main = read_builtin(data.source, data.root) if is_builtin else _read_source("source", data)
    if "train" not in main.parts:
        raise InputError(
            f"data.source is {data.source}, which has no training images; add a train split"
        )
    parts, notices = dict(main.parts), list(main.notices)
    for split, location in (("validation", data.validation), ("test", data.test)):
        if location is None:
            continue
        extra = _read_source(split, data)
        if split not in extra.parts and len(extra.parts) > 1:
            raise InputError(
                f"data.{split} is {location}, which has splits but no {split} split; "
                f"give a source of {split} images alone"
            )
        if split in parts:
            notices.append(f"data.{split} replaces the source's {split} split")
        part = extra.parts.get(split) or next(iter(extra.parts.values()))
        prefix = Path(location).name
        parts[split] = replace(part, names=[f"{prefix}/{name}" for name in part.names])
        notices += [f"data.{split}: {line}" for line in extra.notices]
    ordered = {split: parts[split] for split in SPLITS if split in parts}
    _check_features(ordered, data)
    return _remove_ignored_labels(replace(main, parts=ordered, notices=notices), data)


def _check_features(parts: dict[str, SourceSplit], data: Data) -> None:
    """Refuse feature vectors that differ between splits, or that come with image settings."""
    if not any(part.is_features for part in parts.values()):
        return

    def describe_inputs(part: SourceSplit) -> str:
        widths = " or ".join(str(shape[0]) for shape in sorted(part.shapes or ()))
        return f"vectors of {widths} features" if part.is_features else "images"

    train = parts["train"]
    for split, part in parts.items():
        if part.shapes != train.shapes or len(part.shapes or ()) > 1:
            raise InputError(
                f"the train split has {describe_inputs(train)} and the {split} split has "
                f"{describe_inputs(part)}; give every sample the same features"
            )
        headings = zip(train.feature_names or (), part.feature_names or (), strict=False)
        for expected, actual in headings:
            if normalize_text(actual) != normalize_text(expected):
                raise InputError(
                    f"data.{split} has the column {actual} where data.source has {expected}; "
                    "use the same feature columns in the same order"
                )
    if data.image_size is not None:
        raise InputError(
            f"data.source is {data.source}, which has {describe_inputs(train)} and no images; "
            "remove data.image_size, and use model: linear or model: mlp"
        )


def _remove_ignored_labels(source: Source, data: Data) -> Source:
    labels = {label for part in source.parts.values() for label in part.labels}
    for name in data.exclude_labels:
        if not classes.find_excluded_labels(labels, [name]):
            raise InputError(
                f"data.exclude_labels has {name!r}, which no image has; "
                + suggest_name(name, sorted(labels)[: classes.MAX_CLASSES])
            )
    excluded = classes.find_excluded_labels(labels, data.exclude_labels)
    markers = classes.find_unlabelled_markers(labels, set(source.parts["train"].labels) - excluded)
    if not (ignored := excluded | markers):
        return source
    parts, notices = {}, list(source.notices)
    for split, part in source.parts.items():
        for reason, skipped in (("in data.exclude_labels", excluded), ("-1", markers - excluded)):
            rows = zip(part.names, part.labels, strict=True)
            names = [name for name, label in rows if label in skipped]
            notices += format_notice(f"Skipped {split} images whose label is {reason}", names)
        if indices := [index for index, label in enumerate(part.labels) if label not in ignored]:
            parts[split] = part.select(indices)
        elif split == "train" or getattr(data, split) is not None:
            key = "source" if split == "train" else split
            raise InputError(
                f"data.{key} is {getattr(data, key)}, whose {split} images are all unlabelled "
                "or in data.exclude_labels; give a source with labels, or exclude fewer"
            )
    return replace(source, parts=parts, notices=notices)


def _has_tables(location: str | None) -> bool:
    if location is None or location in NAMED_DATA:
        return False
    return is_table(location) or bool(find_tables(Path(location)))


def _check_keys(data: Data) -> None:
    """Refuse a key that would otherwise be ignored."""
    is_builtin = data.source in NAMED_DATA
    locations = (data.source, data.validation, data.test)
    for key in ("root", "file_column", "label_column", "group"):
        if (value := getattr(data, key)) is None or (key == "root" and is_builtin):
            continue
        if not any(map(_has_tables, locations[:1] if key == "group" else locations)):
            raise InputError(
                f"data.{key} is {value}, but {data.source} is not a .csv or another label table; "
                f"remove data.{key}"
            )
    if is_builtin and data.exclude_labels:
        raise InputError(
            f"data.exclude_labels is set, but {data.source} keeps its published classes; "
            "remove data.exclude_labels"
        )


def _read_source(key: str, data: Data) -> Source:
    """Read the user's source that `data.<key>` names."""
    location = getattr(data, key)
    path = Path(location).absolute()
    if is_code_reference(location):
        return read_torch_dataset(location)
    if path.is_dir():
        return read_directory(path, data, is_main_source=key == "source")
    if not path.exists():
        raise InputError(f"data.{key} is {location}, which does not exist; check the path")
    if is_table(location):
        roots = [path.parent]
        if data.root is not None and data.source not in NAMED_DATA:
            root = Path(data.root).absolute()
            roots = [root] if key == "source" else [path.parent, root]
        try:
            return read_table(path, data, roots, None if key == "source" else key)
        except InputError:
            if source := read_feature_table(path, data, "train" if key == "source" else key):
                return source
            raise
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    raise InputError(
        f"data.{key} is {location}, which is not a kind of source; give a directory, "
        f"a table ({', '.join(SUFFIXES)}), a .npz or file.py:name"
    )
