"""What an embedded Ray's processes inherit from the driver: its variables and its blocked signals."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator

NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Ray reads these on import. What the user has set stays.
EMBEDDED_VARIABLES = NO_USAGE_STATS | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would copy the working folder
}


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes that start within the block never see SIGINT or SIGTERM, and nor do their children.

    A scheduler may send one to every process of a job. Ray's must live on until the driver has had the workers save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
