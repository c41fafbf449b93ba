"""Loading a study: YAML parsing within limits, overrides, path resolution and error messages."""

import copy
import os
import re
import reprlib
import typing
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

import search_spaces
from tuner.errors import InputError, suggest_name
from tuner.spec import presets
from tuner.spec.defaults import HUB_PREFIXES, get_tuned_models
from tuner.spec.schema import NAMED_DATA, NETWORKS, Study
from tuner.user_code import is_code_reference, split_reference

MAX_DEPTH = 20
MAX_SCALAR_LENGTH = 2_000
MAX_NODES = 10_000
"""Keys, values and collections, with aliases expanded. Those of `noise.matrix` count apart."""
MAX_MATRIX_NODES = 1 + 1_000 + 1_000**2


class LimitError(yaml.MarkedYAMLError):
    """The document exceeds one of this module's limits."""


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        # PyYAML silently keeps the last of two equal keys.
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (text := str(key.value)) in seen:
                problem = f"{text} is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(text)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError, LookupError, AttributeError, OverflowError:
            # PyYAML's scalar constructors raise these for values such as 2027-13-45.
            kind = node.tag.rpartition(":")[2]
            problem = f"{node.value!s:.80} is not a valid {kind}; put it in quotes if it is text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


@dataclass
class _Collection:
    anchor: str | None
    first_node: int
    is_matrix: bool


def parse_yaml(text: bytes) -> Any:
    """Return the document's value. Raise `yaml.YAMLError` if it is invalid or exceeds a limit."""
    _check_limits(text)
    return yaml.load(text, _Loader)


def _check_limits(text: bytes) -> None:
    """Count parser events, so that no oversized document is ever constructed."""
    stack: list[_Collection] = []
    anchor_sizes: dict[str | None, int] = {}
    node_count = matrix_node_count = 0
    previous_scalar = None
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            collection = stack.pop()
            anchor_sizes[collection.anchor] = node_count - collection.first_node
        if not isinstance(event, yaml.NodeEvent):
            continue
        is_matrix = previous_scalar == "matrix" or (bool(stack) and stack[-1].is_matrix)
        previous_scalar = event.value if isinstance(event, yaml.ScalarEvent) else None
        if isinstance(event, yaml.CollectionStartEvent):
            is_matrix = is_matrix and isinstance(event, yaml.SequenceStartEvent)
            stack.append(_Collection(event.anchor, node_count, is_matrix))
        size = anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        node_count += size
        # Below its rows, a matrix holds nothing: deeper nodes count against MAX_NODES.
        matrix_node_count += size * (is_matrix and len(stack) <= 4)

        if len(stack) > MAX_DEPTH:
            problem = f"nesting is over {MAX_DEPTH} levels deep"
        elif len(previous_scalar or "") > MAX_SCALAR_LENGTH:
            problem = f"a value is over {MAX_SCALAR_LENGTH:,} characters long"
        elif matrix_node_count > MAX_MATRIX_NODES:
            problem = "noise.matrix is larger than 1,000 × 1,000"
        elif node_count - matrix_node_count > MAX_NODES:
            problem = f"there are over {MAX_NODES:,} keys and values, with aliases expanded"
        else:
            continue
        mark = cast(yaml.Mark, event.start_mark)
        raise LimitError(problem=f"{problem}, which is the limit", problem_mark=mark)


# Each key that holds a path, with the keywords that it accepts instead.
_PATH_KEYS = {
    "data.source": NAMED_DATA,
    "data.root": (),
    "data.validation": (),
    "data.test": (),
    "data.corrections": (),
    "noise.file": (),
    "corruptions": ("generate",),
}


def resolve_paths(raw: dict[str, Any], base: Path) -> None:
    """Make the relative paths of an unvalidated study absolute, in place."""
    for _, container, key in iter_path_fields(raw):
        container[key] = os.path.normpath(base / Path(container[key]).expanduser())


