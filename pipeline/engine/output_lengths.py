"""How long an engine's outputs get, counted in ranges of length. Admission and the time left go by this."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# Range i has the lengths above EDGES[i], up to EDGES[i + 1]. Each is about a fifth longer than the one before.
EDGES = np.unique(np.append(0, np.round(2 ** np.arange(0, 20.25, 0.25)))).astype(np.int64)
_COUNT_EVERY = 1024  # outputs: counting one costs nearly as much as counting so many


class OutputLengths(NamedTuple):
    ended: int  # outputs
    limit: int  # the most tokens that any output was allowed
    stops: list[int]  # by range: outputs that ended in it, short of that limit
    cut_short: list[int]  # by range: those of the stops that only reached a lower limit of their own
    tokens: list[int]  # by range: tokens generated at those places in an output, also in one that still runs
    running: list[int]  # by range: outputs that are that long now


class LengthCounter:
    def __init__(self) -> None:
        self._ended = self._limit = 0
        self._uncounted: list[tuple[int, bool, bool]] = []  # a length; whether it is a stop; whether it is cut short
        self._stops = np.zeros(len(EDGES) - 1, np.int64)
        self._cut_short = np.zeros(len(EDGES) - 1, np.int64)
        self._tokens = np.zeros(len(EDGES) - 1, np.int64)

    def start(self, limit: int) -> None:
        self._limit = max(self._limit, limit)

    def end(self, length: int, *, at_own_limit: bool = False) -> None:
        stopped = length < self._limit
        self._uncounted.append((length, stopped, stopped and at_own_limit))
        if len(self._uncounted) == _COUNT_EVERY:
            self._count()

    def snapshot(self, running: np.ndarray) -> OutputLengths:
        """`running` has the lengths so far of the outputs that have not ended."""
        self._count()
        tokens, counts = self._tokens + _tokens_by_range(running), _count_by_range(running)
        by_range = (self._stops, self._cut_short, tokens, counts)
        return OutputLengths(self._ended, self._limit, *(values.tolist() for values in by_range))

    def _count(self) -> None:
        lengths, stopped, cut_short = np.array(self._uncounted, np.int64).reshape(-1, 3).T
        self._uncounted.clear()
        self._ended += len(lengths)
        self._tokens += _tokens_by_range(lengths)
        self._stops += _count_by_range(lengths[stopped > 0])
        self._cut_short += _count_by_range(lengths[cut_short > 0])


def _tokens_by_range(lengths: np.ndarray) -> np.ndarray:
    return np.diff(np.minimum(lengths[:, None], EDGES).sum(axis=0))


def _count_by_range(lengths: np.ndarray) -> np.ndarray:
    return np.bincount(np.searchsorted(EDGES[1:-1], lengths), minlength=len(EDGES) - 1)
