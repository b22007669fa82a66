"""The relay, through which workers' suffix caches hear of each other's tokens.

It keeps a few seconds of packets and nothing else, so a new relay can take over with no state. What one worker is
sent is bounded however many workers there are: past the bound it hears its nearest neighbours in a ring, and so
whole outputs of a few, which draft better than scraps of all.
"""

from __future__ import annotations

import secrets
import time
from bisect import bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

TOKENS_PER_S = 25_000  # the most that one worker takes in
ALL_TOKENS_PER_S = 4_000_000  # and all of them together
KEPT_S = 10.0  # a worker that stays away longer has missed packets
MOST_KEPT_TOKENS = 8_000_000
MOST_SOURCES = 64  # in one delivery
CALLS_PER_S = 400  # from all workers together
SHORTEST_PAUSE_S = 0.1
_SNAPSHOT_WAIT_S = 30.0


class Packet(NamedTuple):
    source: int
    serial: int  # counts the source's packets, so that a gap shows
    tokens: int
    drained: float  # Unix time
    body: bytes  # never opened by the relay


class Cursor(NamedTuple):
    """How far a worker has read."""

    relay: str
    place: int
    tokens: int  # that the relay had been sent by then
    time: float


class SyncRequest(NamedTuple):
    source: int
    cursor: Cursor | None  # None on a worker's first call
    packet: Packet | None
    snapshot: Packet | None = None


class SyncReply(NamedTuple):
    cursor: Cursor
    packets: list[Packet]
    dropped: int  # other workers' tokens since the last call that are not among the packets
    pause_s: float  # before the next call
    snapshot: Packet | None  # for a newcomer
    send_snapshot: bool


Link = Callable[[SyncRequest], Any]  # gives a Delivery; it may block, and may raise


class Relay:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._name = secrets.token_hex(8)
        self._place = self._tokens = self._kept_tokens = 0
        self._ages: deque[tuple[float, int]] = deque()  # the time and the source of each packet kept
        self._kept: dict[int, deque[tuple[int, Packet]]] = {}  # by source, each with its place
        self._ring: list[int] = []  # the sources that have packets kept, in order
        self._callers: OrderedDict[int, float] = OrderedDict()  # when each last called, the longest ago first
        self._newcomers: dict[int, float] = {}  # who waits for a snapshot, and since when
        self._snapshot: tuple[float, Packet] | None = None
        self._asked = -_SNAPSHOT_WAIT_S

    def exchange(self, post: SyncRequest) -> SyncReply:
        now = self._clock()
        cursor = post.cursor
        if cursor is None and self._tokens:
            self._newcomers[post.source] = now
        if cursor is None:
            cursor = Cursor(self._name, self._place, self._tokens, now)
        elif cursor.relay != self._name:
            cursor = Cursor(self._name, 0, 0, now - 1)
        self._callers[post.source] = now
        self._callers.move_to_end(post.source)
        self._forget(now)
        rate = min(TOKENS_PER_S, ALL_TOKENS_PER_S / len(self._callers))
        packets = self._unread(post.source, cursor.place, rate * min(now - cursor.time, KEPT_S))
        dropped = self._tokens - cursor.tokens - sum(packet.tokens for packet in packets)
        if post.packet:
            self._keep(post.packet, now)
        pause = max(SHORTEST_PAUSE_S, len(self._callers) / CALLS_PER_S)
        cursor = Cursor(self._name, self._place, self._tokens, now)
        return SyncReply(cursor, packets, dropped, pause, *self._trade_snapshot(post, now))

    def _keep(self, packet: Packet, now: float) -> None:
        if packet.source not in self._kept:
            self._kept[packet.source] = deque()
            insort(self._ring, packet.source)
        self._place += 1
        self._tokens += packet.tokens
        self._kept_tokens += packet.tokens
        self._kept[packet.source].append((self._place, packet))
        self._ages.append((now, packet.source))

    def _forget(self, now: float) -> None:
        while next(iter(self._callers.values())) < now - KEPT_S:
            self._callers.popitem(last=False)
        while self._ages and (self._ages[0][0] < now - KEPT_S or self._kept_tokens > MOST_KEPT_TOKENS):
            source = self._ages.popleft()[1]
            self._kept_tokens -= self._kept[source].popleft()[1].tokens
            if not self._kept[source]:
                del self._kept[source]
                self._ring.remove(source)

    def _unread(self, reader: int, place: int, budget: float) -> list[Packet]:
        """The packet that uses up the budget is the last one given."""
        packets: list[Packet] = []
        first = bisect_right(self._ring, reader)
        for step in range(min(len(self._ring), MOST_SOURCES)):
            source = self._ring[(first + step) % len(self._ring)]
            fresh = []
            for number, packet in reversed(self._kept[source]):
                if number <= place or budget <= 0 or source == reader:
                    break
                fresh.append(packet)
                budget -= packet.tokens
            packets += reversed(fresh)
        return packets

    def _trade_snapshot(self, post: SyncRequest, now: float) -> tuple[Packet | None, bool]:
        """A snapshot for the caller if it waits for one, and whether it should send one for those who do."""
        if post.snapshot:
            self._snapshot = now, post.snapshot
        elif self._snapshot and self._snapshot[0] < now - KEPT_S:
            self._snapshot = None
        self._newcomers = {who: since for who, since in self._newcomers.items() if since > now - _SNAPSHOT_WAIT_S}
        if self._snapshot:
            return (self._snapshot[1] if self._newcomers.pop(post.source, None) is not None else None), False
        ask = bool(self._newcomers and post.packet) and post.source not in self._newcomers and self._asked < now - 5
        if ask:
            self._asked = now
        return None, ask
