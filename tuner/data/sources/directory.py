"""A directory of class directories or of label tables, optionally divided into splits."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.data.images import is_image_file
from tuner.data.sources.base import SPLIT_NAMES, Source, SourceSplit, parse_split_name
from tuner.data.sources.image_paths import get_path_split, is_hidden
from tuner.data.sources.npz import read_npz
from tuner.data.sources.table import is_table, read_table
from tuner.data.sources.table_columns import INFERRED_LABEL_NOTICE, NotLabelTableError
from tuner.data.text import format_notice, format_truncated_list, normalize_text
from tuner.errors import InputError
from tuner.spec.schema import Data

_CONTAINER_NAME = re.compile(r"(?i)images?|imgs?|data|unknown|unlabell?ed")
_NON_LABEL_FILE = re.compile(r"(?i)readme|licen[cs]e|citation|submission")
_MAX_TABLES_PER_DIRECTORY = 20
_SHARD_NAME = re.compile(r"(?i)(.*[ _-])?(images?|part|batch|shard|chunk|fold)[ _-]?\d+")


@dataclass
class _Scanner:
    """Lists directories under `root`, and records the entries that it skips."""

    root: Path
    skip_unreadable: bool
    hidden: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    unlabelled: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)

    def list_directory(self, directory: str) -> tuple[list[str], list[str]]:
        """Return the subdirectories and images of `directory`, all relative to the root."""
        try:
            with os.scandir(self.root / directory) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(
                f"{self.root / directory} cannot be listed ({error.strerror}); "
                "check its permissions"
            ) from error
        children: list[str] = []
        images: list[str] = []
        for entry in entries:
            name = f"{directory}/{entry.name}" if directory else entry.name
            if is_hidden(entry.name):
                self.hidden.append(name)
            elif entry.is_dir():
                (self.unknown if self._is_cycle(name) else children).append(name)
            elif not is_image_file(name):
                self.unknown.append(name)
            elif entry.is_file():
                images.append(name)
            elif self.skip_unreadable:
                self.broken.append(name)
            else:
                raise InputError(
                    f"{entry.path} is a broken link or not a file; "
                    "repair it, or set data.skip_unreadable to true to skip it"
                )
        return children, images

    def _is_cycle(self, name: str) -> bool:
        path = self.root / name
        return path.is_symlink() and any(path.samefile(parent) for parent in path.parents)

    def list_images(self, directory: str) -> list[str]:
        """Return the images at any depth under `directory`."""
        children, images = self.list_directory(directory)
        return images + [image for child in children for image in self.list_images(child)]

    def list_class_directories(self, split_directory: str) -> list[str]:
        """Return a split's class directories, looking inside `train/train` or `test/images`."""
        children, images = self.list_directory(split_directory)
        self.unlabelled += images
        if len(children) == 1:
            name = Path(children[0]).name
            if name == Path(split_directory).name or _CONTAINER_NAME.fullmatch(name):
                return self.list_class_directories(children[0])
        return children

    def read_split(self, class_directories: list[str]) -> SourceSplit:
        """Return the images of `class_directories`, labelled with their directories' names."""
        names: list[str] = []
        labels: list[str] = []
        for directory in class_directories:
            if not (images := self.list_images(directory)):
                self.empty.append(directory)
            names += images
            labels += [Path(directory).name] * len(images)
        return SourceSplit.from_files(names, labels, [f"{self.root}/{name}" for name in names])


