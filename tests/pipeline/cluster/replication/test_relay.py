import random
import threading

import numpy as np
import pytest

from drafters.suffix import SuffixDrafter
from pipeline.cluster.replication import relay as limits
from pipeline.cluster.replication.relay import Packet, Relay, SyncRequest
from pipeline.cluster.replication.replica import Replica
from tests.support.jobs import wait_for


class Callers:
    def __init__(self):
        self.now = 0.0
        self.relay, self.cursors = Relay(lambda: self.now), {}

    def call(self, source, tokens=0):
        packet = Packet(source, 0, tokens, 0.0, b"") if tokens else None
        reply = self.relay.sync(SyncRequest(source, self.cursors.get(source), packet))
        self.cursors[source] = reply.cursor
        return reply


@pytest.mark.parametrize("workers", [3, 300])
def test_every_token_of_the_others_is_received_or_counted_as_dropped_within_the_bound(workers):
    callers, chance = Callers(), random.Random(0)
    sent, received, dropped = (np.zeros(workers, int) for _ in range(3))
    for round_ in range(8):
        callers.now += 1
        for source in range(workers):
            tokens = chance.randint(1, 2000) * (0 < round_ < 7)
            reply = callers.call(source, tokens)
            assert source not in {packet.source for packet in reply.packets}
            sent[source] += tokens
            received[source] += sum(packet.tokens for packet in reply.packets)
            dropped[source] += reply.dropped
    assert (received + dropped == sent.sum() - sent).all()
    assert received.max() <= 7 * (limits.TOKENS_PER_S + 2000)
    assert dropped.any() == (workers == 300)


def test_a_worker_that_falls_behind_has_dropped_what_is_no_longer_kept():
    callers = Callers()
    callers.call(0)
    callers.call(1, tokens=5)
    callers.now += limits.RETENTION_S + 1
    callers.call(1, tokens=7)
    reply = callers.call(0)
    assert ([packet.tokens for packet in reply.packets], reply.dropped) == ([7], 5)


def ints(*values):
    return np.array(values, np.int32)


class Peer:
    def __init__(self, source, sync):
        self.drafter = SuffixDrafter(2, max_tokens=10_000, tree=False)
        self.replica = Replica(source, self.drafter, sync, 10_000)
        self.drafter.start(0, ints(1), 0, None)

    def say(self, *tokens):
        self.drafter.extend(ints(0), ints(0, len(tokens)), ints(*tokens))

    def guess_after(self, *tokens):
        self.say(*tokens)
        return self.drafter.propose(ints(0), ints(2), 0.0).tokens[0].tolist()


def poll_until(peers, condition):
    wait_for(lambda: [peer.replica.poll() for peer in peers] and condition(), 20)


def test_a_sibling_in_flight_is_drafted_from_also_after_the_relay_is_replaced():
    relays, lock = [Relay()], threading.Lock()

    def sync(request):
        with lock:
            return relays[-1].sync(request)

    peers = first, second = Peer(0, sync), Peer(1, sync)
    poll_until(peers, lambda: all(peer.replica._link._cursor for peer in peers))
    first.say(10, 11, 12)
    poll_until(peers, lambda: second.replica.stats.received_tokens == 3)
    relays.append(Relay())
    first.say(13, 14)
    poll_until(peers, lambda: second.replica.stats.received_tokens == 5)
    assert second.guess_after(11, 12) == [13, 14]

    newcomer = Peer(2, sync)
    poll_until([newcomer], lambda: newcomer.replica._link._cursor)
    first.say(15)
    poll_until([first, newcomer], lambda: newcomer.replica.stats.snapshot_tokens)
    assert newcomer.guess_after(10, 11) == [12, 13]


def test_a_worker_never_waits_for_a_relay_that_hangs_and_counts_what_it_loses():
    thawed, requests = threading.Event(), []

    def sync(request):
        requests.append(request)
        thawed.wait()
        raise TimeoutError

    peer = Peer(0, sync)
    peer.say(10, 11, 12)
    poll_until([peer], lambda: requests)
    for _ in range(100):
        peer.replica.poll()
    assert len(requests) == 1
    thawed.set()
    poll_until([peer], lambda: peer.replica.stats.dropped_tokens == 3)


def test_a_relay_that_never_answers_costs_one_warning(monkeypatch, caplog):
    requests = []

    def sync(request):
        requests.append(request)
        raise TimeoutError

    monkeypatch.setattr("pipeline.cluster.replication.replica._PAUSE_AFTER_FAILURE_S", 0)
    monkeypatch.setattr("pipeline.cluster.replication.replica._FAILURES_BEFORE_WARNING", 2)
    poll_until([Peer(0, sync)], lambda: len(requests) > 4)
    assert caplog.text.count("does not answer") == 1
