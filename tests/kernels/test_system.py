import os

import pytest

from reprise_kernels import system


@pytest.mark.parametrize(
    ("quota", "cores"), [(None, 8), ("max 100000\n", 8), ("250000 100000\n", 3), ("1 100000\n", 1), ("90 1\n", 8)]
)
def test_a_containers_quota_bounds_the_cores(quota, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(system, "_CPU_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert system.usable_cores() == cores
