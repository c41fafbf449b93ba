"""Resolving a table's cell to the image file that it refers to."""

import os
import re
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from tuner.data.images import is_image_file
from tuner.data.sources.base import parse_split_name
from tuner.data.text import normalize_text
from tuner.errors import InputError

_ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9]+://|/data/(local-files|upload)/")
SYSTEM_DIRECTORIES = ("__MACOSX", "__pycache__", "@eaDir")
type _IndexEntry = tuple[str, list[str], str | None]
"""An image's path, the normalized names of its parent directories, and its split."""


class ImagePathResolver:
    """Accepts Windows separators and case, ids with no extension, URLs and foreign paths.

    Args:
        roots: The directories that relative paths may start from, in the order to try.
    """

    def __init__(self, roots: list[Path]) -> None:
        self.roots = [str(root) for root in roots]
        self.relocated_cells: set[str] = set()
        self._listings: dict[str, dict[str, list[str]]] = {}

    def resolve_path(self, cell: str) -> str | None:
        """Return the file that `cell` names as an absolute path or from a root, or None.

        Raises:
            InputError: If `cell` matches several files.
        """
        path = _normalize_path(cell)
        if not _ABSOLUTE_PATH.match(path):
            return self._resolve_relative(path)
        if _is_file(path):
            return path
        components = path.split("/")
        for start in range(1, len(components)):
            if file := self._resolve_relative("/".join(components[start:])):
                self.relocated_cells.add(cell)
                return file
        return None

    def search_path(self, cell: str, split: str | None = None) -> str | None:
        """Return the image at any depth whose path shares the longest suffix with `cell`, or None.

        If `split` has its own directory, the other splits' directories are not searched.

        Raises:
            InputError: If several images match equally well.
        """
        *parents, name = map(normalize_text, _normalize_path(cell).split("/"))
        by_name, directory_names, splits = self._index
        matches: dict[int, list[str]] = {}
        for file, file_parents, file_split in by_name.get(name, []):
            if split in splits and file_split not in (None, split):
                continue
            pairs = zip(reversed(parents), reversed(file_parents), strict=False)
            length = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            unmatched = parents[-length - 1] if length < len(parents) else None
            # A missing cat/1.png must not resolve to dog/1.png.
            if unmatched not in directory_names or unmatched in file_parents:
                matches.setdefault(length, []).append(file)
        best = sorted(set(matches[max(matches)])) if matches else []
        if len(best) > 1:
            raise InputError(
                f"{cell} could be {' or '.join(best[:3])}; write the file's full path in the "
                "table, or set data.root to the images' directory"
            )
        return best[0] if best else None

    @cached_property
    def _index(self) -> tuple[dict[str, list[_IndexEntry]], set[str], set[str]]:
        """Each image's entry by name; all directory names; all their splits."""
        by_name: dict[str, list[_IndexEntry]] = {}
        directory_names, splits, visited = set(), set(), set()
        for root in self.roots:
            for directory, children, names in os.walk(root, followlinks=True):
                if (real_path := os.path.realpath(directory)) in visited:
                    children.clear()
                    continue
                visited.add(real_path)
                children[:] = sorted(name for name in children if not is_hidden(name))
                components = Path(directory).relative_to(root).parts
                parents = list(map(normalize_text, components))
                split = get_path_split(components)
                for name in filter(is_image_file, names):
                    directory_names.update(parents)
                    splits.update([split] if split else [])
                    entry = (f"{directory}/{name}", parents, split)
                    for key in _get_spellings(name):
                        by_name.setdefault(key, []).append(entry)
        return by_name, directory_names, splits

    def _resolve_relative(self, relative_path: str) -> str | None:
        for root in self.roots:
            if _is_file(exact_path := f"{root}/{relative_path}"):
                return exact_path
            if file := self._resolve_inexact(root, relative_path):
                return file
        return None

    def _resolve_inexact(self, path: str, relative_path: str) -> str | None:
        for component in filter(None, relative_path.split("/")):
            matches = self._list_directory(path).get(normalize_text(component), [])
            if component in (".", "..") or component in matches:
                matches = [component]
            if len(matches) > 1:
                raise InputError(
                    f"{relative_path} could be {' or '.join(sorted(matches))} in {path}; "
                    "write the file's full name in the table"
                )
            if not matches:
                return None
            path = f"{path}/{matches[0]}"
        return path if _is_file(path) else None

    def _list_directory(self, directory: str) -> dict[str, list[str]]:
        """Return the entries of `directory` under each spelling that may refer to them."""
        if directory not in self._listings:
            listing = self._listings[directory] = {}
            _, children, names = next(os.walk(directory), ("", [], []))
            for name in children + names:
                for key in _get_spellings(name):
                    listing.setdefault(key, []).append(name)
        return self._listings[directory]


def is_hidden(name: str) -> bool:
    """Return whether a directory entry is hidden or belongs to the operating system."""
    return name.startswith((".", "~$")) or name in SYSTEM_DIRECTORIES


def get_path_split(components: tuple[str, ...]) -> str | None:
    """Return the split named by the first of a path's `components` that names one."""
    return next(filter(None, (parse_split_name(name)[0] for name in components)), None)


def _get_spellings(name: str) -> list[str]:
    spellings = [name, name.rpartition(".")[0]] if is_image_file(name) else [name]
    return list(map(normalize_text, spellings))


def _normalize_path(cell: str) -> str:
    """Return `cell` with forward slashes, and a URL as a decoded absolute path."""
    path = cell.replace("\\", "/")
    if not _URL.match(path) or _is_file(path):
        return path
    # Label Studio serves local storage as ?d=PATH, and prefixes uploads with 8 hex digits.
    path = re.sub(r"^.*/local-files/\?d=|^\w+://[^/]*", "", path).partition("?")[0]
    path = re.sub(r"(/data/upload/\d+/)[0-9a-f]{8}-", r"\1", path)
    return "/" + unquote(path).replace("\\", "/").lstrip("/")


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (several times faster, and false for any bad name)
