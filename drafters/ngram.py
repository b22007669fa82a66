"""Prompt lookup: copy what followed the longest recent match of the sequence's end in the sequence itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from drafters.calls import as_ints, as_limits
from drafters.compiled import entry, ints_at, wide
from drafters.history import DEPTH, MOST_MATCHES, Histories, Records, find_matches
from drafters.protocol import Drafter, Drafts, Ints

# How often a match of each length is followed by the same token again, as counted on chat at temperature 0.7.
_MEASURED = {1: 0.17, 2: 0.43, 3: 0.5, 4: 0.66, 6: 0.69, 10: 0.83, 18: 0.92, DEPTH: 0.97}
_HIT_RATES = np.interp(np.arange(DEPTH + 1), list(_MEASURED), list(_MEASURED.values()))


@entry
def _copy(records: Records, slots: Ints, limits: Ints, floor: float, matches: Ints, drafts: Drafts) -> None:
    for row in range(len(slots)):
        record = records[slots[row]]
        text, place, length = ints_at(record.address, 1, record.capacity)[0], 0, 0
        for i in range(find_matches(record, text, record.end, wide(DEPTH), matches)):
            if matches[i, 1] > length:
                place, length = matches[i, 0], matches[i, 1]
        chance = 1.0
        for i in range(limits[row] if length else 0):
            chance *= _HIT_RATES[min(length + i, DEPTH)]
            if chance < floor:
                break
            # A copy that reaches the end of the text goes on into itself, which continues a repeating pattern.
            token = text[place + i] if place + i < record.end else drafts.tokens[row, place + i - record.end]
            drafts.tokens[row, i], drafts.parents[row, i], drafts.chances[row, i] = token, i - 1, chance
            drafts.counts[row] = i + 1


class NgramDrafter(Drafter):
    def __init__(self, slots: int) -> None:
        self._histories = Histories(slots)
        self._matches = np.zeros((MOST_MATCHES, 2), np.int32)

    def start(self, slot: int, prompt: Ints, seed: int, settings: Any) -> None:
        self._histories.start(slot, prompt)

    def extend(self, slots: Ints, starts: Ints, tokens: Ints, hidden: object = None) -> None:
        self._histories.extend(as_ints("slots", slots), as_ints("starts", starts), as_ints("tokens", tokens))

    def finish(self, slot: int) -> None:
        self._histories.finish(slot)

    def propose(self, slots: Ints, limits: Ints, floor: float) -> Drafts:
        slots = self._histories.running(slots)
        limits, width = as_limits(limits, len(slots), floor)
        drafts = Drafts.empty(len(slots), width)
        _copy(self._histories.records, slots, limits, float(floor), self._matches, drafts)
        return drafts
