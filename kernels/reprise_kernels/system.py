"""What this process has of its machine. The driver imports this, so it needs the standard library only."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# The files of the limit and the use, and the prefix of the figures in memory.stat: for cgroup v2, and for v1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def usable_cores() -> int:
    """A container's quota can be far below the cores that it sees."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory(free_on_host: int) -> int:
    """The bytes that can still be taken within the limit of a container or a scheduler. Cached files count as free."""
    free = free_on_host
    for group in _cgroups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                limit, used = int((group / limit_file).read_text()), int((group / use_file).read_text())
                figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                cached = sum(int(figures.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                free = min(free, limit - used + cached)
    return max(free, 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, since each may set a limit."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.is_file() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 names none
            mount = _CGROUPS / controller if controllers else _CGROUPS
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def user_cache() -> Path:
    """Reprise's folder in the user's cache. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reprise"
