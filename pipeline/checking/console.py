"""The output and the exit code of `verify` and `diff`."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable

from pipeline.command import guarded


def print_line(line: str) -> None:
    """Control characters are escaped: a stranger's folder must not steer the terminal or forge a line."""
    from tqdm import tqdm

    escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
    tqdm.write(escaped, sys.stdout)  # above any progress bar
    sys.stdout.flush()


def run_check(work: Callable[[], int]) -> int:
    """Exit code 1 means that something differs, so every failure of the check itself is 2."""
    try:
        return guarded(work, failure=2)
    except Exception:
        traceback.print_exc()
        return 2
