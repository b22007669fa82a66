import os

import pytest

from reprise_kernels import system
from reprise_kernels.devices import open_kernels
from reprise_kernels.probe import LIMITS

MIB = 2**20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(own, files):
        for name, text in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    return write


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "90 1"}, 8),
        ("0::/job/step", {"job/cpu.max": "1 100000", "job/step/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_a_containers_quota_bounds_the_cores(cgroups, own, files, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    cgroups(own, files)
    assert system.usable_cores() == cores


def version_2(folder, limit):
    stat = f"anon 1\nactive_file {10 * MIB}\ninactive_file {20 * MIB}"
    return {f"{folder}memory.max": limit, f"{folder}memory.current": 70 * MIB, f"{folder}memory.stat": stat}


VERSION_1 = {
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 70 * MIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * MIB}",
}


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", version_2("", 100 * MIB)),
        ("0::/job/step", version_2("job/", 100 * MIB) | version_2("job/step/", "max")),
        ("4:memory:/docker/1\n0::/", VERSION_1),
    ],
    ids=["Kubernetes", "Slurm", "Docker with cgroup v1"],
)
def test_a_containers_limit_bounds_the_kv_cache(cgroups, own, files):
    cgroups(own, files)
    assert open_kernels("cpu", "bfloat16", LIMITS, 1).cache_budget(1) == 30 * MIB
    assert system.usable_memory(MIB) == MIB
