"""A worker's end of replication. A thread of its own calls the relay, so that the engine never waits."""

from __future__ import annotations

import logging
import math
import pickle
import threading
import time
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING

from pipeline.cluster.replication.relay import Cursor, Packet, SyncCall, SyncReply, SyncRequest

if TYPE_CHECKING:
    from drafters.protocol import CacheUpdates, OutputCache

log = logging.getLogger(__name__)

SNAPSHOT_TOKENS = 500_000  # a new worker takes about a second to ingest so many
_SNAPSHOT_SOURCE = -1
_PAUSE_AFTER_FAILURE_S = 1.0
_FAILURES_BEFORE_WARNING = 30  # in a row. A relay that has died is replaced sooner.


@dataclass
class ReplicaStats:
    sent_tokens: int = 0
    received_tokens: int = 0
    dropped_tokens: int = 0
    snapshot_tokens: int = 0
    summary_tokens: int = 0  # how much of the allowance the summaries that were received have used
    packets: int = 0  # received, with summaries
    lag_s: float = 0.0  # the sum of their ages on arrival


class CacheLink:
    """Makes a cache's requests to the relay, and takes in the replies. It has no thread, and makes no call itself."""

    def __init__(self, source: int, cache: OutputCache, max_tokens: int) -> None:
        self.stats = ReplicaStats()
        self._source, self._cache = source, cache
        self._snapshot_tokens = min(max_tokens, SNAPSHOT_TOKENS)
        self._cursor: Cursor | None = None
        self._serial = 0
        self._last_serials: dict[int, int] = {}  # by source
        self._send_snapshot = False
        self._summaries_have_failed = False
        cache.start_publishing()

    def next_request(self) -> SyncRequest:
        packet = snapshot = None
        updates = self._cache.drain()
        if not updates.empty:
            self._serial += 1
            packet = self._pack(updates)
        if self._send_snapshot:
            self._send_snapshot = False
            snapshot = self._pack(self._cache.snapshot(self._snapshot_tokens))
        return SyncRequest(self._source, self._cursor, packet, snapshot)

    def take_reply(self, request: SyncRequest, reply: SyncReply | None) -> float:
        """`reply` is None if the call failed. Returns the seconds to wait before the next request."""
        stats, tokens = self.stats, request.packet.tokens if request.packet else 0
        if reply is None:
            stats.dropped_tokens += tokens
            return _PAUSE_AFTER_FAILURE_S
        stats.sent_tokens += tokens
        if reply.summaries_failure and not self._summaries_have_failed:
            self._summaries_have_failed = True
            log.warning(
                "This worker now gets its neighbours' tokens and no summaries, which costs only speed: %s",
                reply.summaries_failure,
            )
        if reply.snapshot:
            self._cache.ingest(_SNAPSHOT_SOURCE, pickle.loads(reply.snapshot.body), gap=True)
            stats.snapshot_tokens += reply.snapshot.tokens
        for packet in reply.packets:
            last = self._last_serials.get(packet.source)
            gap = last is not None and packet.serial != last + 1
            self._last_serials[packet.source] = packet.serial
            self._cache.ingest(packet.source, pickle.loads(packet.body), gap=gap)
            stats.received_tokens += packet.tokens
        for summary in reply.summaries:
            self._cache.ingest_summary(pickle.loads(summary.body))
            stats.summary_tokens += summary.tokens
        created = [packet.created for packet in reply.packets] + [summary.created for summary in reply.summaries]
        stats.packets += len(created)
        stats.lag_s += sum(max(time.time() - then, 0) for then in created)
        stats.dropped_tokens += reply.dropped
        self._cursor, self._send_snapshot = reply.cursor, reply.send_snapshot
        return reply.pause_s

    def _pack(self, updates: CacheUpdates) -> Packet:
        return Packet(self._source, self._serial, updates.token_count, time.time(), pickle.dumps(updates))


class Replica:
    """At most one request is on its way at a time, which bounds what a dead or slow relay can make a worker hold."""

    def __init__(self, source: int, cache: OutputCache, sync: SyncCall, max_tokens: int) -> None:
        self._link, self._sync = CacheLink(source, cache, max_tokens), sync
        self.stats = self._link.stats
        self._requests: SimpleQueue[SyncRequest] = SimpleQueue()
        self._replies: SimpleQueue[tuple[SyncRequest, SyncReply | None]] = SimpleQueue()  # None: the call failed
        self._next_sync = 0.0  # infinite while a request is on its way, and after a fault
        threading.Thread(target=self._call_relay, name="replication", daemon=True).start()

    def poll(self) -> None:
        """Between two steps: ingest a reply if one has come, or send a request if one is due."""
        try:
            if not self._replies.empty():
                pause_s = self._link.take_reply(*self._replies.get())
                self._next_sync = time.monotonic() + pause_s
            elif time.monotonic() >= self._next_sync:
                self._next_sync = math.inf
                self._requests.put(self._link.next_request())
        except Exception as error:  # like any fault of a drafter, this may cost speed but no row
            self._next_sync = math.inf
            log.warning("This worker's suffix cache is no longer shared, which costs only speed: %r", error)

    def _call_relay(self) -> None:
        failures = 0
        while True:
            request = self._requests.get()
            try:
                self._replies.put((request, self._sync(request)))
                failures = 0
            except Exception as error:  # the relay is down or slow: this packet is lost, and the next call tries again
                failures += 1
                if failures == _FAILURES_BEFORE_WARNING:
                    log.warning("The shared suffix cache's relay does not answer, which costs only speed: %r", error)
                self._replies.put((request, None))
