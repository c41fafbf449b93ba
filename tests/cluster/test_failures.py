import errno

import pytest

from tuner.cluster.failures import classify_exception


@pytest.mark.parametrize(
    ("error", "expected_cause"),
    [
        (ValueError("bad shape"), "trial"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "out_of_memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out_of_memory"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "node_failure"),
        (OSError(errno.ESTALE, "Stale file handle"), "node_failure"),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), "disk_full"),
    ],
)
def test_classify_exception(error, expected_cause):
    assert classify_exception(error) == expected_cause
