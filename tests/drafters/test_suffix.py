import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from drafters.simulator import Recorded, accepted_nodes, passes
from drafters.suffix import SuffixDrafter
from drafters.suffix.cache import WIDTH
from drafters.suffix.index import ORDERS
from tests.drafters.driving import assert_well_formed, begin, feed, ints, path_of
from tests.support.suffix_invariants import check_suffix_cache, successors_in


class Oracle:
    """Keeps whole outputs, and counts by scanning them. It evicts runs of WIDTH tokens, in the order they began."""

    def __init__(self, max_tokens, depth):
        self.max_tokens, self.orders = max_tokens, sorted({min(order, depth) for order in ORDERS})
        self.outputs, self.runs, self.open_run, self.tokens = {}, [], {}, 0

    def append(self, name, tokens):
        output = self.outputs.setdefault(name, [-1] * max(ORDERS))
        for token in tokens:
            if self.tokens == self.max_tokens:
                owner, positions = self.runs.pop(0)
                self.tokens -= len(positions)
                if self.open_run.get(owner) is positions:
                    del self.open_run[owner]
            if name not in self.open_run or len(self.open_run[name]) == WIDTH:
                self.open_run[name] = []
                self.runs.append((name, self.open_run[name]))
            self.open_run[name].append(len(output))
            output.append(token)
            self.tokens += 1

    def successors(self, context):
        context, found = [-1] * max(ORDERS) + list(context), {}
        occurrences = [(self.outputs[name], position) for name, positions in self.runs for position in positions]
        for order in self.orders:
            occurrences = [(text, at) for text, at in occurrences if text[at - order : at] == context[-order:]]
            if occurrences:
                found[order] = Counter(text[at] for text, at in occurrences)
        return found


def stitched(random, vocabulary, earlier, length):
    """Random tokens mixed with copies of earlier text, so that every level has matches that part."""
    tokens = []
    while len(tokens) < length:
        if earlier and random.random() < 0.5:
            source = earlier[random.integers(len(earlier))]
            start = random.integers(len(source) + 1) * (random.random() < 0.7)
            tokens += source[start : start + random.integers(80)]
        else:
            tokens += random.integers(vocabulary, size=random.integers(12)).tolist()
    return tokens[:length]


@pytest.mark.parametrize(
    ("max_tokens", "depth", "vocabulary"),
    [(1, 32, 3), (40, 32, 2), (500, 32, 3), (700, 5, 6), (900, 1, 40), (1500, 20, 2**31), (10**6, 32, 12)],
)
def test_the_index_agrees_with_brute_force_through_interleaved_appends_and_evictions(max_tokens, depth, vocabulary):
    random = np.random.default_rng(max_tokens)
    drafter, oracle = SuffixDrafter(5, max_tokens=max_tokens, tree=True, max_depth=depth), Oracle(max_tokens, depth)
    texts, running, matched = [], {}, set()
    for step in range(240):
        seq_id = int(random.integers(6))
        if seq_id not in running:
            texts.append(stitched(random, vocabulary, texts, random.choice([0, 1, 20, 120])))
            if seq_id == 5:
                drafter.add(texts[-1])
                oracle.append(step, texts[-1])
            else:
                drafter.start(seq_id, ints(stitched(random, vocabulary, texts, random.integers(30))), 0, None)
                running[seq_id] = (step, list(texts[-1]))
        gains = {seq_id: rest[: random.integers(1, 9)] for seq_id, (_, rest) in running.items() if rest}
        feed(drafter, gains)
        for seq_id, (name, rest) in list(running.items()):
            oracle.append(name, gains.get(seq_id, []))
            del rest[: len(gains.get(seq_id, []))]
            if not rest:
                drafter.finish(seq_id)
                del running[seq_id]

        limits = random.integers(20, size=len(running))
        assert_well_formed(drafter.propose(ints(running), limits, 0.0), limits)
        assert drafter.cached_tokens == oracle.tokens
        for text in texts[-2:]:
            context = text[: random.integers(len(text) + 1)]
            expected = oracle.successors(context)
            assert successors_in(drafter, ints(context)) == expected
            matched |= set(expected)
        if step % 80 == 79:
            check_suffix_cache(drafter)
    assert max_tokens < 40 or matched == set(oracle.orders)


