"""References to the user's own code, written `file.py:name`.

A local module is one that the file imports, directly or not, from its own directory.
"""

import ast
import hashlib
import importlib
import site
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PurePosixPath
from typing import Any

from tuner.errors import InputError, suggest_name

_MODULE_PREFIX = "tuner_user_"


def is_code_reference(text: str) -> bool:
    return text.rpartition(":")[0].endswith(".py")


def split_reference(reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    return Path(file), name


def compute_source_digest(reference: str, include_modules: bool = True) -> str:
    """Hash the file and its local modules, independently of their directory.

    With `include_modules=False` this is the format-1 digest, which covers only the file.
    """
    file, name = split_reference(reference)
    modules = read_local_modules(file) if include_modules else {}
    return _hash_sources(_read_source(file) + name.encode(), modules)


def matches_digest(reference: str, stored_digest: str) -> bool:
    """Whether `stored_digest`, of either format, is that of the present source."""
    format_1_digest = compute_source_digest(reference, include_modules=False)
    return stored_digest in (compute_source_digest(reference), format_1_digest)


def read_local_modules(file: Path) -> dict[str, bytes]:
    """Return the source of each local module of `file`, by relative POSIX path."""
    modules: dict[str, bytes] = {}
    pending = list(_parse_imports(_read_source(file), ()))
    while pending:
        parts = pending.pop()
        stem = "/".join(parts)
        candidates = (f"{stem}/__init__.py", f"{stem}.py")
        path = next((name for name in candidates if (file.parent / name).is_file()), None)
        if path and path not in modules and not _is_installed(parts[0]):
            modules[path] = _read_source(file.parent / path)
            pending += _parse_imports(modules[path], PurePosixPath(path).parent.parts)
    return modules


def load_reference(reference: str) -> Any:
    """Return the named object. The file runs once for each version of it and its local modules.

    Raises:
        InputError: If the file cannot be read or run, or does not define the name.
    """
    file, name = split_reference(reference)
    source, modules = _read_source(file), read_local_modules(file)
    _FINDER.register_modules(file.parent.absolute(), modules)
    module_name = _MODULE_PREFIX + _hash_sources(source + bytes(file), modules)
    if module_name not in sys.modules:
        module = sys.modules[module_name] = types.ModuleType(module_name)
        module.__file__ = str(file)
        # For imports whose module name is computed at run time.
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        try:
            # Compiled from the text: a cached .pyc can outlive an edit made in the same second.
            exec(compile(source, str(file), "exec", dont_inherit=True), module.__dict__)
        except Exception as error:
            del sys.modules[module_name]
            raise InputError(f"{file} does not run: {type(error).__name__}: {error}") from error
    names = vars(sys.modules[module_name])
    if name not in names:
        public = [defined_name for defined_name in names if not defined_name.startswith("_")]
        raise InputError(f"{file} defines no {name}; {suggest_name(name, public)}")
    return names[name]


def unload_reference(reference: str) -> None:
    """Make the next load run the file and its local modules again, to reread their data."""
    file, _ = split_reference(reference)
    digest = _hash_sources(_read_source(file) + bytes(file), read_local_modules(file))
    sys.modules.pop(_MODULE_PREFIX + digest, None)
    _FINDER.versions.clear()


class _UncachedLoader(SourceFileLoader):
    """Neither reads nor writes a .pyc, whose timestamp has a resolution of one second."""

    def get_code(self, fullname: str) -> types.CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _LocalModuleFinder:
    """Imports each local module from the directory of the last loaded file that uses it."""

    def __init__(self) -> None:
        self.directories: dict[str, Path] = {}
        self.versions: dict[str, str] = {}

    def register_modules(self, directory: Path, modules: Mapping[str, bytes]) -> None:
        """Evict the `sys.modules` entries of any other version of `modules`."""
        version = _hash_sources(bytes(directory), modules)
        names = {path.partition("/")[0].removesuffix(".py") for path in modules}
        stale_names = {name for name in names if self.versions.get(name) != version}
        if not stale_names:
            return
        for imported_name in list(sys.modules):
            if imported_name.partition(".")[0] in stale_names:
                del sys.modules[imported_name]
        self.directories |= dict.fromkeys(stale_names, directory)
        self.versions |= dict.fromkeys(stale_names, version)
        importlib.invalidate_caches()
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if (directory := self.directories.get(fullname.partition(".")[0])) is None:
            return None
        spec = PathFinder.find_spec(fullname, path or [str(directory)])
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _UncachedLoader(fullname, spec.loader.path)
        elif spec and spec.submodule_search_locations:
            # A namespace package would otherwise recompute its locations from sys.path.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec


_FINDER = _LocalModuleFinder()


@cache
def _parse_imports(source: bytes, package: tuple[str, ...]) -> frozenset[tuple[str, ...]]:
    """The dotted names, as tuples, that `source` may import, with their parent packages."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError:
        # Running the file reports the error.
        return frozenset()
    names = [name for node in nodes for name in _list_imported_names(node, package)]
    split_names = [tuple(filter(None, name.split("."))) for name in names]
    return frozenset(parts[: end + 1] for parts in split_names for end in range(len(parts)))


def _list_imported_names(node: ast.AST, package: tuple[str, ...]) -> Iterator[str]:
    match node:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            parent = package[: len(package) - level + 1] if level else ()
            yield from (".".join([*parent, module or "", alias.name]) for alias in aliases)
        case ast.Call(
            func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            yield name


def _is_installed(name: str) -> bool:
    """An installed package takes precedence over a local module of the same name."""
    if name in sys.stdlib_module_names or name in ("tuner", "search_spaces"):
        return True
    spec = PathFinder.find_spec(name, [*site.getsitepackages(), site.getusersitepackages()])
    return bool(spec and spec.origin)


def _hash_sources(prefix: bytes, modules: Mapping[str, bytes]) -> str:
    state = hashlib.sha256(prefix)
    for path, source in sorted(modules.items()):
        state.update(b"\0" + path.encode() + hashlib.sha256(source).digest())
    return state.hexdigest()[:20]


def _read_source(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}); check the path") from error
