"""The relay's summaries of packets, which are the same for every worker. The drafter's `Summarizer` makes them."""

from __future__ import annotations

import math
import pickle
import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from drafters.protocol import Summarizer, Summary

READ_TOKENS_PER_S = 1_000_000  # packets beyond this are left out, which bounds the relay's work
_READ_BURST_S = 1.0  # so much unused reading time may be made up for
_PER_PAUSE = 2  # summaries made between two calls of a worker. More would be fresher, but each is chosen from less.


class PackedSummary(NamedTuple):
    tokens: int
    created: float  # Unix time
    body: bytes  # a pickled `Summary`


class Summaries:
    def __init__(self) -> None:
        self.made = 0
        self.failure: str | None = None  # after which it makes no more
        self._summarizer: Summarizer | None = None
        self._retained: deque[tuple[float, PackedSummary]] = deque()  # each with the relay's time
        self._last_made = self._next_read = -math.inf

    def add(self, source: int, body: bytes, tokens: int, now: float, tokens_per_s: float, pause_s: float) -> None:
        """Read a packet. If a summary is due, make one of the size that a worker may be sent in the time it covers."""
        if now < self._next_read:
            return
        self._next_read = max(self._next_read, now - _READ_BURST_S) + tokens / READ_TOKENS_PER_S
        try:
            updates = pickle.loads(body)
            if self._summarizer is None:
                self._summarizer = updates.summarizer()
            self._summarizer.read(source, updates)
            covered_s = min(now - self._last_made, pause_s)
            if covered_s >= pause_s / _PER_PAUSE:
                self._retain(self._summarizer.summarize(int(tokens_per_s * covered_s)), now)
        except Exception as error:  # like any fault of a drafter, this may cost speed but no row
            self.failure, self._summarizer = repr(error), None

    def since(self, made: int) -> list[PackedSummary]:
        """Those that are retained, apart from the first so many that were made."""
        unread = min(self.made - made, len(self._retained))
        return [self._retained[i][1] for i in range(-unread, 0)]

    def expire(self, oldest: float) -> None:
        while self._retained and self._retained[0][0] < oldest:
            self._retained.popleft()

    def _retain(self, summary: Summary, now: float) -> None:
        self._retained.append((now, PackedSummary(summary.token_count, time.time(), pickle.dumps(summary))))
        self._last_made = now
        self.made += 1
