"""The log of our own packages, apart from their libraries'."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PACKAGES = ("pipeline", "drafters", "reprise_kernels")


@contextmanager
def logging_to(write: Callable[[int, str], None]) -> Iterator[None]:
    """Within the block, `write` is given the level and the text of each entry, from INFO up."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            write(record.levelno, record.getMessage())

    handler, loggers = Handler(), list(map(logging.getLogger, _PACKAGES))
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
