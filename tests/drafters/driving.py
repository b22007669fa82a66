"""Short ways to call a drafter."""

import numpy as np


def ints(values):
    return np.array(list(values), np.int32)


def feed(drafter, gains, hidden=None):
    starts = np.cumsum([0, *map(len, gains.values())], dtype=np.int32)
    drafter.extend(ints(gains), starts, ints(token for tokens in gains.values() for token in tokens), hidden)


def begin(drafter, slot, prompt, output):
    drafter.start(slot, ints(prompt), 0, None)
    feed(drafter, {slot: output})


def path_of(drafter, slot, limit, floor=0.0):
    drafts = drafter.propose(ints([slot]), ints([limit]), floor)
    count = drafts.counts[0]
    assert drafts.parents[0, :count].tolist() == list(range(-1, count - 1))
    return drafts.tokens[0, :count].tolist()


def assert_well_formed(drafts, limits):
    for row, (count, limit) in enumerate(zip(drafts.counts, limits, strict=True)):
        tokens, parents, chances = (part[row, :count].tolist() for part in drafts[1:])
        assert 0 <= count <= limit
        assert all(-1 <= parent < node for node, parent in enumerate(parents))
        assert all(token >= 0 for token in tokens)
        assert len(set(zip(parents, tokens, strict=True))) == count
        assert chances == sorted(chances, reverse=True)
        for node, chance in enumerate([1.0, *chances], -1):
            assert 0 <= sum(c for c, parent in zip(chances, parents, strict=True) if parent == node) <= chance * 1.0001
