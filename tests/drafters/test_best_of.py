import numpy as np
import pytest

from drafters.best_of import BestOfDrafter
from drafters.protocol import Drafter, Drafts
from drafters.suffix import SuffixDrafter


class Fixed(Drafter):
    """Drafts one token over and over, with the given probabilities for each sequence."""

    def __init__(self, token, rows):
        self.drafts = Drafts.empty(len(rows), max(map(len, rows)))
        self.drafts.tokens[:], self.drafts.parents[:], self.drafts.probs[:] = token, -token, 1
        for i, probs in enumerate(rows):
            self.drafts.counts[i], self.drafts.probs[i, : len(probs)] = len(probs), probs

    def propose(self, seq_ids, limits, min_prob):
        return self.drafts


@pytest.mark.parametrize(("min_prob", "winners"), [(0, [1, 2, 2, 1]), (0.25, [1, 2, 1, 1])])
def test_each_sequence_takes_the_draft_that_gains_more_than_its_rows_cost(min_prob, winners):
    first = Fixed(1, [[0.9, 0.8], [], [0.7], [0.5]])
    second = Fixed(2, [[0.95], [0.4], [0.3, 0.3, 0.3], [0.5]])
    best = BestOfDrafter(first, second).propose(np.arange(4), np.full(4, 3), min_prob)
    for i, winner in enumerate(winners):
        expected = (first, second)[winner - 1].drafts
        count = expected.counts[i]
        assert best.counts[i] == count
        assert all(
            (ours[i, :count] == theirs[i, :count]).all() for ours, theirs in zip(best[1:], expected[1:], strict=True)
        )


def test_it_offers_the_output_cache_of_either():
    suffix, plain = SuffixDrafter(1, max_tokens=10, tree=True), Fixed(1, [[1]])
    assert BestOfDrafter(plain, suffix).output_cache is suffix
    assert BestOfDrafter(plain, plain).output_cache is None
