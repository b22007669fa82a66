"""The relay, through which workers' suffix caches get each other's tokens.

It keeps nothing that a job needs, so a new relay can take over with no state. What it sends to one worker is bounded,
however many there are. Past the bound a worker gets the packets of its next neighbours in a ring, because whole outputs
of a few workers draft better than scraps from all. Far past it, summaries of all packets take their place.
"""

from __future__ import annotations

import secrets
import time
from bisect import bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple

from pipeline.cluster.replication.summaries import PackedSummary, Summaries

TOKENS_PER_S = 25_000  # the most that one worker is sent
ALL_TOKENS_PER_S = 4_000_000  # and all of them together
SUMMARIZE_ABOVE = 3.0  # times what a worker can be sent: when the others write more, it gets summaries
CALLS_PER_S = 400  # from all workers together
MIN_PAUSE_S = 0.1  # between two calls of one worker
MAX_SOURCES = 64  # in one reply
RETENTION_S = 10.0  # a worker that stays away longer has missed packets
RETENTION_TOKENS = 8_000_000
_SNAPSHOT_WAIT_S = 30.0  # after which a new worker does without
_SNAPSHOT_RETRY_S = 5.0  # after which another worker is asked for one


class Packet(NamedTuple):
    source: int  # the worker's number
    serial: int  # counts the source's packets, so that a gap shows
    tokens: int
    created: float  # Unix time
    body: bytes  # pickled `CacheUpdates`


class Cursor(NamedTuple):
    """How far a worker has read."""

    relay: str  # the id of the relay that gave it
    offset: int  # how many packets the relay had been sent by then
    tokens: int  # and how many tokens
    summaries: int  # how many it had made
    time: float


class SyncRequest(NamedTuple):
    source: int
    cursor: Cursor | None  # None on a worker's first call
    packet: Packet | None
    snapshot: Packet | None = None  # if the last reply asked for one


class SyncReply(NamedTuple):
    cursor: Cursor
    packets: list[Packet]
    summaries: list[PackedSummary]
    dropped: int  # other workers' tokens since the last call that are not among the packets
    pause_s: float  # before the next call
    snapshot: Packet | None  # for a new worker
    send_snapshot: bool
    summaries_failure: str | None  # for the worker to log, as the relay's own log does not reach the user


SyncCall = Callable[[SyncRequest], SyncReply]  # `Relay.sync`, from afar: it may block, and may raise


