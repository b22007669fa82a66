"""Room for what is too large for memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from pipeline.errors import JobError

_IN_MEMORY_BYTES = 1 << 20


def scratch_file() -> IO[bytes]:
    """It stays in memory while it is small. It has no name, so not even SIGKILL leaves it behind."""
    return tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)


@contextmanager
def scratch_space(failure: str = "A worker cannot keep a shard's completions") -> Iterator[None]:
    """Put it around writes to a temporary file. `failure` begins the error's message."""
    try:
        yield
    except OSError as error:
        raise JobError(
            f"{failure} in {tempfile.gettempdir()}: {error.strerror or error}. "
            "Make room there, or set TMPDIR to a larger disk."
        ) from None
