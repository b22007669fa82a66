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
        place: next((n for n in range(DEPTH) if n == place or text[place - 1 - n] != text[-1 - n]), DEPTH)
        for place in range(len(text) - 1, 0, -1)
    }
    recent = []
    for least in (1, 3, 8):
        older = [
            place for place, length in lengths.items() if length >= least and place < min(recent, default=math.inf)
        ]
        recent += older[:PER_CHAIN]
    if not recent:
        return []
    place, longer = max(recent, key=lengths.get), list(text)
    for i in range(limit):
        longer.append(longer[place + i])
    return longer[len(text) :]


@pytest.mark.parametrize("vocabulary", [1, 2, 5, 300])
def test_prompt_lookup_agrees_with_a_scan_as_interleaved_sequences_grow(vocabulary):
    random, drafter = np.random.default_rng(vocabulary), NgramDrafter(3)
    texts = {slot: random.integers(vocabulary, size=length).tolist() for slot, length in enumerate([0, 1, 200])}
    for slot, text in texts.items():
        drafter.start(slot, ints(text), 0, None)
    for _ in range(9):
        gains = {slot: random.integers(vocabulary, size=random.integers(1, 120)).tolist() for slot in texts}
        feed(drafter, gains)
        for slot, text in texts.items():
            text += gains[slot]
            assert path_of(drafter, slot, 10) == looked_up(text, 10)
    assert_well_formed(drafter.propose(ints([2, 0]), ints([0, 9]), 0.0), [0, 9])


def test_prompt_lookup_goes_further_above_a_floor_after_a_longer_match():
    drafter = NgramDrafter(2)
    begin(drafter, 0, range(100), [40])
    begin(drafter, 1, range(100), range(41))
    assert path_of(drafter, 0, 16, floor=0.5) == []
    assert path_of(drafter, 1, 5, floor=0.5) == [41, 42, 43, 44, 45]


@pytest.fixture(params=["ngram", "suffix"])
def drafter(request):
    drafter = NgramDrafter(3) if request.param == "ngram" else SuffixDrafter(3, max_tokens=0, tree=False)
    begin(drafter, 0, [1, 2, 3], [1])
    begin(drafter, 1, [], [1])
    return drafter


def test_a_reused_slot_forgets_its_last_sequence(drafter):
    drafter.finish(0)
    begin(drafter, 0, [], [1])
    assert path_of(drafter, 0, 2) == []


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        ("start", (0, [1], 0, None), "Slot 0 is in use"),
        ("start", (3, [1], 0, None), "the slots are 0 to 2"),
        ("start", (-1, [1], 0, None), "the slots are 0 to 2"),
        ("start", (2, [-4], 0, None), "token ids from 0, not -4"),
        ("start", (2, [1.5], 0, None), "flat list of integers"),
        ("start", (2, [[1]], 0, None), "flat list of integers"),
        ("start", (2, [2**32 + 1], 0, None), "fit in 32 bits"),
        ("extend", ([0, 2], [0, 1, 2], [9, 9]), "Slot 2 holds no sequence"),
        ("extend", ([0, 7], [0, 1, 2], [9, 9]), "Slot 7 does not exist"),
        ("extend", ([0, 0], [0, 1, 2], [9, 9]), "twice"),
        ("extend", ([0, 1], [0, 1, 1], [9]), "Slot 1 gains no tokens"),
        ("extend", ([0, 1], [0, 1, 5], [9, 9]), "within the tokens"),
        ("extend", ([0, 1], [0, 1, 2], [9, -1]), "negative token"),
        ("extend", ([0, 1], [0, 1], [9]), "2 slots need 3"),
        ("finish", (2,), "Slot 2 holds no sequence"),
        ("propose", ([2], [1], 0.0), "Slot 2 holds no sequence"),
        ("propose", ([-1], [1], 0.0), "Slot -1 does not exist"),
        ("propose", ([0], [1, 1], 0.0), "2 limits for 1 slots"),
        ("propose", ([0], [-1], 0.0), "limits must be from 0"),
        ("propose", ([0], [10**6], 0.0), "limits must be from 0"),
        ("propose", ([0], [1], math.nan), "floor"),
    ],
)
def test_an_invalid_call_is_refused_and_changes_nothing(drafter, call, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(drafter, call)(*arguments)
    assert path_of(drafter, 0, 2) == [2, 3]