class Relay:
    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        tokens_per_s: float = TOKENS_PER_S,
        summarize_above: float = SUMMARIZE_ABOVE,
    ) -> None:
        self._clock, self._tokens_per_s, self._summarize_above = clock, tokens_per_s, summarize_above
        self._summaries = Summaries()
        self._id = secrets.token_hex(8)
        self._offset = self._tokens = self._retained_tokens = 0
        self._arrivals: deque[tuple[float, int]] = deque()  # the time and the source of each retained packet
        self._retained: dict[int, deque[tuple[int, Packet]]] = {}  # by source, each with its offset
        self._ring: list[int] = []  # those sources, sorted
        self._callers: OrderedDict[int, float] = OrderedDict()  # when each last called, the longest ago first
        self._awaiting_snapshot: dict[int, float] = {}  # by worker: since when
        self._snapshot: tuple[float, Packet] | None = None  # with its time of arrival
        self._snapshot_requested = -_SNAPSHOT_WAIT_S

    def sync(self, request: SyncRequest) -> SyncReply:
        """Take a worker's new packet, and give it the others' since its last call."""
        source, cursor, now = request.source, request.cursor, self._clock()
        if cursor is None:  # a new worker reads from here on, and a snapshot gives it what came before
            cursor = self._end(now)
            if self._tokens:
                self._awaiting_snapshot[source] = now
        elif cursor.relay != self._id:  # this relay has replaced another: read it from the start, for a second's worth
            cursor = Cursor(self._id, 0, 0, 0, now - 1)
        self._callers[source] = now
        self._callers.move_to_end(source)
        self._expire(now)
        rate = min(self._tokens_per_s, ALL_TOKENS_PER_S / len(self._callers))
        pause_s = max(MIN_PAUSE_S, len(self._callers) / CALLS_PER_S)
        others_per_s = self._written_per_s(now, pause_s) * (1 - 1 / len(self._callers))
        summarizing = not self._summaries.failure and others_per_s > self._summarize_above * rate
        if summarizing and request.packet:
            self._summaries.add(source, request.packet.body, request.packet.tokens, now, rate, pause_s)
        summaries = self._summaries.since(cursor.summaries)
        budget = rate * min(now - cursor.time, RETENTION_S) - sum(summary.tokens for summary in summaries)
        packets = [] if summarizing else self._unread(source, cursor.offset, budget)
        dropped = self._tokens - cursor.tokens - sum(packet.tokens for packet in packets)
        if request.packet:
            self._append(request.packet, now)
        if request.snapshot:
            self._snapshot = now, request.snapshot
        return SyncReply(
            cursor=self._end(now),
            packets=packets,
            summaries=summaries,
            dropped=dropped,
            pause_s=pause_s,
            snapshot=self._snapshot_for(source),
            send_snapshot=self._ask_for_snapshot(request, now),
            summaries_failure=self._summaries.failure,
        )

    def _end(self, now: float) -> Cursor:
        return Cursor(self._id, self._offset, self._tokens, self._summaries.made, now)

    def _written_per_s(self, now: float, pause_s: float) -> float:
        """By all workers together, over the retained packets, which took at least one pause to write."""
        return self._retained_tokens / max(now - self._arrivals[0][0], pause_s) if self._arrivals else 0.0

    def _append(self, packet: Packet, now: float) -> None:
        if packet.source not in self._retained:
            self._retained[packet.source] = deque()
            insort(self._ring, packet.source)
        self._offset += 1
        self._tokens += packet.tokens
        self._retained_tokens += packet.tokens
        self._retained[packet.source].append((self._offset, packet))
        self._arrivals.append((now, packet.source))

    def _expire(self, now: float) -> None:
        oldest = now - RETENTION_S
        while next(iter(self._callers.values())) < oldest:
            self._callers.popitem(last=False)
        while self._arrivals and (self._arrivals[0][0] < oldest or self._retained_tokens > RETENTION_TOKENS):
            _, source = self._arrivals.popleft()
            _, packet = self._retained[source].popleft()
            self._retained_tokens -= packet.tokens
            if not self._retained[source]:
                del self._retained[source]
                self._ring.remove(source)
        self._summaries.expire(oldest)
        if self._snapshot and self._snapshot[0] < oldest:
            self._snapshot = None
        self._awaiting_snapshot = {
            worker: since for worker, since in self._awaiting_snapshot.items() if since > now - _SNAPSHOT_WAIT_S
        }

    def _unread(self, reader: int, offset: int, budget: float) -> list[Packet]:
        """Each neighbour's newest packets after the offset, until one of them uses up the budget of tokens."""
        packets: list[Packet] = []
        first = bisect_right(self._ring, reader)
        for step in range(min(len(self._ring), MAX_SOURCES)):
            source = self._ring[(first + step) % len(self._ring)]
            newest_first = []
            for packet_offset, packet in reversed(self._retained[source]):
                if packet_offset <= offset or budget <= 0 or source == reader:
                    break
                newest_first.append(packet)
                budget -= packet.tokens
            packets += reversed(newest_first)
        return packets

    def _snapshot_for(self, worker: int) -> Packet | None:
        if self._snapshot is None or worker not in self._awaiting_snapshot:
            return None
        del self._awaiting_snapshot[worker]
        return self._snapshot[1]

    def _ask_for_snapshot(self, request: SyncRequest, now: float) -> bool:
        """Whether the caller should send one. Only a worker that is generating, and is not new itself, is asked."""
        needed = self._awaiting_snapshot and self._snapshot is None
        suitable = request.packet and request.source not in self._awaiting_snapshot
        if needed and suitable and now > self._snapshot_requested + _SNAPSHOT_RETRY_S:
            self._snapshot_requested = now
            return True
        return False
