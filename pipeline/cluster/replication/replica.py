"""A worker's end of replication. The engine's thread only swaps mail with a courier thread, and never waits."""

from __future__ import annotations

import logging
import pickle
import threading
import time
from queue import SimpleQueue
from typing import TYPE_CHECKING

from pipeline.cluster.replication.relay import SHORTEST_PAUSE_S, Cursor, Link, Packet, SyncReply, SyncRequest

if TYPE_CHECKING:
    from drafters.protocol import CacheUpdates, OutputCache

log = logging.getLogger(__name__)

SNAPSHOT_TOKENS = 500_000  # about a second of a newcomer's time
_SNAPSHOT_SOURCE = -1
_PAUSE_AFTER_FAILURE_S = 1.0


class Replica:
    """At most one post is on its way at a time, which bounds what a dead or slow relay can make a worker hold."""

    def __init__(self, source: int, cache: OutputCache, link: Link, max_tokens: int) -> None:
        self._source, self._cache, self._link = source, cache, link
        self._snapshot_tokens = min(max_tokens, SNAPSHOT_TOKENS)
        self._posts: SimpleQueue[SyncRequest] = SimpleQueue()
        self._replies: SimpleQueue[tuple[SyncRequest, SyncReply | None]] = SimpleQueue()
        self._due = 0.0
        self._cursor: Cursor | None = None
        self._serial = 0
        self._heard: dict[int, int] = {}  # the last serial from each source
        self._send_snapshot = False
        self._counts = dict.fromkeys(("sent", "received", "dropped", "snapshot", "packets", "lag_s"), 0.0)
        cache.start_publishing()
        threading.Thread(target=self._carry, name="courier", daemon=True).start()

    def figures(self) -> dict[str, float]:
        """Tokens sent, received, dropped and taken from a snapshot; packets received, and the sum of their lags."""
        return dict(self._counts)

    def tend(self) -> None:
        """Call between steps."""
        try:
            if not self._replies.empty():
                self._take(*self._replies.get())
            elif time.monotonic() >= self._due:
                self._due = float("inf")
                self._posts.put(self._post())
        except Exception as error:  # like any fault of a drafter, this may cost speed but no row
            self._due = float("inf")
            log.warning("This worker's suffix cache is no longer shared, which costs only speed: %r", error)

    def _post(self) -> SyncRequest:
        updates = self._cache.drain()
        self._serial += not updates.empty
        snapshot = self._pack(self._cache.snapshot(self._snapshot_tokens)) if self._send_snapshot else None
        self._send_snapshot = False
        return SyncRequest(self._source, self._cursor, None if updates.empty else self._pack(updates), snapshot)

    def _pack(self, updates: CacheUpdates) -> Packet:
        return Packet(self._source, self._serial, updates.token_count, time.time(), pickle.dumps(updates))

    def _take(self, post: SyncRequest, delivery: SyncReply | None) -> None:
        counts = self._counts
        counts["sent" if delivery else "dropped"] += post.packet.tokens if post.packet else 0
        if delivery is None:
            self._due = time.monotonic() + _PAUSE_AFTER_FAILURE_S
            return
        if delivery.snapshot:
            self._cache.ingest(_SNAPSHOT_SOURCE, pickle.loads(delivery.snapshot.body), gap=True)
            counts["snapshot"] += delivery.snapshot.tokens
        for packet in delivery.packets:
            gap = packet.serial != self._heard.get(packet.source, packet.serial - 1) + 1
            self._heard[packet.source] = packet.serial
            self._cache.ingest(packet.source, pickle.loads(packet.body), gap=gap)
            counts["received"] += packet.tokens
            counts["packets"] += 1
            counts["lag_s"] += max(time.time() - packet.drained, 0)
        counts["dropped"] += delivery.dropped
        self._cursor, self._send_snapshot = delivery.cursor, delivery.send_snapshot
        self._due = time.monotonic() + max(delivery.pause_s, SHORTEST_PAUSE_S)

    def _carry(self) -> None:
        while True:
            post = self._posts.get()
            try:
                self._replies.put((post, self._link(post)))
            except Exception:  # the relay is down or slow: this post is lost, and the next finds its successor
                self._replies.put((post, None))
