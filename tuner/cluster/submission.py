"""Submitting a study through Ray's Jobs API, with a bundle of its code and data."""

import json
import logging
import os
import re
import secrets
import shlex
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from tuner.cluster import job, ray_compat
from tuner.cluster.runtime import make_authentication_error
from tuner.data.sources import table
from tuner.errors import InputError, StudyError
from tuner.fileio import FORMAT_VERSION
from tuner.spec.loader import iter_path_fields
from tuner.spec.schema import Study
from tuner.user_code import is_code_reference, split_reference

logger = logging.getLogger(__name__)

# Ray rejects a package of 512 MB.
MAX_BUNDLE_BYTES = 400 * 2**20
# Ray passes the study in one environment variable, which Linux limits to 128 kB.
_MAX_STUDY_BYTES = 100_000
_POLL_SECONDS = 1.0
# Ray runs this in a shell, whose PATH may not contain the interpreter that Ray uses.
_ENTRYPOINT = (
    f"for python in python {shlex.quote(sys.executable)} python3; do "
    '"$python" -Pc "import tuner" 2>/dev/null && exec "$python" -Pm tuner.cluster.job; done; '
    'echo "error: the head node has no tuner; install it for the python on its PATH"; exit 2'
)


def write_bundle(study: Study, base_directory: Path, bundle_path: Path) -> dict[str, Any]:
    """Write the files that `study` references in `base_directory` to the zip `bundle_path`.

    Returns:
        The study's settings, with each bundled path made relative. A path that is outside
        `base_directory` or exceeds MAX_BUNDLE_BYTES is unchanged, and must exist on the cluster.
    """
    settings = study.model_dump(mode="json", exclude_unset=True)
    file_sizes: dict[Path, int] = {}
    for name, container, key in iter_path_fields(settings):
        value = container[key]
        if not Path(value).is_relative_to(base_directory):
            continue
        new_sizes, total_bytes = {}, sum(file_sizes.values())
        for path in _iter_referenced_files(value, study):
            if path not in file_sizes and path not in new_sizes:
                new_sizes[path] = path.stat().st_size
                total_bytes += new_sizes[path]
            is_too_large = total_bytes > MAX_BUNDLE_BYTES
            if is_too_large or not path.is_relative_to(base_directory):
                limit = f"over {MAX_BUNDLE_BYTES // 2**20} MB"
                reason = limit if is_too_large else f"partly outside {base_directory}"
                message = "%s is %s, so it is not uploaded; the cluster must be able to read %s."
                logger.warning(message, name, reason, value)
                break
        else:
            file_sizes |= new_sizes
            container[key] = f"./{Path(value).relative_to(base_directory)}"
    with zipfile.ZipFile(bundle_path, "w") as archive:
        # Ray identifies a package by its content. Without timestamps, equal files upload once.
        archive.writestr(zipfile.ZipInfo(".tuner"), "")
        for path in sorted(file_sizes):
            entry = zipfile.ZipInfo(str(path.relative_to(base_directory)))
            archive.writestr(entry, path.read_bytes())
    return settings


def _iter_referenced_files(value: str, study: Study) -> Iterator[Path]:
    path = Path(value)
    if is_code_reference(value):
        # The code may import the modules and packages in its directory.
        directory = split_reference(value)[0].parent
        yield from directory.glob("*.py")
        for init_path in directory.glob("*/__init__.py"):
            yield from init_path.parent.rglob("*.py")
    elif path.is_dir():
        for parent, subdirectories, filenames in os.walk(path, followlinks=True):
            subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
            visible_paths = (Path(parent, name) for name in filenames if not name.startswith("."))
            yield from filter(Path.is_file, visible_paths)
    else:
        yield path
        if table.is_table(value) and value != getattr(study.noise, "file", None):
            roots = [Path(study.data.root)] if study.data.root else []
            images = table.list_image_paths(path, study.data, [path.parent, *roots])
            yield from (image for image in images if not any(map(image.is_relative_to, roots)))


