import pytest

from tuner import memory

GIB = 2**30


@pytest.mark.parametrize(
    ("cgroup", "files", "usable_cpu_count", "expected_gib"),
    [
        ("", {}, 64, 8),
        ("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, 64, 8),
        ("0::/", {"memory.max": 4 * GIB, "cpu.max": "200000 100000"}, 64, 2),
        ("0::/", {"memory.max": 4 * GIB, "cpu.max": "50000 100000"}, 64, 4),
        ("0::/job/step", {"job/memory.max": 16 * GIB, "job/step/memory.max": "max"}, 4, 4),
        ("0::/job", {"job/memory.max": 256 * GIB}, 4, 8),
        (
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
            {
                "memory/memory.limit_in_bytes": 6 * GIB,
                "cpu/cpu.cfs_quota_us": 200000,
                "cpu/cpu.cfs_period_us": 100000,
            },
            64,
            3,
        ),
    ],
)
def test_get_memory_per_cpu_applies_cgroup_limits(
    tmp_path, monkeypatch, cgroup, files, usable_cpu_count, expected_gib
):
    for name, value in (files | {"self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(value))
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_PROC_ROOT", tmp_path)
    monkeypatch.setattr("os.sysconf", {"SC_PAGE_SIZE": GIB, "SC_PHYS_PAGES": 512}.get)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.process_cpu_count", lambda: usable_cpu_count)
    assert memory.get_memory_per_cpu() == expected_gib * GIB
