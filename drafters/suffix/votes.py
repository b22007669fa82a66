"""The chance of each next token, as a weighted vote.

The voters are each level of the cache that matches, a twin (a cached output that is equal to this one so far), each
earlier occurrence in the sequence itself, and the common tokens. A voter splits its weight between its successors by
their counts, and a weight of 1 goes to "none of these". A voter's weight depends on its kind: a cell of WEIGHTS.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.compiled import inner, ints_at, wide
from drafters.history import DEPTH, MOST_MATCHES, find_matches
from drafters.protocol import Floats, Ints
from drafters.suffix.cache import COMMON, Store, offset_of, twin_level
from drafters.suffix.index import ORDERS, Index, look_up, newest
from drafters.suffix.vote_weights import FIRST_CELL, SHAPES

LISTED = 12  # successors of a voter that are read
_MOST_VOTERS = len(ORDERS) + MOST_MATCHES + 2
_MOST_CANDIDATES = (len(ORDERS) + 1) * LISTED + MOST_MATCHES + COMMON
_SEATS = 256
_CACHE, _TWIN, _OWN, _COMMON = (FIRST_CELL[kind] for kind in ("cache", "twin", "own", "common"))
_CACHE_SHAPE, _TWIN_SHAPE, _OWN_SHAPE = SHAPES["cache"], SHAPES["twin"], SHAPES["own"]
_LENGTH_CLASS = np.searchsorted((1, 2, 3, 4, 5, 7, 10, 16, DEPTH), np.arange(DEPTH + 1), side="right") - 1


class Ballot(NamedTuple):
    """The weights, and scratch space."""

    weights: Floats
    own_context: Ints  # the last DEPTH tokens of the sequence, then the drafted path
    cache_context: Ints  # the same without the prompt
    found: Ints
    matches: Ints
    voters: Ints  # [n, 3]: cell, count, and a token or ~block. Block 0 stands for the common tokens.
    tokens: Ints  # the candidates
    chances: Floats
    seats: NDArray[np.uint8]  # a hash table of 1 + a candidate's place

    @staticmethod
    def of(weights: Floats, longest_path: int) -> Ballot:
        def ints(*shape: int) -> Ints:
            return np.zeros(shape, np.int32)

        contexts = ints(DEPTH + longest_path), ints(DEPTH + longest_path)
        evidence = ints(len(ORDERS), 2), ints(MOST_MATCHES, 2), ints(_MOST_VOTERS, 3)
        candidates = ints(_MOST_CANDIDATES), np.zeros(_MOST_CANDIDATES, np.float32)
        return Ballot(weights, *contexts, *evidence, *candidates, np.zeros(_SEATS, np.uint8))


@inner
def load_contexts(record: Any, ballot: Ballot) -> None:
    text = ints_at(record.address, 1, record.capacity)[0]
    for i in range(DEPTH):
        place = record.end - DEPTH + i
        ballot.own_context[i] = text[np.uintp(place)]
        ballot.cache_context[i] = text[np.uintp(place if place >= record.output_start else 0)]


@inner
def _enrol(voters: Ints, at: int, cell: int, count: int, choice: int) -> int:
    voters[at, 0], voters[at, 1], voters[at, 2] = cell, count, choice
    return at + 1


@inner
def gather(index: Index, store: Store, record: Any, drafted: int, ballot: Ballot) -> tuple[int, int]:
    """Find the voters on what follows a path of `drafted` tokens. Returns how many, and the longest match."""
    voters, count, end = ballot.voters, wide(0), DEPTH + drafted
    length = record.end - record.output_start + drafted
    deepest = twin_level(index, length)
    levels = look_up(index, ballot.cache_context, end, deepest + 1, ballot.found)
    longest = min(index.orders[levels - 1], length) if levels else 0
    for level in range(levels):
        seen, value = wide(ballot.found[level, 0]), ballot.found[level, 1]
        choice = wide(index.text[value] if value >= 0 else value)
        if level == deepest and offset_of(store, newest(index, value)) == length:
            rate = store.state[0].twin_rate
            cell = (rate > 0.6) + (rate > 0.85) + (rate > 0.97)
            cell = cell * _TWIN_SHAPE[1] + (length > 2) + (length > 8) + (length > 24) + (length > 64)
            count = _enrol(voters, count, _TWIN + cell, seen, choice)
        if index.orders[level] <= length:
            kinds = 1 if value >= 0 else index.lists[~value, 1]
            cell = level * _CACHE_SHAPE[1] + (seen > 1) + (seen > 2) + (seen > 4) + (seen > 10) + (seen > 40)
            cell = cell * _CACHE_SHAPE[2] + (kinds > 1) * (1 + (3 * kinds > seen) + (3 * kinds > 2 * seen))
            cell = cell * _CACHE_SHAPE[3] + min(levels - 1 - level, 2)
            count = _enrol(voters, count, _CACHE + cell, seen, choice)

    matches = ballot.matches
    found, best = find_matches(record, ballot.own_context, end, wide(index.orders[-1]), matches), 0
    for i in range(found):
        best = max(best, matches[i, 1])
    text = ints_at(record.address, 1, record.capacity)[0]
    for i in range(found):
        place, matched = matches[i, 0], matches[i, 1]
        age = record.end + drafted - place
        cell = _LENGTH_CLASS[matched] * _OWN_SHAPE[1] + (4 if place < record.output_start else 0)
        cell = (cell + (age > 8) + (age > 40) + (age > 160)) * _OWN_SHAPE[2] + (found > 1) + (found > 3)
        cell = cell * _OWN_SHAPE[3] + (matched < best) + 2 * (matched < longest)
        count = _enrol(voters, count, _OWN + cell, wide(1), wide(text[place]))
    if store.common[0, 0]:
        count = _enrol(voters, count, _COMMON + min(levels, 3), wide(store.common[0, 0]), wide(-1))
    return count, max(longest, best)


@inner
def _credit(ballot: Ballot, candidates: int, token: int, chance: float) -> int:
    seat = np.uintp(token & (_SEATS - 1))
    while ballot.seats[seat]:
        at = np.uintp(ballot.seats[seat] - 1)
        if ballot.tokens[at] == token:
            ballot.chances[at] += chance
            return candidates
        seat = np.uintp((wide(seat) + 1) & (_SEATS - 1))
    ballot.seats[seat], ballot.tokens[candidates], ballot.chances[candidates] = candidates + 1, token, chance
    return candidates + 1


@inner
def tally(index: Index, store: Store, ballot: Ballot, voters: int, least: float) -> int:
    """Fill the candidates and their chances, and say how many there are. A list is read down to the share `least`."""
    total, candidates = 1.0, wide(0)
    for i in range(voters):
        total += ballot.weights[np.uintp(ballot.voters[i, 0])]
    for seat in range(_SEATS):
        ballot.seats[seat] = 0
    for i in range(voters):
        weight, choice = ballot.weights[np.uintp(ballot.voters[i, 0])] / total, ballot.voters[i, 2]
        if choice >= 0:
            candidates = _credit(ballot, candidates, choice, weight)
            continue
        lists, most = (store.common, COMMON) if choice == -1 else (index.lists, LISTED)
        block, weight = wide(~choice), weight / ballot.voters[i, 1]
        for at in range(block + 1, block + 1 + min(lists[block, 1], most)):
            chance = weight * lists[np.uintp(at), 1]
            if chance < least:
                break
            candidates = _credit(ballot, candidates, lists[np.uintp(at), 0], chance)
    return candidates