@contextmanager
def connect_to_jobs_api(address: str) -> Iterator[JobsClient]:
    """Yield a client for the Jobs API at `address`, and translate the errors of its requests.

    Raises:
        InputError: If `address` is not an HTTP URL.
        StudyError: If a request fails or the cluster rejects the token.
    """
    if not re.fullmatch(r"https?://[^@\s]+", address):
        raise InputError("--address is not a Jobs API URL; expected one such as http://head:8265")
    for name in ("ray.dashboard", "ray.dashboard.modules.dashboard_sdk"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        yield JobsClient(ray_compat.create_jobs_client(address))
    except AuthenticationError:
        raise make_authentication_error(address) from None
    except (OSError, RuntimeError) as error:
        if isinstance(error, StudyError) or getattr(error, "filename", None):
            raise
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise StudyError(
            f"the request to {address} failed: {reason}; check --address and the head node"
        ) from None


class JobsClient:
    """Submits, follows and stops the Ray jobs that run studies."""

    def __init__(self, client: JobSubmissionClient) -> None:
        self._client = client

    def submit(self, study: Study, base_directory: Path, db: str | None, home: str | None) -> str:
        """Submit `study` with its files in `base_directory`, and return the job's ID.

        If `db` or `home` is None, the job uses TUNER_DB or TUNER_HOME of the head node.

        Raises:
            InputError: If the study's settings are too large to submit.
            StudyError: If a job is already running the study.
        """
        if active_ids := self._list_active_job_ids(study.name):
            raise StudyError(
                f"{study.name} is being run by the job {active_ids[0]}; "
                f"wait for it, or run: tuner stop {study.name}"
            )
        with tempfile.TemporaryDirectory() as directory:
            bundle_path, key_module = Path(directory, "files.zip"), Path(directory, job.KEY_MODULE)
            settings_json = json.dumps(write_bundle(study, base_directory, bundle_path))
            if len(json.dumps(settings_json)) > _MAX_STUDY_BYTES:
                raise InputError(
                    f"the study is over {_MAX_STUDY_BYTES // 1000} kB; use tuner run --address"
                )
            metadata = {
                "tuner_format": str(FORMAT_VERSION),
                "tuner_study": study.name,
                "tuner_spec": settings_json,
            }
            metadata |= {"tuner_home": home} if home else {}
            runtime_env: dict[str, Any] = {
                "working_dir": str(bundle_path),
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "30"},
            }
            if db:
                # Ray lists and logs a job's metadata, so the URL is masked and its key is uploaded.
                key = secrets.token_bytes(len(db.encode()))
                key_module.mkdir()
                (key_module / "__init__.py").write_text(key.hex())
                metadata["tuner_db"] = job.xor_bytes(db.encode(), key).hex()
                runtime_env["py_modules"] = [str(key_module)]
            return self._client.submit_job(
                entrypoint=_ENTRYPOINT,
                submission_id=f"tuner-{secrets.token_hex(6)}",
                runtime_env=runtime_env,
                metadata=metadata,
            )

    def wait_until_running(self, job_id: str, study_name: str) -> None:
        """Wait until the job has passed its checks, and log its output up to that point.

        Raises:
            InputError: If the job rejected the study.
            StudyError: If the job ended for another reason.
        """
        job_log, output, line_count = "", "", 0
        for chunk in self._follow_log(job_id):
            job_log += chunk
            output = "\n".join(ray_compat.remove_ray_log_lines(job_log.rpartition("\n")[0]))
            lines = re.split(r"^error: ", output, flags=re.M)[0].splitlines()
            for line in lines[line_count:]:
                logger.info("%s", line)
                if line.startswith(f"{study_name} is running on "):
                    return
            line_count = len(lines)
        details = self._client.get_job_info(job_id)
        reason = re.split(r"^error: ", output, flags=re.M)[-1] or details.message
        error_type = InputError if details.driver_exit_code == 2 else StudyError
        raise error_type(f"on the cluster, {reason}")

    def logs(self, study_name: str, follow: bool) -> Iterator[str]:
        """Yield the log of the study's latest job. With `follow`, continue until the job ends."""
        if not (jobs := self._list_jobs(study_name)):
            raise InputError(
                f"the cluster has no job for {study_name}; check the name and --address"
            )
        job_id = str(max(jobs, key=lambda details: details.start_time or 0).submission_id)
        yield from self._follow_log(job_id) if follow else [self._client.get_job_logs(job_id)]

    def stop(self, study_name: str) -> bool:
        """Stop the study's jobs and wait until they have ended. Return whether any was running."""
        active_ids = self._list_active_job_ids(study_name)
        for job_id in active_ids:
            self._client.stop_job(job_id)
        while self._list_active_job_ids(study_name):
            time.sleep(_POLL_SECONDS)
        return bool(active_ids)

    def _follow_log(self, job_id: str) -> Iterator[str]:
        offset = 0
        while True:
            has_ended = self._client.get_job_status(job_id).is_terminal()
            job_log = self._client.get_job_logs(job_id)
            yield job_log[offset:]
            if has_ended:
                return
            offset = len(job_log)
            time.sleep(_POLL_SECONDS)

    def _list_jobs(self, study_name: str) -> list[JobDetails]:
        return [
            details
            for details in self._client.list_jobs()
            if details.submission_id and (details.metadata or {}).get("tuner_study") == study_name
        ]

    def _list_active_job_ids(self, study_name: str) -> list[str]:
        jobs = self._list_jobs(study_name)
        return [str(details.submission_id) for details in jobs if not details.status.is_terminal()]
