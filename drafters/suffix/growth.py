"""Grows each sequence's draft, always by the likeliest token that is not yet in it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from drafters.compiled import as_intp, inner, long_entry
from drafters.history import DEPTH, Records
from drafters.protocol import Drafts, Ints
from drafters.suffix.cache import Store
from drafters.suffix.index import PREFETCH_LEAD, Index, prefetch_context
from drafters.suffix.votes import VoteBuffers, count_votes, find_voters, load_contexts

_NEGLIGIBLE = 8  # a vote this many times smaller than the probability that a token needs is not counted


class DraftShape(NamedTuple):
    tree: bool
    length_factor: float
    min_prob: float


@inner
def _enqueue(drafts: Drafts, row: int, low: int, high: int, limit: int, token: int, prob: np.float32) -> int:
    """Sort a child of the token `low - 1` into a row's candidates, `low:high`, and return their new end."""
    tokens, parents, probs = drafts.tokens[row], drafts.parents[row], drafts.probs[row]
    if high == limit and prob <= probs[high - 1]:
        return high
    at = min(high, limit - 1)
    while at > low and probs[at - 1] < prob:
        tokens[at], parents[at], probs[at] = tokens[at - 1], parents[at - 1], probs[at - 1]
        at -= 1
    tokens[at], parents[at], probs[at] = token, low - 1, prob
    return min(high + 1, limit)


@inner
def _load_path(drafts: Drafts, row: int, node: int, buffers: VoteBuffers) -> int:
    """Put a drafted token and its ancestors after the contexts, and return how many they are."""
    depth, at = 0, node
    while at >= 0:
        depth, at = depth + 1, drafts.parents[row, at]
    for position in range(DEPTH + depth - 1, DEPTH - 1, -1):
        buffers.own_context[position] = buffers.cache_context[position] = drafts.tokens[row, node]
        node = drafts.parents[row, node]
    return depth


@long_entry
def grow(
    index: Index,
    store: Store,
    records: Records,
    buffers: VoteBuffers,
    seq_ids: Ints,
    limits: Ints,
    shape: DraftShape,
    drafts: Drafts,
) -> None:
    """A best-first search, whose priority queue is the draft's own row.

    The first `expanded` tokens of a row are final. The candidates follow, likeliest first, up to `filled`. Each round
    adds the children of the last final token to the candidates, and makes the best candidate final.
    """
    for row in range(len(seq_ids)):
        for stage in range(2):  # prefetch for the sequences that come next
            ahead = row + (2 - stage) * PREFETCH_LEAD
            if ahead < len(seq_ids):
                prefetch_context(index, store.streams[seq_ids[ahead]].tail, as_intp(DEPTH), stage)
        record, limit = records[seq_ids[row]], as_intp(limits[row])
        load_contexts(record, buffers)
        expanded, filled = as_intp(0), as_intp(0)
        while expanded <= filled and expanded < limit:
            parent_prob = drafts.probs[row, expanded - 1] if expanded else 1.0
            needed = max(shape.min_prob, drafts.probs[row, limit - 1] if filled == limit else 0.0)
            if parent_prob <= needed:
                break
            depth = _load_path(drafts, row, expanded - 1, buffers)
            voters, matched = find_voters(index, store, record, depth, buffers)
            if not expanded and shape.length_factor * matched < limit:
                limit = as_intp(shape.length_factor * matched)
                if not limit:
                    break
            room = limit if shape.tree else expanded + 1
            for i in range(count_votes(index, store, buffers, voters, needed / parent_prob / _NEGLIGIBLE)):
                prob = np.float32(parent_prob * min(buffers.probs[i], 1.0))
                if prob >= shape.min_prob:
                    filled = _enqueue(drafts, row, expanded, filled, room, buffers.tokens[i], prob)
            expanded += 1
        drafts.counts[row] = filled
