"""Overlap the round trips to an object store, in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")
_MAX_IN_FLIGHT = 8


def bounded_map(action: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Like `Executor.map`, which however takes all the items before it gives a result."""
    threads = ThreadPoolExecutor(_MAX_IN_FLIGHT, thread_name_prefix="storage")
    running: deque[Future[B]] = deque()
    try:
        for item in items:
            running.append(threads.submit(action, item))
            if len(running) > _MAX_IN_FLIGHT:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
