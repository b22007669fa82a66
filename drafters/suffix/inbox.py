"""Takes other workers' outputs into the cache, keeping each as one stream across many updates."""

from __future__ import annotations

from collections import OrderedDict

import numpy as np

from drafters.suffix.cache import Cache
from drafters.suffix.updates import Updates

MOST_STREAMS = 1 << 15  # followed at once. The least recently updated is dropped, and if it goes on is opened anew.


class Inbox:
    def __init__(self, cache: Cache, first_stream: int) -> None:
        self._cache = cache
        self._followed = OrderedDict[tuple[int, int], tuple[int, int]]()  # (source, its stream): ours, length
        self._free: list[int] = []
        self._next_stream = first_stream

    def ingest(self, source: int, updates: Updates, gap: bool) -> None:
        updates = updates.checked()
        if gap:  # ends may have been lost
            self._free += [self._followed.pop(key)[0] for key in list(self._followed) if key[0] == source]
        streams, closed = [], []
        counts = np.diff(updates.starts).tolist()
        for theirs, offset, count, ended in zip(
            updates.streams.tolist(), updates.offsets.tolist(), counts, updates.ended.tolist(), strict=True
        ):
            stream, length = self._followed.pop((source, theirs), None) or (self._free_stream(), None)
            if length != offset:  # it is new, or a piece of it was lost
                self._cache.open(stream, offset)
            streams.append(stream)
            if ended:
                closed.append(stream)
            else:
                self._followed[source, theirs] = (stream, offset + count)
        self._cache.append(np.array(streams, np.int32), updates.starts, updates.tokens, own=False)
        self._free += closed
        while len(self._followed) > MOST_STREAMS:
            self._free.append(self._followed.popitem(last=False)[1][0])

    def _free_stream(self) -> int:
        if self._free:
            return self._free.pop()
        self._next_stream += 1
        return self._next_stream - 1
