"""Classification of pack failures, which decides whether a failure counts against a task."""

import errno
import site
import sysconfig
import traceback
from pathlib import Path

from tuner.fileio import CorruptFileError
from tuner.protocols import FailureCause
from tuner.trial import PackRequest

# torch raises a plain RuntimeError for most of these conditions, so only the text identifies them.
_OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory", "low on memory", "alloc_failed")
_GPU_FAULT_TEXTS = ("ecc error", "busy or unavailable", "no cuda gpus", "driver version", "nvlink")
_NODE_ERRNOS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


def classify_exception(error: BaseException) -> FailureCause:
    """Return the cause of an exception that was raised during training."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "disk_full"
    if isinstance(error, MemoryError):
        return "out_of_memory"
    if cause := classify_error_text(str(error)):
        return cause
    if isinstance(error, OSError) and error.errno not in _NODE_ERRNOS and is_from_user_code(error):
        return "trial"
    return "node_failure" if isinstance(error, OSError | CorruptFileError) else "trial"


def classify_error_text(error_text: str) -> FailureCause | None:
    """Return the cause if `error_text` reports exhausted memory or a GPU fault, otherwise None."""
    error_text = error_text.lower()
    if any(text in error_text for text in _OUT_OF_MEMORY_TEXTS):
        return "out_of_memory"
    return "node_failure" if any(text in error_text for text in _GPU_FAULT_TEXTS) else None


def is_from_user_code(error: BaseException) -> bool:
    """Return whether `error` was raised in a call from this package to the user's code."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        path = Path(frame.f_code.co_filename)
        if path.is_relative_to(_PACKAGE_DIRECTORY):
            break
        if path.is_absolute() and not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES)):
            return True
    return False


def is_cache_deleted(error: BaseException, request: PackRequest) -> bool:
    """Return whether `error` concerns the cache, on a node that can read the study's files."""
    if classify_exception(error) == "disk_full" or not request.directory.dataset.exists():
        return False
    is_missing_file = isinstance(error, FileNotFoundError) or not isinstance(error, OSError)
    return not request.cache.exists() or (is_missing_file and f"{request.cache}/" in str(error))
