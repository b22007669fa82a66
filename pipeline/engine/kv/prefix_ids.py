"""Names for token prefixes, under which the prefix cache keeps blocks and recurrent states.

A prefix is named by its last block's tokens and the id of the prefix before that block. Both are compared in full: no
hash is trusted. An id is never given twice, so forgetting one can cost a cache hit and nothing else.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from reprise_kernels.compiling import called, compiled

NO_ID = 0
_WAYS = 8  # the records in a bucket, of which the least recently used makes room
_RECORDS_PER_PREFIX = 4  # so that a bucket seldom overflows with prefixes that are still cached


class _Table(NamedTuple):
    records: np.ndarray  # [buckets, _WAYS]
    clock: np.ndarray  # [1] counts look-ups; a new id is the time of its first


@called
def _id_of(table: _Table, parent_id: int, tokens: np.ndarray, add: bool) -> int:
    """Of the prefix `parent_id` followed by these tokens, which are a block or less."""
    hashed = parent_id
    for token in tokens:
        hashed = (hashed * 1_000_003 + token) & 0xFFFFFFFFFF
    bucket, oldest = table.records[hashed % len(table.records)], 0
    table.clock[0] += 1
    for way in range(_WAYS):
        record = bucket[way]
        same = record.parent_id == parent_id and record.length == len(tokens)
        for i in range(len(tokens) if same else 0):
            same &= record.tokens[i] == tokens[i]
        if same:
            record.used = table.clock[0]
            return record.id
        if record.used < bucket[oldest].used:
            oldest = way
    if not add:
        return NO_ID
    record = bucket[oldest]
    record.id = record.used = table.clock[0]
    record.parent_id, record.length = parent_id, len(tokens)
    for i in range(len(tokens)):
        record.tokens[i] = tokens[i]
    return record.id


@compiled
def _chain(table: _Table, parent_id: int, tokens: np.ndarray, block_size: int, add: bool) -> np.ndarray:
    """The id after each block of the tokens, the last of which may be partial."""
    ids = np.zeros(-(-len(tokens) // block_size), np.int64)
    for index in range(len(ids)):
        parent_id = ids[index] = _id_of(table, parent_id, tokens[index * block_size : (index + 1) * block_size], add)
        if parent_id == NO_ID:
            break
    return ids


class PrefixIds:
    def __init__(self, prefixes: int, block_size: int) -> None:
        """With room for about so many."""
        fields = [("id", "i8"), ("parent_id", "i8"), ("used", "i8"), ("length", "i4"), ("tokens", "i4", (block_size,))]
        buckets = prefixes * _RECORDS_PER_PREFIX // _WAYS | 1
        self._table = _Table(np.zeros((buckets, _WAYS), np.dtype(fields, align=True)), np.zeros(1, np.int64))
        self._block_size = block_size

    def of_blocks(self, tokens: np.ndarray) -> np.ndarray:
        """The id of the prefix that ends with each full block."""
        whole = len(tokens) - len(tokens) % self._block_size
        return _chain(self._table, NO_ID, tokens[:whole], self._block_size, True)

    def of(self, tokens: np.ndarray, block_ids: np.ndarray, *, add: bool = True) -> int:
        """The id of these tokens, given those of their full blocks. Without `add`, NO_ID if they have none yet."""
        full, rest = divmod(len(tokens), self._block_size)
        parent_id = block_ids.item(full - 1) if full else NO_ID
        return _chain(self._table, parent_id, tokens[-rest:], self._block_size, add).item() if rest else parent_id
