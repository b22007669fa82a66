"""How `verify` and `diff` speak and end. Their exit code 1 is a verdict, so every failure to reach one is 2."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable

from pipeline.command import guarded


def say(line: str) -> None:
    """Print a result. A folder may be a stranger's, and its text must not steer a terminal or forge a line."""
    from tqdm import tqdm

    tqdm.write("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line), sys.stdout)
    sys.stdout.flush()


def verdict_of(work: Callable[[], int]) -> int:
    try:
        return guarded(work, failure=2)
    except Exception:
        traceback.print_exc()
        return 2
