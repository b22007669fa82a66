import math

import numpy as np
import pytest

from drafters.history import DEPTH, PER_CHAIN
from drafters.ngram import NgramDrafter
from drafters.suffix import SuffixDrafter
from tests.drafters.driving import assert_well_formed, begin, feed, ints, path_of


def looked_up(text, limit):
    """Prompt lookup by scanning: among the recent matches, the longest, and the latest of equals."""
    lengths = {
        position: next((n for n in range(DEPTH) if n == position or text[position - 1 - n] != text[-1 - n]), DEPTH)
        for position in range(len(text) - 1, 0, -1)
    }
    recent = []
    for least in (1, 3, 8):
        older = [
            position
            for position, length in lengths.items()
            if length >= least and position < min(recent, default=math.inf)
        ]
        recent += older[:PER_CHAIN]
    if not recent:
        return []
    position, longer = max(recent, key=lengths.get), list(text)
    for i in range(limit):
        longer.append(longer[position + i])
    return longer[len(text) :]


@pytest.mark.parametrize("vocabulary", [1, 2, 5, 300])
def test_prompt_lookup_agrees_with_a_scan_as_interleaved_sequences_grow(vocabulary):
    random, drafter = np.random.default_rng(vocabulary), NgramDrafter(3)
    texts = {seq_id: random.integers(vocabulary, size=length).tolist() for seq_id, length in enumerate([0, 1, 200])}
    for seq_id, text in texts.items():
        drafter.start(seq_id, ints(text), 0, None)
    for _ in range(9):
        gains = {seq_id: random.integers(vocabulary, size=random.integers(1, 120)).tolist() for seq_id in texts}
        feed(drafter, gains)
        for seq_id, text in texts.items():
            text += gains[seq_id]
            assert path_of(drafter, seq_id, 10) == looked_up(text, 10)
    assert_well_formed(drafter.propose(ints([2, 0]), ints([0, 9]), 0.0), [0, 9])


def test_prompt_lookup_goes_further_above_a_floor_after_a_longer_match():
    drafter = NgramDrafter(2)
    begin(drafter, 0, range(100), [40])
    begin(drafter, 1, range(100), range(41))
    assert path_of(drafter, 0, 16, min_prob=0.5) == []
    assert path_of(drafter, 1, 5, min_prob=0.5) == [41, 42, 43, 44, 45]


@pytest.fixture(params=["ngram", "suffix"])
def drafter(request):
    drafter = NgramDrafter(3) if request.param == "ngram" else SuffixDrafter(3, max_tokens=0, tree=False)
    begin(drafter, 0, [1, 2, 3], [1])
    begin(drafter, 1, [], [1])
    return drafter


def test_a_reused_seq_id_forgets_its_last_sequence(drafter):
    drafter.finish(0)
    begin(drafter, 0, [], [1])
    assert path_of(drafter, 0, 2) == []


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        ("start", (0, [1], 0, None), "Sequence 0 is running"),
        ("start", (3, [1], 0, None), "the seq_ids are 0 to 2"),
        ("start", (-1, [1], 0, None), "the seq_ids are 0 to 2"),
        ("start", (2, [-4], 0, None), "token ids from 0, not -4"),
        ("start", (2, [1.5], 0, None), "flat list of integers"),
        ("start", (2, [[1]], 0, None), "flat list of integers"),
        ("start", (2, [2**32 + 1], 0, None), "fit in 32 bits"),
        ("extend", ([0, 2], [0, 1, 2], [9, 9]), "Sequence 2 is not running"),
        ("extend", ([0, 7], [0, 1, 2], [9, 9]), "Sequence 7 does not exist"),
        ("extend", ([0, 0], [0, 1, 2], [9, 9]), "twice"),
        ("extend", ([0, 1], [0, 1, 1], [9]), "Sequence 1 gains no tokens"),
        ("extend", ([0, 1], [0, 1, 5], [9, 9]), "within the tokens"),
        ("extend", ([0, 1], [0, 1, 2], [9, -1]), "negative token"),
        ("extend", ([0, 1], [0, 1], [9]), "2 sequences need 3"),
        ("finish", (2,), "Sequence 2 is not running"),
        ("propose", ([2], [1], 0.0), "Sequence 2 is not running"),
        ("propose", ([-1], [1], 0.0), "Sequence -1 does not exist"),
        ("propose", ([0], [1, 1], 0.0), "2 limits for 1 sequences"),
        ("propose", ([0], [-1], 0.0), "limits must be from 0"),
        ("propose", ([0], [10**6], 0.0), "limits must be from 0"),
        ("propose", ([0], [1], math.nan), "min_prob"),
    ],
)
def test_an_invalid_call_is_refused_and_changes_nothing(drafter, call, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(drafter, call)(*arguments)
    assert path_of(drafter, 0, 2) == [2, 3]
