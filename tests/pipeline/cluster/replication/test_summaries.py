import pickle
from typing import NamedTuple

import pytest

from drafters.suffix import SuffixDrafter
from pipeline.cluster.replication import relay as limits
from pipeline.cluster.replication.relay import Packet, Relay, SyncRequest
from pipeline.cluster.replication.replica import CacheLink
from pipeline.cluster.replication.summaries import READ_TOKENS_PER_S


class Text(NamedTuple):
    token_count: int

    def summarizer(self):
        return TokenCounter()


class Report(NamedTuple):
    token_count: int
    serial: int
    tokens_read: int


class TokenCounter:
    """Fills all the room that it is given."""

    serial = tokens_read = 0

    def read(self, source, updates):
        self.tokens_read += updates.token_count

    def summarize(self, max_tokens):
        self.serial += 1
        return Report(max_tokens, self.serial, self.tokens_read)


class Crowd:
    def __init__(self, workers):
        self.workers, self.now, self.pause_s, self.cursors = workers, 0.0, 0.1, {}
        self.relay = Relay(lambda: self.now)

    def call(self, source, packet=None):
        reply = self.relay.sync(SyncRequest(source, self.cursors.get(source), packet))
        self.cursors[source], self.pause_s = reply.cursor, reply.pause_s
        return reply

    def run(self, seconds, tokens_per_s, kind=Text):
        """Returns the replies to worker 0."""
        end, replies = self.now + seconds, []
        while self.now < end:
            for source in range(self.workers):
                tokens = int(tokens_per_s * self.pause_s)
                reply = self.call(source, Packet(source, 0, tokens, 0.0, pickle.dumps(kind(tokens))))
                self.now += self.pause_s / self.workers
                replies += [reply] * (source == 0)
        return replies


def reports_in(replies):
    return [pickle.loads(summary.body) for reply in replies for summary in reply.summaries]


@pytest.mark.parametrize("workers", [64, 400])
def test_a_crowd_gets_each_summary_once_within_the_allowance_and_the_relay_reads_a_bounded_amount(workers):
    crowd = Crowd(workers)
    crowd.run(2, 12_000)
    began = crowd.now
    replies = crowd.run(6, 12_000)
    reports, seconds = reports_in(replies), crowd.now - began
    assert not any(reply.packets for reply in replies)
    assert [report.serial for report in reports] == list(range(reports[0].serial, reports[-1].serial + 1))
    allowance = min(limits.TOKENS_PER_S, limits.ALL_TOKENS_PER_S / workers)
    assert sum(report.token_count for report in reports) / seconds == pytest.approx(allowance, rel=0.1)
    read_per_s = (reports[-1].tokens_read - reports[0].tokens_read) / seconds
    assert read_per_s == pytest.approx(min(12_000 * workers, READ_TOKENS_PER_S), rel=0.15)


def test_workers_that_write_little_get_every_packet_and_no_summary_also_after_a_busy_time():
    crowd = Crowd(16)
    assert not reports_in(crowd.run(2, 500))
    assert reports_in(crowd.run(5, 20_000))
    crowd.run(limits.RETENTION_S + 1, 500)
    replies = crowd.run(1, 500)
    assert not reports_in(replies)
    assert {(len(reply.packets), reply.dropped) for reply in replies} == {(15, 0)}


def test_a_worker_that_stays_away_gets_only_the_summaries_that_are_still_kept():
    crowd = Crowd(16)
    crowd.call(99)
    crowd.run(2 * limits.RETENTION_S, 12_000)
    tokens = sum(summary.tokens for summary in crowd.call(99).summaries)
    assert tokens == pytest.approx(limits.TOKENS_PER_S * limits.RETENTION_S, rel=0.02)


def test_a_summarizer_that_fails_costs_one_warning_and_workers_get_their_neighbours_packets(caplog):
    replies = Crowd(64).run(1, 12_000, kind=int)
    assert {packet.source for packet in replies[-1].packets} == {1, 2, 3}
    link = CacheLink(0, SuffixDrafter(1, max_tokens=1000, tree=True), 1000)
    for reply in replies:
        link.take_reply(link.next_request(), reply._replace(packets=[]))
    assert caplog.text.count("no summaries") == 1


@pytest.mark.parametrize(("workers", "tokens_per_s"), [(1, 200_000), (2, 40_000)])
def test_a_workers_own_tokens_do_not_bring_on_summaries(workers, tokens_per_s):
    assert not reports_in(Crowd(workers).run(3, tokens_per_s))
