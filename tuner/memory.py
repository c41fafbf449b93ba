"""The memory that a worker may use, within the limits of its container or SLURM job."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT, _PROC_ROOT = Path("/sys/fs/cgroup"), Path("/proc")


def get_memory_per_cpu() -> int:
    """Return the bytes of memory per CPU: the machine's or the cgroup's, whichever is lower."""
    machine_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory_limits = [
        *_read_cgroup_values("", "memory.max"),
        *_read_cgroup_values("memory", "memory.limit_in_bytes"),
    ]
    cpu_quotas = [
        *_read_cgroup_values("", "cpu.max"),
        *zip(
            (values[0] for values in _read_cgroup_values("cpu", "cpu.cfs_quota_us")),
            (values[0] for values in _read_cgroup_values("cpu", "cpu.cfs_period_us")),
            strict=False,
        ),
    ]
    # An unlimited value is "max" in cgroup v2, and -1 or a huge number in v1.
    limit_bytes = min([machine_bytes, *(int(text) for [text] in memory_limits if text.isdigit())])
    cpu_counts = [int(quota) // int(period) for quota, period in cpu_quotas if quota.isdigit()]
    cpu_count = max(min([os.process_cpu_count() or 1, *cpu_counts]), 1)
    return min(machine_bytes // (os.cpu_count() or 1), limit_bytes // cpu_count)


def count_oom_kills() -> int:
    """Return the number of processes that the kernel has killed for memory since boot, or 0."""
    match = re.search(r"^oom_kill (\d+)", _read_text(_PROC_ROOT / "vmstat"), re.MULTILINE)
    return int(match[1]) if match else 0


def _read_cgroup_values(controller: str, filename: str) -> Iterator[list[str]]:
    """Yield the fields of `filename` in this process's cgroup and in each of its ancestors.

    `controller` names a cgroup v1 hierarchy, or is empty for cgroup v2.
    """
    for line in _read_text(_PROC_ROOT / "self/cgroup").splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if controller in controllers.split(","):
            path = Path(cgroup.lstrip("/"))
            for directory in (path, *path.parents):
                if text := _read_text(_CGROUP_ROOT / controller / directory / filename):
                    yield text.split()


def _read_text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""
