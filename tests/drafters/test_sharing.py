import pickle

import numpy as np
import pytest

from drafters.suffix import SuffixDrafter, Updates, inbox, updates
from tests.drafters.driving import begin, feed, ints, path_of
from tests.support.suffix_invariants import check_suffix_cache, successors_in


def publisher(max_tokens=10_000):
    drafter = SuffixDrafter(4, max_tokens=max_tokens, tree=False)
    drafter.start_publishing()
    return drafter


def run_at_random(drafter, seed, after_each_step):
    """Returns the outputs, of which some are still running."""
    random, outputs, running = np.random.default_rng(seed), [], {}
    for _ in range(100):
        for seq_id in sorted(set(range(4)) - set(running)):
            drafter.start(seq_id, ints([7, 7]), 0, None)
            outputs.append(running.setdefault(seq_id, []))
        gains = {seq_id: random.integers(4, size=random.integers(1, 5)).tolist() for seq_id in running}
        feed(drafter, gains)
        for seq_id, tokens in gains.items():
            running[seq_id] += tokens
            if random.random() < 0.05:
                drafter.finish(seq_id)
                del running[seq_id]
        after_each_step(random)
    return outputs


def assert_same_counts(one, other, outputs):
    assert one.cached_tokens == other.cached_tokens
    for output in outputs:
        for end in range(0, len(output), 7):
            assert successors_in(one, ints(output[:end])) == successors_in(other, ints(output[:end]))


def test_a_replica_fed_in_pieces_by_two_sources_equals_one_cache_of_all_outputs():
    replica, whole, senders = publisher(), publisher(), [publisher(), publisher()]
    outputs = []
    for source, sender in enumerate(senders):

        def relay(random, source=source, sender=sender):
            if random.random() < 0.4:
                replica.ingest(source, pickle.loads(pickle.dumps(sender.drain())))

        outputs += run_at_random(sender, source, relay)
    for source, sender in enumerate(senders):
        replica.ingest(source, sender.drain())
        assert sender.drain().empty
    for output in outputs:
        whole.add(output)
    assert_same_counts(replica, whole, outputs)
    assert replica.drain().empty
    assert whole.drain().empty
    check_suffix_cache(replica)


def test_a_snapshot_rebuilds_the_cache():
    sender, newcomer = publisher(), publisher()
    outputs = run_at_random(sender, 0, lambda _: None)
    newcomer.ingest(0, sender.snapshot(10**12))
    assert_same_counts(newcomer, sender, outputs)


def test_a_bounded_snapshot_holds_the_newest_tokens():
    sender = publisher(max_tokens=500)
    for start in range(0, 9000, 90):
        sender.add(range(start, start + 90))
    snapshot = sender.snapshot(200)
    assert 200 - 32 < snapshot.token_count <= 200
    assert snapshot.tokens.tolist() == list(range(9000 - snapshot.token_count, 9000))
    assert sender.snapshot(0).empty


@pytest.mark.parametrize("gap", [False, True])
def test_pieces_around_a_lost_update_are_not_joined(gap):
    sender, replica = publisher(), publisher()
    begin(sender, 0, [], [1, 2, 3])
    replica.ingest(0, sender.drain())
    feed(sender, {0: [4, 5]})
    sender.drain()
    feed(sender, {0: [6, 7, 8]})
    replica.ingest(0, sender.drain(), gap=gap)
    assert successors_in(replica, ints([1, 2, 3])) == {}
    assert successors_in(replica, ints([]))[1] == {1: 1}
    begin(replica, 0, [], [6])
    assert path_of(replica, 0, 2) == [7, 8]


def test_an_end_is_published_even_with_no_new_tokens():
    sender = publisher()
    begin(sender, 0, [], [1, 2])
    assert sender.drain().ended.tolist() == [False]
    sender.finish(0)
    last = sender.drain()
    assert (last.token_count, last.empty, last.ended.tolist()) == (0, False, [True])


def test_what_is_never_drained_is_bounded_and_the_newest_is_kept(monkeypatch):
    monkeypatch.setattr(updates, "BACKLOG", 1000)
    sender = publisher()
    for token in range(100):
        begin(sender, 0, [], [token] * 50)
        sender.finish(0)
    drained = sender.drain()
    assert 500 < drained.token_count <= 1000
    assert drained.tokens[-1] == 99


def test_sources_that_vanish_leave_bounded_state(monkeypatch):
    monkeypatch.setattr(inbox, "MOST_STREAMS", 16)
    replica = publisher()
    for source in range(300):
        replica.ingest(source, Updates.of([(stream, 0, ints([1, 2]), False) for stream in range(3)]))
    assert len(replica.cache.store.streams) < 64
    assert successors_in(replica, ints([1]))[1] == {2: 900}


def test_updates_may_be_read_only_as_they_are_from_an_object_store():
    sent = Updates.of([(0, 0, ints([1, 2]), True)])
    for array in sent:
        array.flags.writeable = False
    replica = publisher()
    replica.ingest(0, sent)
    assert replica.cached_tokens == 2


@pytest.mark.parametrize(
    "change",
    [
        {"starts": ints([0, 2, 9])},
        {"starts": ints([0, 9, 3])},
        {"tokens": ints([1, -1, 3])},
        {"offsets": ints([0])},
        {"streams": np.array([5, 5])},
    ],
)
def test_malformed_updates_are_refused_whole(change):
    replica = publisher()
    with pytest.raises(ValueError, match=r"updates|tokens"):
        replica.ingest(0, Updates.of([(0, 0, ints([1, 2]), False), (1, 0, ints([3]), True)])._replace(**change))
    assert replica.cached_tokens == 0


def test_draining_before_publishing_is_refused():
    with pytest.raises(ValueError, match="start_publishing"):
        SuffixDrafter(1, max_tokens=10, tree=True).drain()
