"""Running studies: validation, the main loop and shutdown."""

import logging
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from tuner.artifacts import StudyDirectory
from tuner.cluster import local_node
from tuner.driver.controller import StudyController
from tuner.driver.scheduler import PackScheduler
from tuner.driver.validation import describe_dataset, resolve_study, validate_config
from tuner.errors import StudyError
from tuner.protocols import Executor
from tuner.report.progress import ProgressDisplay
from tuner.spec.schema import Study
from tuner.store.database import Database, validate_storage_location
from tuner.store.lock import acquire_study_lock
from tuner.store.writer import StudyWriter

logger = logging.getLogger(__name__)

type RayTarget = str | local_node.LocalNode | None

# Other studies write to the cache too, so only partial files of this age are abandoned.
_STALE_CACHE_FILE_SECONDS = 24 * 3600


def run_studies(studies: Mapping[str, Study], database: Database, address: str | None) -> None:
    """Run or resume studies on one set of workers: one study, or the rates of its sweep.

    Args:
        studies: The studies by stored name.
        address: A Ray cluster's address, or None for this machine.

    Raises:
        InputError: If a study is invalid, or conflicts with the stored study of its name.
        StudyError: If another driver runs it, or it fails.
    """
    first_study = next(iter(studies.values()))
    # The quick checks come before the data, which can take minutes to prepare.
    validate_config(first_study, is_local=address is None)
    validate_storage_location(database)
    if database.exists():
        with acquire_study_lock(database, first_study.name):
            pass
    with ExitStack() as stack:
        target, node_count = _start_or_join_ray(stack, first_study, database, address)
        resolved = [
            resolve_study(study, database, name if name != study.name else None)
            for name, study in studies.items()
        ]
        if dataset := resolved[0].dataset:
            for line in (describe_dataset(dataset), *dataset.notices):
                logger.info("%s", line)
        writer = stack.enter_context(closing(StudyWriter(database, first_study.name)))
        controllers = [StudyController(study, writer) for study in resolved]
        for controller in controllers:
            _remove_stale_files(controller.directory, database.cache)
            controller.start_study()
        if node_count:
            logger.info(
                "%s is running on %d node%s.", first_study.name, node_count, "s" * (node_count > 1)
            )
        try:
            _run_tasks(controllers, target)
        except BaseException as error:
            for controller in controllers:
                controller.abort_study(error)
            raise
        for controller in controllers:
            controller.finalize_study()
    for controller in controllers:
        if controller.metadata.error:
            raise StudyError(f"{controller.name}: {controller.metadata.error}")


def create_executor(study: Study, target: RayTarget, directory: StudyDirectory) -> Executor:
    """Return the executor that `resources.executor` names."""
    if study.resources.executor == "in_process":
        from tuner.cluster.local_executor import InProcessExecutor

        return InProcessExecutor(study.resources)
    from tuner.cluster.tune_executor import RayTuneExecutor

    return RayTuneExecutor(study.resources, target, directory.scratch)


def _start_or_join_ray(
    stack: ExitStack, study: Study, database: Database, address: str | None
) -> tuple[RayTarget, int]:
    """Return the executor's target and the cluster's usable node count, which is 0 if local.

    A local Ray instance starts in the background, while the caller prepares the data.
    """
    if address is None and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        if study.resources.executor == "in_process":
            return None, 0
        return stack.enter_context(local_node.LocalNode(study.resources)), 0
    from tuner.cluster.preflight import check_cluster
    from tuner.cluster.runtime import connect_to_ray

    stack.enter_context(connect_to_ray(address))
    return address, check_cluster(study, database.home)


def _run_tasks(controllers: Sequence[StudyController], target: RayTarget) -> None:
    metadata = [controller.metadata for controller in controllers]
    with ProgressDisplay() as display:
        scheduler = PackScheduler(controllers, partial(display.update, metadata))
        if not scheduler.is_finished:
            display.update(metadata, None)
            executor = create_executor(controllers[0].study, target, controllers[0].directory)
            executor.run_tasks(scheduler)


def _remove_stale_files(directory: StudyDirectory, cache_directory: Path) -> None:
    """Remove what a killed run left behind. The caller must hold the study's lock."""
    shutil.rmtree(directory.scratch, ignore_errors=True)
    for path in directory.root.rglob(".*.partial"):
        path.unlink(missing_ok=True)
    for path in cache_directory.rglob(".*.partial"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _STALE_CACHE_FILE_SECONDS:
                path.unlink()
