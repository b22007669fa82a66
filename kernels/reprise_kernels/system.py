"""What this process has of its machine. The driver imports this, so it needs the standard library only."""

from __future__ import annotations

import os
from pathlib import Path

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """A container's quota can be far below the cores that it sees."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, _, period = (_CPU_QUOTA.read_text() if _CPU_QUOTA.is_file() else "max").partition(" ")
    return cores if quota == "max" else min(cores, -(-int(quota) // int(period)))


def user_cache() -> Path:
    """Reprise's folder in the user's cache. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reprise"