def iter_path_fields(raw: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield (dotted key, container, key) of each path and each `file.py:name`."""
    key: str | int
    for name, keywords in _PATH_KEYS.items():
        *section, key = name.split(".")
        container = raw.get(section[0]) if section else raw
        value = container.get(key) if isinstance(container, dict) else None
        if isinstance(value, str | Path) and value not in ("", *keywords):
            yield name, container, key
    for name in ("model", "trainable"):
        if is_code_reference(str(raw.get(name))):
            yield name, raw, name
    for index, model in enumerate(models := get_tuned_models(raw)):
        if is_code_reference(str(model)):
            yield "search.tune.model", models, index
    losses = raw["losses"] if isinstance(raw.get("losses"), list) else []
    for index, loss in enumerate(losses):
        container, key = (loss, "name") if isinstance(loss, dict) else (losses, index)
        if is_code_reference(str(loss.get("name") if isinstance(loss, dict) else loss)):
            yield "losses", container, key


def get_referenced_path(value: str) -> Path:
    """Return the path that `value`, a path or a `file.py:name`, refers to."""
    return split_reference(value)[0] if is_code_reference(value) else Path(value)


def validate_references(study: Study) -> None:
    """Raise InputError if a path, model or loss that `study` names does not exist."""
    for name, container, key in iter_path_fields(study.model_dump()):
        value = container[key]
        if not get_referenced_path(value).exists():
            keywords = f", or {', '.join(_PATH_KEYS[name])}" if _PATH_KEYS.get(name) else ""
            fix = f"give a path that exists (relative to the study file){keywords}"
            raise InputError(f"{name} is {value}, which does not exist; {fix}")

    if not study.trainable:
        for model in get_tuned_models(study.model_dump()):
            _validate_model(study, "search.tune.model holds", model)
        _validate_model(study, "model is", study.model)

    known, families = search_spaces.names(), [loss.family for loss in study.losses]
    for loss in study.losses:
        if loss.name not in known and not is_code_reference(loss.name):
            raise InputError(f"losses holds {loss.name}; {suggest_name(loss.name, known)}")
        if families.count(loss.family) > 1 or (loss.family == "ce") != (loss.name == "ce"):
            raise InputError(f"losses has two families called {loss.family}; give one a label")
    if (limit := study.search.max_trials) and limit < (minimum := len({"ce", *families})):
        raise InputError(f"search.max_trials is {limit}; give {minimum} or more, one for each loss")


def _validate_model(study: Study, subject: str, model: str) -> None:
    is_builtin = model in NETWORKS
    if not (is_builtin or model.startswith(HUB_PREFIXES) or is_code_reference(model)):
        fix = suggest_name(model, NETWORKS)
        raise InputError(f"{subject} {model}; {fix} (or timm/NAME, torchvision/NAME, FILE.py:f)")
    needs_weights = any(
        getattr(study.training, key) or study.search.tuned_settings.get(key, [False]) != [False]
        for key in ("pretrained", "frozen")
    )
    if is_builtin and needs_weights:
        raise InputError(
            f"{subject} {model}, which has no pretrained weights; remove training.pretrained "
            "and training.frozen, or give a model such as timm/resnet18.a1_in1k"
        )


MAX_BYTES = 16 * 2**20
_MAX_REPORTED_PROBLEMS = 20
_SYNTAX_HINTS = {
    "cannot start any token": "; indent with spaces, and remove or quote a leading `, @ or %",
    "mapping values are not allowed": (
        "; check the indentation, and that an ordinary space, not a no-break one, follows a colon"
    ),
}
_SHORT_REPR = reprlib.Repr(maxlevel=2, maxstring=80, maxother=80)
StudyInput = str | Path | Mapping[str, Any] | Study


def load_study(source: StudyInput, overrides: Sequence[str] = ()) -> Study:
    """Return the validated study, with absolute paths.

    Args:
        source: A study file's path, a preset's name, a mapping or a Study.
        overrides: Strings of the form `KEY=VALUE`, such as `noise.rate=0.2`.

    Raises:
        InputError: If the study is invalid. The message names the file, key, value and fix.
    """
    if isinstance(source, Study):
        label, raw = "study", source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        label, raw = "study", copy.deepcopy(dict(source))
    else:
        label, file = str(source), _find_study_file(source)
        raw = _read_study_file(file, label)
        if raw.get("name") is None:
            raw["name"] = re.sub(r"[^\w.-]+", "-", file.stem).strip(".-")[:80] or "study"
        if file.parent != presets.DIRECTORY:
            resolve_paths(raw, file.absolute().parent)
    for override in overrides:
        _apply_override(raw, override)
    resolve_paths(raw, Path.cwd())
    try:
        study = Study.model_validate(raw)
        validate_references(study)
    except ValidationError as error:
        errors = error.errors()[:_MAX_REPORTED_PROBLEMS]
        problems = dict.fromkeys(map(_format_validation_error, errors))
        raise InputError("\n".join(f"{label}: {problem}" for problem in problems)) from None
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    return study


def _find_study_file(source: str | Path) -> Path:
    if Path(source).is_file():
        return Path(source)
    if str(source) in presets.list_names():
        return presets.get_path(str(source))
    if Path(source).is_dir():
        raise InputError(f"{source} is a directory; write a study for it with: tuner init {source}")
    if Path(source).suffix:
        raise InputError(f"{source} does not exist; give a study file's path or a preset's name")
    fix = suggest_name(str(source), presets.list_names())
    raise InputError(f"{source} is neither a file nor a preset; {fix}")


def _read_study_file(file: Path, label: str) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise InputError(f"{label} is over {MAX_BYTES // 2**20} MB; give a YAML study file")
        raw = parse_yaml(file.read_bytes())
    except OSError as error:
        raise InputError(f"{label} cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if isinstance(error, LimitError):
            raise InputError(f"{label}{line}: {error.problem}") from None
        hint = next((fix for text, fix in _SYNTAX_HINTS.items() if text in str(error.problem)), "")
        raise InputError(f"{label}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{label} is not UTF-8 text ({cause}); save it as UTF-8") from None
    if not isinstance(raw, dict):
        raise InputError(f"{label} holds no keys; a study needs at minimum data: {{source: ...}}")
    return raw


def _apply_override(raw: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"--set {override}: give KEY=VALUE, such as noise.rate=0.2")
    try:
        value = text if key == "name" else parse_yaml(text.encode(errors="surrogateescape"))
    except LimitError as error:
        raise InputError(f"--set {key:.80}: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"--set {override:.200}: the value is not valid YAML; quote it") from None
    *parents, last = key.split(".")
    if len(parents) >= MAX_DEPTH:
        raise InputError(f"--set {key:.80}: nesting is over {MAX_DEPTH} levels deep")
    for parent in parents:
        if raw.get(parent) is None:
            raw[parent] = {}
        raw = raw[parent]
        if not isinstance(raw, dict):
            raise InputError(f"--set {override}: {parent} has no keys; set it whole")
    raw[last] = value


def _format_validation_error(problem: Mapping[str, Any]) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    section, field, depth = _locate_field(problem["loc"])
    parts = problem["loc"][:depth]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)[1:]
    value_text = _SHORT_REPR.repr(problem["input"])
    if field is None:
        fix = suggest_name(str(parts[-1]), section.model_fields)
        return f"{key} (set to {value_text:.80}) is not a key; {fix}"
    choices = typing.get_args(field.annotation)
    rule = field.description
    fix = f"give {rule}" if rule else suggest_name(value_text.strip("'"), choices)
    if problem["type"] == "missing":
        return f"{key} is missing; {fix}"
    if problem["type"] == "value_error" and str(problem["ctx"]["error"]):
        return f"{key}: {problem['ctx']['error']}"
    verb = "holds" if depth < len(problem["loc"]) else "is"
    return f"{key} {verb} {value_text:.80}; {fix}"


def _locate_field(location: Sequence[str | int]) -> tuple[type[BaseModel], FieldInfo | None, int]:
    """Return an error's section and field, and the length of their prefix in `location`."""
    section: type[BaseModel] = Study
    inner: type[BaseModel] | None = Study
    field, depth = None, 0
    for index, part in enumerate(location):
        if inner is None:
            break
        if isinstance(part, str) or field is None:
            section, field, depth = inner, inner.model_fields.get(str(part)), index + 1
            kinds = (field.annotation, *typing.get_args(field.annotation)) if field else ()
            sections = [k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)]
            inner = sections[0] if sections else None
    return section, field, depth