def test_an_output_far_longer_than_the_cache_leaves_its_end_and_still_drafts_from_its_own_start():
    output = np.random.default_rng(0).permutation(200_000).tolist()
    drafter = SuffixDrafter(2, max_tokens=1000, tree=False)
    begin(drafter, 0, [], output)
    check_suffix_cache(drafter)
    begin(drafter, 1, [], output[-500:-490])
    assert path_of(drafter, 1, 8) == output[-490:-482]
    feed(drafter, {0: output[:10], 1: output[:10]})
    assert path_of(drafter, 0, 8) == output[10:18]


def test_a_context_with_thousands_of_successors_keeps_them_in_order_as_they_come_and_go():
    drafter = SuffixDrafter(1, max_tokens=6000, tree=True)
    followers = np.random.default_rng(0).zipf(1.1, 6000) % 5000 + 1
    drafter.add(np.stack([np.zeros_like(followers), followers], axis=1).ravel())
    assert successors_in(drafter, ints([0]))[1] == Counter(followers[-drafter.cached_tokens // 2 :].tolist())
    drafter.add(np.arange(10_000, 16_000))
    assert successors_in(drafter, ints([0])) == {}
    check_suffix_cache(drafter)


def test_many_short_outputs_wrap_the_ring_and_keep_memory_bounded():
    drafter, sizes = SuffixDrafter(1, max_tokens=6000, tree=True), []
    for i in range(10_000):
        drafter.add([i])
        sizes.append(drafter.memory_bytes)
    assert 4096 < drafter.cached_tokens < 6000
    assert sizes[-1] < 1.2 * sizes[5000]
    assert list(successors_in(drafter, ints([]))[1]).count(9999) == 1


def test_the_integrity_check_notices_damage():
    drafter = SuffixDrafter(1, max_tokens=100, tree=True)
    drafter.add([1, 2, 1, 3, 1, 2])
    check_suffix_cache(drafter)
    counts = drafter.cache.index.table["count"]
    counts[counts == 1] = 2
    with pytest.raises(AssertionError, match="damaged"):
        check_suffix_cache(drafter)


def test_memory_grows_with_use_and_stays_under_100_bytes_a_token():
    drafter = SuffixDrafter(256, max_tokens=10**8, tree=True)
    assert drafter.memory_bytes < 100_000
    for output in np.random.default_rng(0).zipf(1.2, (200, 250)) % 50_000:
        drafter.add(output)
        drafter.add(output)  # text that occurs twice needs the most entries
    assert 20 < drafter.memory_bytes / drafter.cached_tokens < 100


def test_a_sequence_drafts_from_a_sibling_in_flight_and_survives_its_eviction():
    drafter = SuffixDrafter(2, max_tokens=64, tree=False)
    begin(drafter, 0, [500], range(40))
    begin(drafter, 1, [501], range(5))
    assert path_of(drafter, 1, 6) == [5, 6, 7, 8, 9, 10]
    drafter.add(range(100, 200))
    assert 5 not in path_of(drafter, 1, 6)
    feed(drafter, {0: [40], 1: [5]})
    check_suffix_cache(drafter)


def test_a_prompt_serves_its_own_sequence_only():
    drafter = SuffixDrafter(2, max_tokens=1000, tree=False)
    begin(drafter, 0, range(20), [3, 4, 5])
    begin(drafter, 1, [99], [3, 4, 5])
    assert path_of(drafter, 0, 4) == [6, 7, 8, 9]
    assert path_of(drafter, 1, 4) == []


def test_without_a_cache_it_drafts_from_the_sequence_alone():
    drafter = SuffixDrafter(1, max_tokens=0, tree=False)
    drafter.add([1, 2, 9, 9])
    begin(drafter, 0, [], [1, 2, 3, 1, 2])
    assert path_of(drafter, 0, 4) == [3, 1, 2, 3]
    assert (drafter.cached_tokens, drafter.snapshot(10).empty) == (0, True)


def forked(**options):
    drafter = SuffixDrafter(1, max_tokens=1000, **options)
    for ending, times in ((range(10, 30), 6), (range(30, 50), 3)):
        for i in range(times):
            drafter.add([100 + i, 1, 2, 3, *ending])
    begin(drafter, 0, [], [7, 1, 2, 3])
    return drafter


def test_a_tree_holds_both_continuations_and_a_path_the_more_frequent():
    tree = forked(tree=True).propose(ints([0]), ints([24]), 0.0)
    assert tree.tokens[0, 0] == 10
    assert len(accepted_nodes(tree, 0, [10, 11])) == len(accepted_nodes(tree, 0, [30, 31])) == 2
    assert path_of(forked(tree=False), 0, 12) == list(range(10, 22))


@pytest.mark.parametrize(
    ("options", "length"),
    [({"length_factor": 2}, 6), ({"length_factor": 2, "max_depth": 2}, 4), ({"length_factor": 0}, 0)],
)
def test_a_draft_is_limited_by_the_length_of_its_match(options, length):
    assert path_of(forked(tree=False, **options), 0, 16) == list(range(10, 10 + length))


@pytest.mark.parametrize("tree", [False, True])
def test_floor_and_min_chance_cut_off_the_unlikely_tokens(tree):
    whole = forked(tree=tree).propose(ints([0]), ints([16]), 0.0)
    cut = float(whole.probs[0, 2:4].mean())
    for options, min_prob in (({}, cut), ({"min_prob": cut}, 0.0)):
        drafts = forked(tree=tree, **options).propose(ints([0]), ints([16]), min_prob)
        assert drafts.tokens[0, : drafts.counts[0]].tolist() == whole.tokens[0, :3].tolist()


def test_a_cache_warmed_by_the_same_job_locks_on_and_is_confident():
    random, outputs = np.random.default_rng(0), []
    for _ in range(10):
        outputs.append([1, 2, *stitched(random, 300, [[*range(40)]], 254)])
    drafter = SuffixDrafter(1, max_tokens=10_000, tree=True)
    for output in outputs:
        drafter.add(output)
    recorded = [Recorded(ints([5]), ints(output), 256) for output in outputs[:-1]]
    assert np.mean([one.tokens for one in passes(drafter, recorded, 16, min_prob=0.3)]) > 12
    begin(drafter, 0, [5], outputs[-1][:70])
    drafts = drafter.propose(ints([0]), ints([16]), 0.8)
    assert drafts.tokens[0, : drafts.counts[0]].tolist() == outputs[-1][70:86]


def test_a_batch_gives_each_sequence_the_draft_it_gets_alone():
    random, drafter = np.random.default_rng(0), SuffixDrafter(9, max_tokens=5000, tree=True)
    for seq_id in range(9):
        begin(drafter, seq_id, random.integers(9, size=30), random.integers(9, size=1 + 9 * seq_id))
    seq_ids, limits = random.permutation(9), np.arange(9)
    batch = drafter.propose(seq_ids, limits, 0.0)
    assert batch.counts.tolist() == limits.tolist()
    for row, limit in enumerate(limits):
        alone = drafter.propose(seq_ids[row : row + 1], [limit], 0.0)
        assert [part[0].tolist() for part in alone[1:]] == [part[row, :limit].tolist() for part in batch[1:]]


@pytest.mark.parametrize(
    "option",
    [{"max_tokens": -1}, {"max_tokens": 10**9}, {"max_depth": 0}, {"max_depth": 33}, {"min_prob": math.nan}],
)
def test_a_limit_out_of_range_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be from"):
        SuffixDrafter(1, **{"max_tokens": 10, "tree": True} | option)


def test_the_model_free_drafters_and_the_speculators_check_import_no_torch():
    imports = "import sys, drafters.mlp.speculator_config; from drafters import suffix, ngram, simulator"
    code = f"{imports}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