def read_directory(root: Path, data: Data, is_main_source: bool = True) -> Source:
    """Read the images under `root`, labelled by class directories or by the tables there.

    Args:
        root: The data set's top directory.
        data: The study's `data` section. Naming a column selects the tables.
        is_main_source: False for `data.validation` and `data.test`, which may hold one class.

    Raises:
        InputError: If neither directories nor tables label the images, or the tables conflict.
    """
    scanner = _Scanner(root, data.skip_unreadable)
    source = _read_class_directories(scanner)
    names = {label for part in source.parts.values() for label in part.labels}
    has_classes = len(names) > 1 if is_main_source else bool(names)
    has_classes &= "train" in source.parts or not (is_main_source and scanner.unlabelled)
    names_column = is_main_source and (data.file_column or data.label_column or data.group)
    prefers_tables = names_column or all(map(_SHARD_NAME.fullmatch, names))
    if has_classes and not (
        (prefers_tables and find_tables(root)) or _has_overriding_table(root, data, source)
    ):
        return source

    reason = ""
    if tables := find_tables(root):
        try:
            return _read_tables(root, tables, data)
        except NotLabelTableError as error:
            if names_column or len(names) > 1:
                raise
            reason = f". No table there gives labels: {error}"
    children, images = _Scanner(root, True).list_directory("")
    arrays = [name for name in scanner.unknown if name.lower().endswith(".npz")]
    if len(arrays) == 1 and not names and not scanner.unlabelled:
        return read_npz(root / arrays[0])
    # An archive often unpacks to one directory that holds the data set.
    wrappers = [child for child in children if child in names or len(children) == 1]
    if len(wrappers) == 1 and not images:
        inner_root = root / wrappers[0]
        if _Scanner(inner_root, True).list_directory("")[0]:
            source = read_directory(inner_root, data, is_main_source)
            return replace(source, notices=[f"Read the data set in {inner_root}", *source.notices])
    if names and "train" in source.parts and not reason:
        return source
    if splits := _find_split_directories(root, children):
        split_names = format_truncated_list(list(splits))
        reason = f". {split_names} name splits, so they are not classes{reason}"
    unknown = format_notice(". Files that are not known image types", scanner.unknown)
    raise InputError(
        f"{root} has no images in class directories; arrange it as CLASS/image.jpg or "
        f"train/CLASS/image.jpg, or add a table of files and labels{reason or ''.join(unknown)}"
    )


def find_tables(root: Path, top_only: bool = False) -> list[Path]:
    """Return the possible label tables in `root` and, unless `top_only`, its subdirectories."""
    tables = []
    for directory, children, names in os.walk(root, followlinks=True):
        descends = Path(directory) == root and not top_only
        children[:] = [child for child in children if descends and not is_hidden(child)]
        candidates = [name for name in names if is_table(name) and not is_hidden(name)]
        # Many table files in one directory are per-image annotations.
        if 0 < len(candidates) <= _MAX_TABLES_PER_DIRECTORY:
            image_stems = {name.rpartition(".")[0] for name in names if is_image_file(name)}
            tables += [
                Path(directory, name)
                for name in candidates
                if name.rpartition(".")[0] not in image_stems and not _NON_LABEL_FILE.search(name)
            ]
    return sorted(tables)


def _read_class_directories(scanner: _Scanner) -> Source:
    children, scanner.unlabelled = scanner.list_directory("")
    splits = _find_split_directories(scanner.root, children)
    by_split: dict[str, list[str]] = {} if splits else {"train": children}
    for directory, split in splits.items():
        by_split.setdefault(split, []).extend(scanner.list_class_directories(directory))
    parts = {name: part for name in by_split if (part := scanner.read_split(by_split[name])).names}
    others = [child for child in children if splits and child not in splits]
    return Source(
        parts,
        format_notice("Skipped hidden files and directories", scanner.hidden)
        + format_notice("Skipped files that are not known image types", scanner.unknown)
        + format_notice("Skipped broken links", scanner.broken)
        + format_notice("Skipped images that are in no class directory", scanner.unlabelled)
        + format_notice("Skipped class directories with no images", scanner.empty)
        + format_notice("Skipped directories beside the split directories", others),
    )


