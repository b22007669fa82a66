"""The prompt and output of each sequence in flight, indexed to find the earlier occurrences of a suffix.

A sequence owns a block of equal rows: its text, a row of links for each chain, and a row of hash buckets for each.
An occurrence is known by the position of the token that follows it, and is linked to the one before it in its bucket.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drafters.calls import as_ints, as_tokens
from drafters.compiled import entry, inner, ints_at
from drafters.protocol import Ints

DEPTH = 32  # the longest suffix that is matched; a text starts after this many positions of PAD
PAD = -1
CHAINS = (1, 3, 8)  # the suffix lengths that are hashed
PER_CHAIN = 6
MOST_MATCHES = PER_CHAIN * len(CHAINS)
_ROWS = 1 + 2 * len(CHAINS)
_LINKS, _BUCKETS = 1, 1 + len(CHAINS)  # the first chain's rows, after the text's
_OK, _OUT_OF_RANGE, _IDLE, _REPEATED, _NO_TOKENS, _NEGATIVE, _FULL = range(7)

RECORD = np.dtype([(name, "i8") for name in ("address", "capacity", "end", "output_start", "last_call")])
Records = NDArray[Any]


@inner
def shared_suffix(text: Ints, end: int, other: Ints, other_end: int, most: int) -> int:
    length = 0
    while length < most and text[np.uintp(end - 1 - length)] == other[np.uintp(other_end - 1 - length)]:
        length += 1
    return length


@inner
def _bucket(text: Ints, end: int, length: int, capacity: int) -> np.uint64:
    mixed = np.uint64(0)
    for position in range(end - length, end):
        mixed = (mixed + np.uint64(text[np.uintp(position)])) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(32)) & np.uint64(capacity - 1)


@inner
def find_matches(record: Any, context: Ints, end: int, depth: int, matches: Ints) -> int:
    """Fill `matches` with the (position, length) of occurrences of suffixes of `context[:end]`, latest first.

    They are the latest PER_CHAIN occurrences of the last token, then as many older ones of each longer chain.
    """
    block = ints_at(record.address, _ROWS, record.capacity)
    text, found, before = block[0], 0, record.end
    for chain in range(len(CHAINS)):
        if CHAINS[chain] > depth:
            break
        position = block[_BUCKETS + chain, _bucket(context, end, CHAINS[chain], record.capacity)]
        enough = found + PER_CHAIN
        while position and found < enough:
            if position < before:
                length = shared_suffix(text, position, context, end, depth)
                if length >= CHAINS[chain]:
                    matches[found, 0], matches[found, 1] = position, length
                    found += 1
                    before = position
            position = block[_LINKS + chain, np.uintp(position)]
        if not position:
            break
    return found


@entry
def _fault(records: Records, seq_ids: Ints) -> tuple[int, int]:
    """What is wrong with the first of the sequences that is not running, and its seq_id."""
    for seq_id in seq_ids:
        if not 0 <= seq_id < len(records):
            return _OUT_OF_RANGE, seq_id
        if not records[seq_id].address:
            return _IDLE, seq_id
    return _OK, 0


@inner
def _add_token(record: Any, token: int) -> None:
    block, position = ints_at(record.address, _ROWS, record.capacity), record.end
    block[0, position] = token
    for chain in range(len(CHAINS)):
        bucket = _bucket(block[0], position, CHAINS[chain], record.capacity)
        block[_LINKS + chain, position] = block[_BUCKETS + chain, bucket]
        block[_BUCKETS + chain, bucket] = position
    record.end = position + 1


@entry
def _fill(records: Records, seq_id: int, block: Ints, tokens: Ints, output_start: int) -> None:
    """Give a sequence a block of zeros, which has room for these tokens."""
    record = records[seq_id]
    record.address, record.capacity = block.ctypes.data, block.shape[1]
    record.end, record.output_start, record.last_call = DEPTH, output_start, 0
    for position in range(DEPTH):
        block[0, position] = PAD
    for token in tokens:
        _add_token(record, token)


@entry
def _append(records: Records, seq_ids: Ints, starts: Ints, tokens: Ints, call: int) -> tuple[int, int]:
    """Append to every sequence, or to none and say why."""
    fault, seq_id = _fault(records, seq_ids)
    if fault:
        return fault, seq_id
    for i, seq_id in enumerate(seq_ids):
        if records[seq_id].last_call == call:
            return _REPEATED, seq_id
        records[seq_id].last_call = call
        if not 0 <= starts[i] < starts[i + 1] <= len(tokens):
            return _NO_TOKENS, seq_id
        for k in range(starts[i], starts[i + 1]):
            if tokens[k] < 0:
                return _NEGATIVE, seq_id
        if records[seq_id].end + starts[i + 1] - starts[i] > records[seq_id].capacity:
            return _FULL, seq_id
    for i, seq_id in enumerate(seq_ids):
        for k in range(starts[i], starts[i + 1]):
            _add_token(records[seq_id], tokens[k])
    return _OK, 0


class Histories:
    """Owns the blocks. Compiled code reaches them through `records`, where an unused seq_id has the address 0."""

    def __init__(self, max_sequences: int) -> None:
        if max_sequences < 1:
            raise ValueError(f"max_sequences must be at least 1, not {max_sequences}.")
        self.records: Records = np.zeros(max_sequences, RECORD)
        self._blocks: dict[int, Ints] = {}
        self._calls = 0

    @property
    def memory_bytes(self) -> int:
        return self.records.nbytes + sum(block.nbytes for block in self._blocks.values())

    def start(self, seq_id: int, prompt: ArrayLike) -> None:
        if not 0 <= seq_id < len(self.records):
            self._refuse(_OUT_OF_RANGE, seq_id)
        if seq_id in self._blocks:
            raise ValueError(f"Sequence {seq_id} is running. Finish it before starting another.")
        tokens = as_tokens("The prompt", prompt)
        self._rebuild(seq_id, tokens, DEPTH + len(tokens), room=256)

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints) -> None:
        if len(starts) != len(seq_ids) + 1:
            raise ValueError(f"starts has {len(starts)} items, and {len(seq_ids)} sequences need {len(seq_ids) + 1}.")
        while True:
            self._calls += 1
            fault, seq_id = _append(self.records, seq_ids, starts, tokens, self._calls)
            if fault != _FULL:
                return self._refuse(fault, seq_id)
            _, capacity, end, output_start, _ = self.records[seq_id].item()
            self._rebuild(seq_id, self._blocks[seq_id][0, DEPTH:end], output_start, room=capacity - end + 1)

    def finish(self, seq_id: int) -> None:
        self.require(seq_id)
        self.records[seq_id] = 0
        del self._blocks[seq_id]

    def require(self, seq_id: int) -> None:
        if seq_id not in self._blocks:
            self._refuse(_IDLE if 0 <= seq_id < len(self.records) else _OUT_OF_RANGE, seq_id)

    def running(self, seq_ids: ArrayLike) -> Ints:
        """`seq_ids` as an array, if each of them is running."""
        ints = as_ints("seq_ids", seq_ids)
        self._refuse(*_fault(self.records, ints))
        return ints

    def output(self, seq_id: int) -> Ints:
        _, _, end, output_start, _ = self.records[seq_id].item()
        return self._blocks[seq_id][0, output_start:end]

    def _rebuild(self, seq_id: int, tokens: Ints, output_start: int, room: int) -> None:
        capacity = 1 << (DEPTH + len(tokens) + room - 1).bit_length()
        block = self._blocks[seq_id] = np.zeros((_ROWS, capacity), np.int32)
        _fill(self.records, int(seq_id), block, tokens, output_start)

    def _refuse(self, fault: int, seq_id: int) -> None:
        if fault:
            problem = {
                _OUT_OF_RANGE: f"does not exist: the seq_ids are 0 to {len(self.records) - 1}",
                _IDLE: "is not running. Start it first",
                _REPEATED: "is extended twice in one call. Join its tokens",
                _NO_TOKENS: "gains no tokens: starts must rise, and stay within the tokens",
                _NEGATIVE: "gains a negative token id",
            }
            raise ValueError(f"Sequence {seq_id} {problem[fault]}.")
