"""Short ways to call a drafter."""

import numpy as np


def ints(values):
    return np.array(list(values), np.int32)


def feed(drafter, gains, hidden=None):
    starts = np.cumsum([0, *map(len, gains.values())], dtype=np.int32)
    drafter.extend(ints(gains), starts, ints(token for tokens in gains.values() for token in tokens), hidden)


def begin(drafter, seq_id, prompt, output):
    drafter.start(seq_id, ints(prompt), 0, None)
    feed(drafter, {seq_id: output})


def path_of(drafter, seq_id, limit, min_prob=0.0):
    drafts = drafter.propose(ints([seq_id]), ints([limit]), min_prob)
    count = drafts.counts[0]
    assert drafts.parents[0, :count].tolist() == list(range(-1, count - 1))
    return drafts.tokens[0, :count].tolist()


def assert_well_formed(drafts, limits):
    for row, (count, limit) in enumerate(zip(drafts.counts, limits, strict=True)):
        tokens, parents, probs = (part[row, :count].tolist() for part in drafts[1:])
        assert 0 <= count <= limit
        assert all(-1 <= parent < node for node, parent in enumerate(parents))
        assert all(token >= 0 for token in tokens)
        assert len(set(zip(parents, tokens, strict=True))) == count
        assert probs == sorted(probs, reverse=True)
        for node, prob in enumerate([1.0, *probs], -1):
            assert 0 <= sum(c for c, parent in zip(probs, parents, strict=True) if parent == node) <= prob * 1.0001
