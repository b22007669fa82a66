"""Grows each sequence's draft, always by the likeliest token that is not yet in it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from drafters.compiled import entry, inner, wide
from drafters.history import DEPTH, Records
from drafters.protocol import Drafts, Ints
from drafters.suffix.cache import Store
from drafters.suffix.index import LEAD, Index, anticipate
from drafters.suffix.votes import Ballot, gather, load_contexts, tally

_SLACK = 8  # a vote under this part of the chance that a token needs is not counted


class Shape(NamedTuple):
    tree: bool
    length_factor: float
    floor: float


@inner
def _offer(drafts: Drafts, row: int, low: int, high: int, limit: int, token: int, chance: np.float32) -> int:
    """Sort a child of the token `low - 1` into the waiting part `low:high` of a row, and return that part's end."""
    tokens, parents, chances = drafts.tokens[row], drafts.parents[row], drafts.chances[row]
    if high == limit and chance <= chances[high - 1]:
        return high
    at = min(high, limit - 1)
    while at > low and chances[at - 1] < chance:
        tokens[at], parents[at], chances[at] = tokens[at - 1], parents[at - 1], chances[at - 1]
        at -= 1
    tokens[at], parents[at], chances[at] = token, low - 1, chance
    return min(high + 1, limit)


@inner
def _load_path(drafts: Drafts, row: int, node: int, ballot: Ballot) -> int:
    depth, at = 0, node
    while at >= 0:
        depth, at = depth + 1, drafts.parents[row, at]
    for place in range(DEPTH + depth - 1, DEPTH - 1, -1):
        ballot.own_context[place] = ballot.cache_context[place] = drafts.tokens[row, node]
        node = drafts.parents[row, node]
    return depth


@entry
def grow(
    index: Index,
    store: Store,
    records: Records,
    ballot: Ballot,
    slots: Ints,
    limits: Ints,
    shape: Shape,
    drafts: Drafts,
) -> None:
    """A row is its own queue: the tokens before `fixed` are settled, and the rest wait in order of their chances."""
    for row in range(len(slots)):
        for step in range(2):
            ahead = row + (2 - step) * LEAD
            if ahead < len(slots):
                anticipate(index, store.streams[slots[ahead]].tail, wide(DEPTH), step)
        record, limit = records[slots[row]], wide(limits[row])
        load_contexts(record, ballot)
        fixed, filled = wide(0), wide(0)
        while fixed <= filled and fixed < limit:
            reach = drafts.chances[row, fixed - 1] if fixed else 1.0
            needed = max(shape.floor, drafts.chances[row, limit - 1] if filled == limit else 0.0)
            if reach <= needed:
                break
            voters, matched = gather(index, store, record, _load_path(drafts, row, fixed - 1, ballot), ballot)
            if not fixed and shape.length_factor * matched < limit:
                limit = wide(shape.length_factor * matched)
                if not limit:
                    break
            room = limit if shape.tree else fixed + 1
            for i in range(tally(index, store, ballot, voters, needed / reach / _SLACK)):
                chance = np.float32(reach * min(ballot.chances[i], 1.0))
                if chance >= shape.floor:
                    filled = _offer(drafts, row, fixed, filled, room, ballot.tokens[i], chance)
            fixed += 1
        drafts.counts[row] = filled