def _find_split_directories(root: Path, children: list[str]) -> dict[str, str]:
    """Return the split of each of `children` that is a split, since "train" can be a class."""
    exact = {name: SPLIT_NAMES[name.lower()] for name in children if name.lower() in SPLIT_NAMES}
    if len(exact) == len(children):
        return exact
    for name in (name for name, split in exact.items() if split == "train"):
        subdirectories, images = _Scanner(root, True).list_directory(name)
        if len(subdirectories) > len(images):
            return exact
    # Names that differ only in their split, such as train_images and test_images.
    by_remainder: dict[str, dict[str, str]] = {}
    for name in children:
        split, remainder = parse_split_name(name)
        if split:
            by_remainder.setdefault(remainder, {})[name] = split
    for _, splits in sorted(by_remainder.items()):
        if "train" in splits.values() and len(set(splits.values())) > 1:
            return splits
    return {}


def _read_tables(root: Path, tables: list[Path], data: Data) -> Source:
    """Join the label tables among `tables`, each split coming from one of them."""
    parts: dict[str, SourceSplit] = {}
    origins: dict[str, Path] = {}
    notices, skipped, errors = [], [], []
    for path in tables:
        relative_path = path.relative_to(root)
        default_split = get_path_split(relative_path.parts)
        roots = [Path(data.root).absolute()] if data.root else []
        try:
            source = read_table(path, data, [path.parent, *roots, root], default_split)
        except NotLabelTableError as error:
            skipped.append(str(relative_path))
            errors.append(str(error))
            continue
        notices += source.notices
        table_parts = source.parts
        if default_split is None and list(table_parts) == ["train"]:
            table_parts = _divide_by_directory(root, table_parts["train"])
        for split, part in table_parts.items():
            if origins.setdefault(split, relative_path) != relative_path:
                raise InputError(
                    f"{root} has two label tables for the {split} split, {origins[split]} and "
                    f"{relative_path}; set data.source to one of them"
                )
            parts[split] = part
            if path.parent != root:
                part.names[:] = [os.path.relpath(str(item or root), root) for item in part.items()]
    if not parts or ("train" not in parts and errors):
        raise NotLabelTableError(". ".join(errors[:3]))
    used = list(map(str, dict.fromkeys(origins.values())))
    notices += format_notice("Skipped tables that label no images", skipped)
    return Source(parts, format_notice("Labels come from the tables", used) + notices)


def _divide_by_directory(root: Path, part: SourceSplit) -> dict[str, SourceSplit]:
    """Assign each image of a table with no split column to the split of its directory."""
    children = _Scanner(root, True).list_directory("")[0]
    splits = _find_split_directories(root, children)
    indices: dict[str, list[int]] = {}
    for index, item in enumerate(part.items()):
        top_directory = os.path.relpath(str(item or root), root).partition("/")[0]
        indices.setdefault(splits.get(top_directory, "train"), []).append(index)
    return {split: part.select(members) for split, members in indices.items()}


def _has_overriding_table(root: Path, data: Data, directory_source: Source) -> bool:
    """Return whether a top-level table's classes show that the directories are not classes."""
    try:
        lenient_data = data.model_copy(update={"skip_unreadable": True})
        table_source = _read_tables(root, find_tables(root, top_only=True), lenient_data)
    except InputError:
        return False
    table_labels, directory_labels = (
        {
            os.path.normpath(str(item)): normalize_text(label)
            for part in source.parts.values()
            for item, label in zip(part.items(), part.labels, strict=True)
        }
        for source in (table_source, directory_source)
    )
    shared = table_labels.keys() & directory_labels.keys()
    pairs = {(directory_labels[path], table_labels[path]) for path in shared}
    names = {name for name, _ in pairs}
    if len(pairs) == len(names) or not names.isdisjoint(table_labels.values()):
        return False
    if all(name in SPLIT_NAMES or _CONTAINER_NAME.fullmatch(name) for name in names):
        return True
    # An inferred label column may be other metadata, such as the photographer.
    is_inferred = any(line.startswith(INFERRED_LABEL_NOTICE) for line in table_source.notices)
    return not is_inferred and 2 * len(shared) > len(directory_labels)
