"""Writing a model directory atomically, and checking that it needs none of the user's files."""

import errno
import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from tuner.errors import InputError, StudyError
from tuner.models.classifier import (
    CHECKPOINT_DIRECTORY,
    METADATA_FILE,
    SOURCE_FILE,
    WEIGHTS_FILE,
    ModelMetadata,
    build_network,
    load_model,
    redirect_checkpoints,
)
from tuner.user_code import is_code_reference, read_local_modules, split_reference, unload_reference

_PACKAGE_ROOT = Path(__file__).resolve().parents[2]
_TIMEOUT_SECONDS = 600
_SCRIPT = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from tuner.models.export import _load_isolated; _load_isolated(*sys.argv[2:])"
)


def check_self_contained(model_directory: Path, source_file: Path) -> None:
    """Raise InputError unless the model predicts without the files beside `source_file`."""
    paths = (_PACKAGE_ROOT, model_directory.resolve(), source_file.parent.resolve())
    with tempfile.TemporaryDirectory() as working_directory:
        try:
            result = subprocess.run(
                [sys.executable, "-P", "-c", _SCRIPT, *map(str, paths)],
                cwd=working_directory,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"{source_file} did not load in {_TIMEOUT_SECONDS} seconds") from None
    if result.returncode:
        cause = (result.stderr.strip() or f"exit code {result.returncode}").splitlines()[-1]
        raise InputError(
            f"the export of {source_file} does not load without the original files: {cause}. "
            "Only the modules that it imports from its own directory, and the files that it passes "
            "by path to torch.load, safetensors.torch.load_file or numpy.load, are exported"
        )


def _load_isolated(model_directory: str, source_directory: str) -> None:
    allowed_directories = [
        *(model_directory, sys.prefix, sys.base_prefix, site.getusersitepackages()),
        *(_PACKAGE_ROOT / "tuner", _PACKAGE_ROOT / "search_spaces", Path.home() / ".cache"),
        *map(os.environ.get, ("HF_HOME", "TORCH_HOME")),
    ]
    allowed = [Path(directory).resolve() for directory in allowed_directories if directory]

    def reject_original_files(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        path = Path(os.path.realpath(os.fsdecode(arguments[0])))
        is_original = path.is_relative_to(source_directory) and path.is_file()
        if is_original and not any(map(path.is_relative_to, allowed)):
            raise FileNotFoundError(errno.ENOENT, "not in the exported directory", str(path))

    sys.addaudithook(reject_original_files)
    model = load_model(model_directory)
    model.predict([np.zeros(model.metadata.image_shape, np.uint8)])


def write_model_files(
    directory: Path, metadata: ModelMetadata, weights: Mapping[str, Tensor]
) -> ModelMetadata:
    """Write the weights and the user's code. Returns metadata that lists them."""
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()}
    # save_file would create the file with mode 0600.
    (directory / WEIGHTS_FILE).write_bytes(safetensors.torch.save(tensors))
    if is_code_reference(metadata.model):
        metadata = replace(metadata, model=_copy_user_files(directory, metadata))
    return replace(metadata, files=_list_files(directory))


def write_model_metadata(directory: Path, metadata: ModelMetadata) -> None:
    text = json.dumps(asdict(metadata), indent=2, ensure_ascii=False)
    (directory / METADATA_FILE).write_text(f"{text}\n", "utf-8")


def check_collisions(directory: Path, new_files: list[str], old_files: list[str]) -> None:
    """Raise InputError if one of `new_files` exists and is not one of `old_files`."""
    for name in new_files:
        if name not in old_files and os.path.lexists(directory / name):
            raise InputError(
                f"-o {directory} holds {name}, which is not part of an earlier export of this "
                "study; give another directory"
            )


@contextmanager
def stage_directory(directory: Path, old_files: list[str]) -> Iterator[Path]:
    """Yield an empty directory, whose files replace `old_files` in `directory` on success.

    On any failure, `directory` keeps its previous files.
    """
    is_new = not directory.exists()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".model.", directory) as temporary:
            staging_directory = Path(temporary, "new")
            staging_directory.mkdir()
            yield staging_directory
            _commit_files(staging_directory, directory, Path(temporary, "old"), old_files)
    except OSError as error:
        raise StudyError(f"-o {directory} cannot be written ({error}); it is unchanged") from error
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


def _commit_files(
    staging_directory: Path, directory: Path, backup_directory: Path, old_files: list[str]
) -> None:
    new_files = _list_files(staging_directory)
    check_collisions(directory, new_files, old_files)
    for name in new_files:
        with (staging_directory / name).open("rb") as file:
            os.fsync(file.fileno())
    # model.json leaves first and arrives last, so a directory that has it is never a mixture.
    present_files = [name for name in old_files if (directory / name).is_file()]
    present_files.sort(key=lambda name: name != METADATA_FILE)
    new_files.sort(key=lambda name: name == METADATA_FILE)
    moves = [(directory / name, backup_directory / name) for name in present_files]
    moves += [(staging_directory / name, directory / name) for name in new_files]
    completed_moves = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
            completed_moves.append((source, destination))
    except BaseException:
        for source, destination in reversed(completed_moves):
            destination.rename(source)
        raise


def _copy_user_files(directory: Path, metadata: ModelMetadata) -> str:
    """Copy the model's file, local modules and checkpoints. Returns the relative reference."""
    file, function_name = split_reference(metadata.model)
    modules = read_local_modules(file)
    has_collision = SOURCE_FILE in modules or any(name.startswith("network/") for name in modules)
    entry_name = file.name if has_collision else SOURCE_FILE
    for name, source in (modules | {entry_name: file.read_bytes()}).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(source)

    def copy_checkpoint(path: Path) -> Path:
        if path.is_file():
            (directory / CHECKPOINT_DIRECTORY).mkdir(exist_ok=True)
            shutil.copyfile(path, directory / CHECKPOINT_DIRECTORY / path.name)
        return path

    unload_reference(metadata.model)
    with redirect_checkpoints(copy_checkpoint):
        build_network(metadata)
    return f"{entry_name}:{function_name}"


def _list_files(directory: Path) -> list[str]:
    files = filter(Path.is_file, directory.rglob("*"))
    return sorted(file.relative_to(directory).as_posix() for file in files)
