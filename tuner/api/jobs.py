"""Submitting, watching and stopping studies on a cluster; deleting studies and cached files."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_state_path

from tuner.api import HomeDirectory, log_to_stderr
from tuner.errors import InputError
from tuner.fileio import read_archive, write_archive
from tuner.spec.loader import StudyInput, load_study
from tuner.spec.schema import NAME_PATTERN
from tuner.store.database import Database
from tuner.store.lock import get_study_state
from tuner.store.reader import find_study, get_study

if TYPE_CHECKING:
    from tuner.store.cache import CacheEntry

logger = logging.getLogger(__name__)


@log_to_stderr()
def submit(
    study: StudyInput,
    overrides: Sequence[str] = (),
    *,
    address: str,
    db: str | None = None,
    home: HomeDirectory = None,
) -> str:
    """Start or resume a study as a Ray job, and wait until it has passed its checks.

    Args:
        study: As for `run`. The code and data that it names in its own directory are uploaded.
        address: The URL of Ray's Jobs API, such as `http://head:8265`.

    Returns:
        The study's name.

    Raises:
        InputError: If the study is invalid, here or on the cluster.
        StudyError: If the cluster cannot be reached, or runs the study already.
    """
    loaded_study = load_study(study, overrides)
    Database(db, home)  # A malformed URL is refused here, before it is sent.
    is_file = isinstance(study, str | Path) and Path(study).is_file()
    parent = Path(str(study)).absolute().parent if is_file else Path.cwd()
    base_directory = Path(os.path.normpath(parent))
    db, home = db or os.environ.get("TUNER_DB"), home or os.environ.get("TUNER_HOME")
    from tuner.cluster.submission import connect_to_jobs_api

    with connect_to_jobs_api(address) as client:
        job_id = client.submit(loaded_study, base_directory, db, str(home) if home else None)
        write_archive(_get_address_path(loaded_study.name), {}, {"address": address})
        logger.info("Submitted as %s. Waiting for its checks; Ctrl-C leaves it running.", job_id)
        client.wait_until_running(job_id, loaded_study.name)
    return loaded_study.name


def logs(name: str, follow: bool = False, *, address: str | None = None) -> Iterator[str]:
    """Yield the output of a study's latest job, in pieces.

    Args:
        follow: Whether to continue until the job ends.
        address: The URL of Ray's Jobs API. The default is where this machine submitted the study.

    Raises:
        InputError: If the study was not submitted.
    """
    address = address or _read_address(name)
    from tuner.cluster.submission import connect_to_jobs_api

    with connect_to_jobs_api(address) as client:
        yield from client.logs(name, follow)


def stop(
    name: str, *, address: str | None = None, db: str | None = None, home: HomeDirectory = None
) -> bool:
    """Stop a submitted study. Submitting it again resumes it.

    Returns:
        Whether it was running.

    Raises:
        InputError: If the study is unknown, or is run by a driver that is not a Ray job.
    """
    if address or _get_address_path(name).exists():
        from tuner.cluster.submission import connect_to_jobs_api

        with connect_to_jobs_api(address or _read_address(name)) as client:
            if client.stop(name):
                return True
        snapshot = find_study(database := Database(db, home), name)
    else:
        snapshot = get_study(database := Database(db, home), name)
    if snapshot and get_study_state(database, snapshot) == "running":
        raise InputError(
            f"{name} is being run by {snapshot.metadata.driver}; "
            "press Ctrl-C there, send it SIGTERM or, if it was submitted, give --address"
        )
    return False


@log_to_stderr()
def delete(name: str, *, db: str | None = None, home: HomeDirectory = None) -> None:
    """Remove a study's trials, its sweeps, and the files that no other database uses.

    Raises:
        InputError: If the study is unknown.
        StudyError: If it is running.
    """
    from tuner.store.writer import delete_study

    for directory, reason in delete_study(Database(db, home), name).items():
        logger.info("%s was kept: %s.", directory, reason)


def cache(
    clear: bool = False,
    everything: bool = False,
    *,
    db: str | None = None,
    home: HomeDirectory = None,
) -> list["CacheEntry"]:
    """List the cache of decoded images, features and corrupted sets, or free it.

    Args:
        clear: Whether to delete the entries that no stored study uses.
        everything: With `clear`, whether to delete the used entries that can be rebuilt too.

    Returns:
        The entries, largest first; with `clear`, those that were deleted.
    """
    from tuner.store.cache import clear_cache, list_cache_entries

    database = Database(db, home)
    return clear_cache(database, everything) if clear else list_cache_entries(database)


def _get_address_path(name: str) -> Path:
    """Return the file that records a submission. TUNER_HOME may exist only on the cluster."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f"{name} is not a study's name; list them with: tuner status")
    return user_state_path("tuner") / "submitted" / f"{name}.npz"


def _read_address(name: str) -> str:
    if not (path := _get_address_path(name)).exists():
        raise InputError(f"{name} was not submitted from here; give --address http://head:8265")
    return read_archive(path)[1]["address"]
