"""The entrypoint of a submitted job, which unpacks the study and restarts a killed driver."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import yaml

from tuner.cluster import ray_compat
from tuner.errors import InputError, StudyError
from tuner.fileio import atomic_write, check_format_version, hash_json
from tuner.store.database import Database, validate_storage_location

KEY_MODULE = "tuner_pad"
"""The module that holds the key to the masked database URL. It is not part of the job's details."""
_MAX_RESTARTS = 5


def xor_bytes(data: bytes, key: bytes) -> bytes:
    """Mask or unmask `data` with a one-time `key` of the same length."""
    return bytes(left ^ right for left, right in zip(data, key, strict=True))


def main() -> int:
    """Run the submitted study on the head node, and return the exit code."""
    metadata = ray_compat.pop_job_metadata("tuner_db", "tuner_spec")
    check_format_version(int(metadata["tuner_format"]), "the submission")
    if "tuner_home" in metadata:
        os.environ["TUNER_HOME"] = metadata["tuner_home"]
    if "tuner_db" in metadata and (module := find_spec(KEY_MODULE)):
        key_path = Path(str(module.origin))
        url = xor_bytes(bytes.fromhex(metadata["tuner_db"]), bytes.fromhex(key_path.read_text()))
        os.environ["TUNER_DB"] = url.decode()
        key_path.unlink()
    database = Database()
    validate_storage_location(database)
    uploads_directory = database.get_uploads_directory(metadata["tuner_study"])
    study_path = _unpack_bundle(uploads_directory, json.loads(metadata["tuner_spec"]))

    arguments = ["run", str(study_path), "--address", os.environ["RAY_ADDRESS"]]
    for _ in range(_MAX_RESTARTS + 1):
        exit_code = subprocess.call([sys.executable, "-P", "-m", "tuner", *arguments])
        if exit_code >= 0 or exit_code == -signal.SIGTERM:
            return abs(exit_code)
        print(f"The driver was killed by {signal.Signals(-exit_code).name}.", file=sys.stderr)
    raise StudyError(
        f"the driver was killed {_MAX_RESTARTS + 1} times; check the head node's memory"
    )


def _unpack_bundle(uploads_directory: Path, study: dict[str, object]) -> Path:
    """Copy the job's files, which Ray deletes when it ends, and return the study file's path."""
    directory = uploads_directory / ray_compat.get_working_directory_digest()
    if not directory.exists():
        uploads_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=uploads_directory) as staging_directory:
            Path(shutil.copytree(Path.cwd(), Path(staging_directory, "files"))).rename(directory)
    study_path = directory / f"study-{hash_json(study)[:8]}.yaml"
    with atomic_write(study_path) as temporary_path:
        temporary_path.write_text(yaml.safe_dump(study))
    return study_path


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InputError, StudyError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
