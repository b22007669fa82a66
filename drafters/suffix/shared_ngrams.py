"""The n-grams that a worker is sent when its peers write more text than it can take in.

An n-gram is one 64-bit word: from the top, a hash of its context, the token that follows, and a grade. The grade says
how likely the token is there, and how often it was seen. A word stands alone, so it may be lost, repeated or late.
"""

from __future__ import annotations

import math
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.compiled import as_intp, entry, inner, prefetch
from drafters.protocol import Ints

Words = NDArray[np.uint64]

NGRAM_ORDERS = (1, 2, 3, 4, 6)  # the context lengths
# A grade stands for one of PROBS and one of COUNTS, and is the flat index in a table of both.
PROBS = 1 / (1 + np.exp(-np.linspace(-3.6, 3.0, 16)))
COUNTS = np.array([1, 2, 3, 5, 8, 16, 40, 120])
GRADES = len(PROBS) * len(COUNTS)
CONTEXT_COUNTS = np.outer(1 / PROBS, COUNTS).ravel()  # by grade: about how often the context had been seen
TOKEN_LIMIT = 2**32 // GRADES  # a larger token id does not fit in a word
BUCKETS, WAYS = 1 << 17, 8  # a worker's table. A bucket has its newest word first.
NGRAMS_PER_TOKEN = 1.4  # of a worker's allowance. docs/clusters.md compares their bytes.
_PROB_BOUNDS = np.sqrt(PROBS[:-1] * PROBS[1:])
_COUNT_BOUNDS = np.sqrt(COUNTS[:-1] * COUNTS[1:])
_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)


class Ngrams(NamedTuple):
    """A summary of other workers' text: its words, compressed to under six bytes each when they are thousands."""

    token_count: int
    compressed: bytes

    @staticmethod
    def of(words: Words) -> Ngrams:
        """The keys are sorted and kept as differences. Those are small, and zlib sees so if like bytes lie together."""
        ordered = np.sort(words)
        ordered = np.diff(ordered >> _HALF, prepend=np.uint64(0)) << _HALF | ordered & _LOW_HALF
        planes = ordered.astype("<u8").view(np.uint8).reshape(-1, 8).T
        return Ngrams(math.ceil(len(words) / NGRAMS_PER_TOKEN), zlib.compress(planes.tobytes(), level=1))

    def words(self) -> Words:
        planes = np.frombuffer(zlib.decompress(self.compressed), np.uint8).reshape(8, -1)
        ordered = planes.T.copy().view("<u8").ravel()
        return np.cumsum(ordered >> _HALF) << _HALF | ordered & _LOW_HALF


@inner
def extend_hash(hashed: np.uint64, token: int) -> np.uint64:
    mixed = (hashed + np.uint64(token + 3)) * np.uint64(0x9E3779B97F4A7C15)  # pads: -1, -2
    return (mixed ^ (mixed >> _HALF)) * np.uint64(0xD6E8FEB86659FD93)


@inner
def hash_contexts(text: Ints, end: int, hashes: Words) -> None:
    """Fill `hashes` with that of each order's context in `text[:end]`."""
    hashed, level = np.uint64(0), 0
    for back in range(1, NGRAM_ORDERS[-1] + 1):
        hashed = extend_hash(hashed, text[np.uintp(end - back)])
        if back == NGRAM_ORDERS[level]:
            hashes[level] = hashed
            level += 1


@inner
def _key(hashed: np.uint64) -> np.uint64:
    """A word's upper half. It is odd, so that no context matches an empty way."""
    return hashed >> _HALF | np.uint64(1)


@inner
def _bucket(table: Words, key: np.uint64) -> int:
    return as_intp(key * np.uint64(len(table)) >> _HALF)


@inner
def grade_of(prob: float, count: int) -> int:
    grade = 0
    for bound in _PROB_BOUNDS:
        grade += len(COUNTS) * (prob > bound)
    for bound in _COUNT_BOUNDS:
        grade += count > bound
    return grade


@inner
def make_word(hashed: np.uint64, token: int, grade: int) -> np.uint64:
    return _key(hashed) << _HALF | np.uint64(token * GRADES + grade)


@inner
def prefetch_bucket(table: Words, hashed: np.uint64) -> None:
    first_byte = 8 * WAYS * _bucket(table, _key(hashed))
    prefetch(table, first_byte)
    prefetch(table, first_byte + 8 * WAYS - 1)


@inner
def read_way(table: Words, hashed: np.uint64, way: int) -> tuple[int, int]:
    """The token and grade in one way of a context's bucket. The token is -1 if the word there is not the context's."""
    word = table[_bucket(table, _key(hashed)), way]
    if word >> _HALF != _key(hashed):
        return -1, 0
    low = as_intp(word & _LOW_HALF)
    return low // GRADES, low % GRADES


@inner
def _way_to_replace(bucket: Words, word: np.uint64) -> int:
    """That of the same context and token; else the oldest of another context; else the context's rarest token."""
    oldest_other, rarest = -1, 0
    for way in range(WAYS):
        if bucket[way] // np.uint64(GRADES) == word // np.uint64(GRADES):
            return way
        if bucket[way] >> _HALF != word >> _HALF:
            oldest_other = way
        if bucket[way] % np.uint64(len(COUNTS)) <= bucket[rarest] % np.uint64(len(COUNTS)):
            rarest = way
    return oldest_other if oldest_other >= 0 else rarest


@entry
def store_words(table: Words, words: Words) -> None:
    for word in words:
        bucket = table[_bucket(table, word >> _HALF)]
        for later in range(_way_to_replace(bucket, word), 0, -1):
            bucket[later] = bucket[later - 1]
        bucket[0] = word
