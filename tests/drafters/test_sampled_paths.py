import numpy as np
import pytest

from drafters.sampled_paths import NextTokens, PathSampler

IDS = np.array([2, 0], np.int32)


def counting(seq_ids, paths):
    """Drafts 10, 11, 12 and so on, and is sure of each. For seq_id 0 the token 11 is an end."""
    tokens = np.full(len(seq_ids), 10 + paths.shape[1], np.int32)
    return NextTokens(tokens, np.zeros(len(seq_ids), np.float32), (seq_ids == 0) & (tokens == 11))


def test_a_path_stops_at_its_limit_at_an_end_token_and_where_it_becomes_unlikely():
    assert PathSampler(3).propose(IDS, np.array([5, 5]), 0, counting).counts.tolist() == [5, 2]
    assert PathSampler(3).propose(IDS, np.array([0, 1]), 0, counting).counts.tolist() == [0, 1]
    drafts = PathSampler(3).propose(IDS, np.array([9, 0]), 0.62, counting)  # 0.95 each, and a typical token has 0.7
    assert drafts.tokens[0, : drafts.counts[0]].tolist() == [10, 11, 12]
    assert drafts.probs[0, :3] == pytest.approx([0.95, 0.95**2, 0.95**3])


def test_rates_are_learned_up_to_the_first_miss_and_not_from_what_follows_it():
    sampler, one = PathSampler(3), IDS[:1]
    for _ in range(500):
        drafts = sampler.propose(one, np.array([4]), 0, counting)
        sampler.observe(one, np.array([0, 4]), np.array([10, 99, 12, 13]))  # as another drafter's draft may give
    assert drafts.probs[0, 0] == pytest.approx(0.5, abs=0.01)
