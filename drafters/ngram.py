"""Prompt lookup: copy what followed the longest recent match of the sequence's end in the sequence itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from drafters.calls import as_ints, as_limits
from drafters.compiled import as_intp, entry, ints_at
from drafters.history import DEPTH, MOST_MATCHES, Histories, Records, find_matches
from drafters.protocol import Drafter, Drafts, Ints

# How often a match of each length is followed by the same token again, as counted on chat at temperature 0.7.
_MEASURED = {1: 0.17, 2: 0.43, 3: 0.5, 4: 0.66, 6: 0.69, 10: 0.83, 18: 0.92, DEPTH: 0.97}
_ACCEPTANCE_RATES = np.interp(np.arange(DEPTH + 1), list(_MEASURED), list(_MEASURED.values()))


@entry
def _copy(records: Records, seq_ids: Ints, limits: Ints, min_prob: float, matches: Ints, drafts: Drafts) -> None:
    for row in range(len(seq_ids)):
        record = records[seq_ids[row]]
        text, position, length = ints_at(record.address, 1, record.capacity)[0], 0, 0
        for i in range(find_matches(record, text, record.end, as_intp(DEPTH), matches)):
            if matches[i, 1] > length:
                position, length = matches[i, 0], matches[i, 1]
        prob = 1.0
        for i in range(limits[row] if length else 0):
            prob *= _ACCEPTANCE_RATES[min(length + i, DEPTH)]
            if prob < min_prob:
                break
            # A copy that reaches the end of the text goes on into itself, which continues a repeating pattern.
            token = text[position + i] if position + i < record.end else drafts.tokens[row, position + i - record.end]
            drafts.tokens[row, i], drafts.parents[row, i], drafts.probs[row, i] = token, i - 1, prob
            drafts.counts[row] = i + 1


class NgramDrafter(Drafter):
    def __init__(self, max_sequences: int) -> None:
        self._histories = Histories(max_sequences)
        self._matches = np.zeros((MOST_MATCHES, 2), np.int32)

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        self._histories.start(seq_id, prompt)

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: object = None) -> None:
        self._histories.extend(as_ints("seq_ids", seq_ids), as_ints("starts", starts), as_ints("tokens", tokens))

    def finish(self, seq_id: int) -> None:
        self._histories.finish(seq_id)

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        seq_ids = self._histories.running(seq_ids)
        limits, width = as_limits(limits, len(seq_ids), min_prob)
        drafts = Drafts.empty(len(seq_ids), width)
        _copy(self._histories.records, seq_ids, limits, float(min_prob), self._matches, drafts)
        return drafts
