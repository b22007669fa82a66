"""Counts the n-grams of all workers' text in the relay, and picks those that the workers would gain most from.

An n-gram's gain is how often it can be expected again, times how much it would change a worker's estimate of its token.
So one that a shorter n-gram already predicts is not sent. The counts are lossy, in a table of fixed size.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.compiled import as_intp, inner, long_entry, prefetch
from drafters.history import PAD
from drafters.protocol import Ints
from drafters.suffix.shared_ngrams import (
    COUNTS,
    NGRAM_ORDERS,
    NGRAMS_PER_TOKEN,
    PROBS,
    TOKEN_LIMIT,
    Ngrams,
    Words,
    extend_hash,
    grade_of,
    hash_contexts,
    make_word,
)

if TYPE_CHECKING:
    from drafters.suffix.updates import Updates

BUCKETS, _WAYS = 1 << 20, 7  # of the counts: 66 MB
MOST_CANDIDATES = 1 << 18  # for one summary
AGE_TOKENS = 1 << 24  # after so many, the counts are halved and any n-gram may be sent again
_TAILS = 1 << 18
_LONGEST = NGRAM_ORDERS[-1]
_LOST = -2  # stands for the context of a piece whose predecessor was not read. No worker looks that up.

# A worker drafts its own repeats without help. So a rare n-gram counts only once for each writer: a run of one worker's
# outputs, which are often siblings. Writers are told apart by one of 16 bits.
_OUTPUTS_PER_WRITER = 32
_RARE = 14

# docs/clusters.md says what these were tuned on.
_PROB_DISCOUNT, _CONTEXT_PRIOR = 0.6, 0.5  # a probability is (count - discount) / (the context's count + prior)
_REPEAT_DISCOUNTS = (0.7, 0.75, 0.8, 0.85, 0.9)  # by order: a count, less this, is the repeats to be expected
_ORDER_WORTH = (1.0, 0.85, 0.72, 0.61, 0.52)  # by order: a long context is more often one that a worker has itself
_EVEN_ODDS_PROB = 0.3  # a token of this probability is taken to be drafted half of the time
_CORRECTION_WORTH = 0.3  # of a new grade for an n-gram that has been sent
_LEAST_GAIN = 0.05

# The count of a context or of an n-gram; 0 is empty. `sent` is 1 plus the index in PROBS that was sent, or 0.
_SLOT = np.dtype([("count", "u4"), ("check", "u2"), ("writers", "u2"), ("sent", "u1")])
_BUCKET_BYTES = _WAYS * _SLOT.itemsize
# The last tokens of an output, for its next piece. `key` is the output's hash plus its length.
_TAIL = np.dtype([("key", "u8"), ("tokens", "i4", (_LONGEST,))])
_CANDIDATE = np.dtype([("word", "u8"), ("slot", "i4"), ("gain", "f4")])


class _Tables(NamedTuple):
    slots: NDArray[Any]  # of _SLOT
    tails: NDArray[Any]  # of _TAIL, by the output's hash
    candidates: NDArray[Any]  # of _CANDIDATE
    context: Ints  # scratch: the tokens before the one that is counted
    hashes: Words  # scratch: their hash at each order


@inner
def _bucket(slots: NDArray[Any], hashed: np.uint64) -> int:
    return as_intp((hashed >> np.uint64(32)) * np.uint64(len(slots) // _WAYS) >> np.uint64(32))


@inner
def _prefetch_bucket(slots: NDArray[Any], hashed: np.uint64) -> None:
    first_byte = _bucket(slots, hashed) * _BUCKET_BYTES
    prefetch(slots, first_byte)
    prefetch(slots, first_byte + _BUCKET_BYTES - 1)


@inner
def _find_or_claim(slots: NDArray[Any], hashed: np.uint64) -> int:
    """The slot of a hash. A new one takes that of the lowest count in its bucket."""
    first, check = _bucket(slots, hashed) * _WAYS, np.uint16(hashed >> np.uint64(16))
    rarest = first + as_intp(check) % _WAYS  # so that equals are not always evicted from the same way
    for at in range(first, first + _WAYS):
        if slots[at].check == check and slots[at].count:
            return at
        if slots[at].count < slots[rarest].count:
            rarest = at
    slot = slots[rarest]
    slot.count, slot.check, slot.writers, slot.sent = 0, check, 0, 0
    return rarest


@inner
def _drafted_share(prob: float) -> float:
    return prob / (prob + _EVEN_ODDS_PROB)


@inner
def _count_token(tables: _Tables, token: int, writer: int, least_gain: float, candidate: Any) -> bool:
    """Count a token after `tables.context`. If one of its n-grams gains more than `least_gain`, the best is noted."""
    slots, hashes = tables.slots, tables.hashes
    hash_contexts(tables.context, as_intp(_LONGEST), hashes)
    for hashed in hashes:
        _prefetch_bucket(slots, hashed)
        _prefetch_bucket(slots, extend_hash(~hashed, token))
    best_gain = least_gain
    known_prob = 0.0  # what the workers were told by the longest n-gram so far
    for order, hashed in enumerate(hashes):
        at = _find_or_claim(slots, extend_hash(~hashed, token))
        ngram = slots[at]
        if ngram.sent:
            known_prob = PROBS[ngram.sent - 1]
        if ngram.writers & writer and ngram.count < _RARE:
            continue
        ngram.writers |= writer
        ngram.count += 1
        count = as_intp(ngram.count)
        context = slots[_find_or_claim(slots, hashed)]
        context.count = max(context.count + 1, count)  # it may have been evicted since the n-gram was first counted
        prob = (count - _PROB_DISCOUNT) / (context.count + _CONTEXT_PRIOR)
        change = abs(_drafted_share(prob) - _drafted_share(known_prob))
        gain = (count - _REPEAT_DISCOUNTS[order]) * change * _ORDER_WORTH[order]
        if ngram.sent:
            gain *= _CORRECTION_WORTH
        if gain > best_gain:
            grade = grade_of(prob, count)
            if ngram.sent != 1 + grade // len(COUNTS):
                candidate.word, candidate.slot, candidate.gain = make_word(hashed, token, grade), at, gain
                best_gain = gain
    return best_gain > least_gain


@long_entry
def _count_pieces(
    tables: _Tables,
    source: int,
    streams: NDArray[np.int64],
    offsets: Ints,
    starts: Ints,
    tokens: Ints,
    least_gain: float,
    candidates: int,
) -> int:
    """Returns the new number of candidates. Once they fill their array, the last is overwritten."""
    context, source_hash = tables.context, extend_hash(np.uint64(0), source)
    for i in range(len(streams)):
        writer = 1 << as_intp(extend_hash(source_hash, streams[i] // _OUTPUTS_PER_WRITER) >> np.uint64(60))
        output_hash = extend_hash(source_hash, streams[i])
        tail = tables.tails[as_intp(output_hash >> np.uint64(32)) % len(tables.tails)]
        continues = tail.key == output_hash + np.uint64(offsets[i])
        for back in range(_LONGEST):
            context[back] = PAD if offsets[i] == 0 else tail.tokens[back] if continues else _LOST
        for token in tokens[starts[i] : starts[i + 1]]:
            if token < TOKEN_LIMIT and _count_token(tables, token, writer, least_gain, tables.candidates[candidates]):
                candidates = min(candidates + 1, len(tables.candidates) - 1)
            for back in range(_LONGEST - 1):
                context[back] = context[back + 1]
            context[_LONGEST - 1] = token
        tail.key = output_hash + np.uint64(offsets[i] + starts[i + 1] - starts[i])
        for back in range(_LONGEST):
            tail.tokens[back] = context[back]
    return candidates


class NgramCounter:
    """The suffix cache's `Summarizer`."""

    def __init__(self) -> None:
        self._tables = _Tables(
            slots=np.zeros(BUCKETS * _WAYS, _SLOT),
            tails=np.zeros(_TAILS, _TAIL),
            candidates=np.zeros(MOST_CANDIDATES, _CANDIDATE),
            context=np.zeros(_LONGEST, np.int32),
            hashes=np.zeros(len(NGRAM_ORDERS), np.uint64),
        )
        self._candidates = 0
        self._least_gain = _LEAST_GAIN
        self._tokens_since_aging = 0

    def read(self, source: int, updates: Updates) -> None:
        streams, offsets, starts, tokens, _ = updates.checked()
        self._candidates = _count_pieces(
            self._tables, source, streams, offsets, starts, tokens, self._least_gain, self._candidates
        )
        self._tokens_since_aging += len(tokens)

    def summarize(self, max_tokens: int) -> Ngrams:
        """The best of the n-grams that were read since the last call. Any other is judged again when it next occurs."""
        room = int(max_tokens * NGRAMS_PER_TOKEN)
        newest_first = self._tables.candidates[: self._candidates][::-1]
        distinct = newest_first[np.unique(newest_first["slot"], return_index=True)[1]]
        best = distinct[np.argsort(-distinct["gain"], kind="stable")[:room]]
        self._candidates = 0
        # What is far below this summary's worst will not get into the next, and would only have to be sorted.
        worst_gain = float(best["gain"][-1]) if 0 < room == len(best) else 0.0
        self._least_gain = max(worst_gain / 4, _LEAST_GAIN)
        slots = self._tables.slots
        slots["sent"][best["slot"]] = 1 + best["word"] // len(COUNTS) % len(PROBS)
        if self._tokens_since_aging >= AGE_TOKENS:  # follows a job's changes, and repairs what workers have missed
            self._tokens_since_aging = 0
            slots["count"] >>= 1
            slots["writers"] = slots["sent"] = 0
        return Ngrams.of(best["word"])
