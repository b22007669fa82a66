"""The probability of each next token, as a weighted vote.

The voters are each level of the cache that matches, a twin (a cached output that is equal to this one so far), each
earlier occurrence in the sequence itself, each shared n-gram that matches, and the common tokens. A voter splits its
weight between its successors by their counts, and a weight of 1 goes to "none of these". A voter's weight depends on
its kind: a cell of WEIGHTS.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.compiled import as_intp, inner, ints_at
from drafters.history import DEPTH, MOST_MATCHES, find_matches
from drafters.protocol import Floats, Ints
from drafters.suffix.cache import COMMON, Store, offset_of, twin_level
from drafters.suffix.index import ORDERS, Index, look_up, newest
from drafters.suffix.shared_ngrams import (
    CONTEXT_COUNTS,
    GRADES,
    NGRAM_ORDERS,
    WAYS,
    Words,
    hash_contexts,
    prefetch_bucket,
    read_way,
)
from drafters.suffix.vote_weights import FIRST_CELL, SHAPES

LISTED = 12  # successors of a voter that are read
_MOST_NGRAMS = len(NGRAM_ORDERS) * WAYS
_MOST_VOTERS = len(ORDERS) + MOST_MATCHES + _MOST_NGRAMS + 2
_MOST_CANDIDATES = (len(ORDERS) + 1) * LISTED + MOST_MATCHES + _MOST_NGRAMS + COMMON
_TABLE_SIZE = 256
_CACHE, _TWIN, _OWN, _COMMON, _NGRAM = (FIRST_CELL[kind] for kind in ("cache", "twin", "own", "common", "ngram"))
_CACHE_SHAPE, _TWIN_SHAPE, _OWN_SHAPE = SHAPES["cache"], SHAPES["twin"], SHAPES["own"]
_NGRAM_SHAPE = (*SHAPES["ngram"][:3], GRADES)  # a grade spans the last two axes
_LENGTH_CLASS = np.searchsorted((1, 2, 3, 4, 5, 7, 10, 16, DEPTH), np.arange(DEPTH + 1), side="right") - 1


class VoteBuffers(NamedTuple):
    """The weights, and scratch space."""

    weights: Floats
    own_context: Ints  # the last DEPTH tokens of the sequence, then the drafted path
    cache_context: Ints  # the same without the prompt
    found: Ints
    matches: Ints
    hashes: Words  # of the context, at each of NGRAM_ORDERS
    voters: Ints  # [n, 3]: cell, count, and a token or ~block. Block 0 stands for the common tokens.
    tokens: Ints  # the candidates
    probs: Floats
    candidate_table: NDArray[np.uint8]  # a hash table by token: a candidate's index plus 1, or 0 if empty

    @staticmethod
    def of(weights: Floats, longest_path: int) -> VoteBuffers:
        return VoteBuffers(
            weights=weights,
            own_context=np.zeros(DEPTH + longest_path, np.int32),
            cache_context=np.zeros(DEPTH + longest_path, np.int32),
            found=np.zeros((len(ORDERS), 2), np.int32),
            matches=np.zeros((MOST_MATCHES, 2), np.int32),
            hashes=np.zeros(len(NGRAM_ORDERS), np.uint64),
            voters=np.zeros((_MOST_VOTERS, 3), np.int32),
            tokens=np.zeros(_MOST_CANDIDATES, np.int32),
            probs=np.zeros(_MOST_CANDIDATES, np.float32),
            candidate_table=np.zeros(_TABLE_SIZE, np.uint8),
        )


@inner
def load_contexts(record: Any, buffers: VoteBuffers) -> None:
    text = ints_at(record.address, 1, record.capacity)[0]
    for i in range(DEPTH):
        position = record.end - DEPTH + i
        buffers.own_context[i] = text[np.uintp(position)]
        buffers.cache_context[i] = text[np.uintp(position if position >= record.output_start else 0)]


@inner
def _add_voter(voters: Ints, at: int, cell: int, count: int, choice: int) -> int:
    voters[at, 0], voters[at, 1], voters[at, 2] = cell, count, choice
    return at + 1


@inner
def _bin(value: float, bounds: tuple[float, ...]) -> int:
    """How many of the bounds a value is above."""
    above = 0
    for bound in bounds:
        above += value > bound
    return above


@inner
def _cell(shape: tuple[int, ...], a: int, b: int, c: int, d: int) -> int:
    """The flat index in a table of weights with four axes. `vote_weights.FACTORS` names them."""
    return ((a * shape[1] + b) * shape[2] + c) * shape[3] + d


@inner
def _add_ngram_voters(table: Words, buffers: VoteBuffers, count: int, levels: int) -> int:
    """`levels` of the cache match too."""
    for order in range(len(NGRAM_ORDERS)):
        most_seen = 0.0
        for way in range(WAYS):
            token, grade = read_way(table, buffers.hashes[order], way)
            if token >= 0:
                # A word is stale if newer ones show that its context has since been seen far more often.
                most_seen = max(most_seen, CONTEXT_COUNTS[grade])
                staleness = _bin(most_seen / CONTEXT_COUNTS[grade], (1.5, 3.0, 6.0, 15.0))
                cell = _cell(_NGRAM_SHAPE, as_intp(order), levels, staleness, grade)
                count = _add_voter(buffers.voters, count, _NGRAM + cell, as_intp(1), token)
    return count


@inner
def find_voters(index: Index, store: Store, record: Any, drafted: int, buffers: VoteBuffers) -> tuple[int, int]:
    """Find the voters on what follows a path of `drafted` tokens. Returns how many, and the longest match."""
    voters, count, end = buffers.voters, as_intp(0), DEPTH + drafted
    length = record.end - record.output_start + drafted
    if len(store.ngrams):  # their buckets load while the other voters are found
        hash_contexts(buffers.cache_context, end, buffers.hashes)
        for hashed in buffers.hashes:
            prefetch_bucket(store.ngrams, hashed)
    deepest = twin_level(index, length)
    levels = look_up(index, buffers.cache_context, end, deepest + 1, buffers.found)
    longest = min(index.orders[levels - 1], length) if levels else 0
    for level in range(levels):
        seen, value = as_intp(buffers.found[level, 0]), buffers.found[level, 1]
        choice = as_intp(index.text[value] if value >= 0 else value)
        if level == deepest and offset_of(store, newest(index, value)) == length:
            rate = store.state[0].twin_rate
            cell = _bin(rate, (0.6, 0.85, 0.97)) * _TWIN_SHAPE[1] + _bin(length, (2, 8, 24, 64))
            count = _add_voter(voters, count, _TWIN + cell, seen, choice)
        if index.orders[level] <= length:
            successors = 1 if value >= 0 else index.lists[~value, 1]
            occurrences = _bin(seen, (1, 2, 4, 10, 40))
            variety = 1 + _bin(3 * successors, (seen, 2 * seen)) if successors > 1 else 0
            cell = _cell(_CACHE_SHAPE, level, occurrences, variety, min(levels - 1 - level, 2))
            count = _add_voter(voters, count, _CACHE + cell, seen, choice)

    matches = buffers.matches
    found, best = find_matches(record, buffers.own_context, end, as_intp(index.orders[-1]), matches), 0
    for i in range(found):
        best = max(best, matches[i, 1])
    text = ints_at(record.address, 1, record.capacity)[0]
    for i in range(found):
        position, matched = matches[i, 0], matches[i, 1]
        in_prompt = position < record.output_start
        distance = _bin(record.end + drafted - position, (8, 40, 160)) + 4 * in_prompt
        outmatched = (matched < best) + 2 * (matched < longest)
        cell = _cell(_OWN_SHAPE, _LENGTH_CLASS[matched], distance, _bin(found, (1, 3)), outmatched)
        count = _add_voter(voters, count, _OWN + cell, as_intp(1), as_intp(text[position]))
    if len(store.ngrams):
        count = _add_ngram_voters(store.ngrams, buffers, count, as_intp(levels))
    if store.common[0, 0]:
        count = _add_voter(voters, count, _COMMON + min(levels, 3), as_intp(store.common[0, 0]), as_intp(-1))
    return count, max(longest, best)


@inner
def _add_vote(buffers: VoteBuffers, candidates: int, token: int, prob: float) -> int:
    probe = np.uintp(token & (_TABLE_SIZE - 1))
    while buffers.candidate_table[probe]:
        at = np.uintp(buffers.candidate_table[probe] - 1)
        if buffers.tokens[at] == token:
            buffers.probs[at] += prob
            return candidates
        probe = np.uintp((as_intp(probe) + 1) & (_TABLE_SIZE - 1))
    buffers.candidate_table[probe], buffers.tokens[candidates], buffers.probs[candidates] = candidates + 1, token, prob
    return candidates + 1


@inner
def count_votes(index: Index, store: Store, buffers: VoteBuffers, voters: int, least: float) -> int:
    """Fill the candidates and their probabilities, and count them. A list is read down to the share `least`."""
    total, candidates = 1.0, as_intp(0)
    for i in range(voters):
        total += buffers.weights[np.uintp(buffers.voters[i, 0])]
    for probe in range(_TABLE_SIZE):
        buffers.candidate_table[probe] = 0
    for i in range(voters):
        weight, choice = buffers.weights[np.uintp(buffers.voters[i, 0])] / total, buffers.voters[i, 2]
        if choice >= 0:
            candidates = _add_vote(buffers, candidates, choice, weight)
            continue
        lists, most = (store.common, COMMON) if choice == -1 else (index.lists, LISTED)
        block, weight = as_intp(~choice), weight / buffers.voters[i, 1]
        for at in range(block + 1, block + 1 + min(lists[block, 1], most)):
            prob = weight * lists[np.uintp(at), 1]
            if prob < least:
                break
            candidates = _add_vote(buffers, candidates, lists[np.uintp(at), 0], prob)
    return candidates
