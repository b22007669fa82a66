"""The prompt and output of each sequence in flight, indexed to find the earlier occurrences of a suffix.

A sequence owns one block of equal rows: its text, then for each chain a row of links and a row of hash buckets.
An occurrence is known by the place of the token that follows it, and is linked to the one before it in its bucket.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drafters.calls import as_ints, as_tokens
from drafters.compiled import entry, inner, ints_at
from drafters.protocol import Ints

DEPTH = 32  # the longest suffix that is matched; a text starts after this many places of PAD
PAD = -1
CHAINS = (1, 3, 8)  # the suffix lengths that are hashed
PER_CHAIN = 6
MOST_MATCHES = PER_CHAIN * len(CHAINS)
_ROWS = 1 + 2 * len(CHAINS)
_FINE, _NO_SUCH_SLOT, _IDLE, _REPEATED, _NO_TOKENS, _NEGATIVE, _FULL = range(7)

RECORD = np.dtype([(name, "i8") for name in ("address", "capacity", "end", "output_start", "seen")])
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
    for place in range(end - length, end):
        mixed = (mixed + np.uint64(text[np.uintp(place)])) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(32)) & np.uint64(capacity - 1)


@inner
def find_matches(record: Any, context: Ints, end: int, depth: int, matches: Ints) -> int:
    """Fill `matches` with the (place, length) of occurrences of suffixes of `context[:end]`, latest first.

    They are the latest PER_CHAIN occurrences of the last token, then as many older ones of each longer chain.
    """
    block = ints_at(record.address, _ROWS, record.capacity)
    text, found, before = block[0], 0, record.end
    for chain in range(len(CHAINS)):
        if CHAINS[chain] > depth:
            break
        place = block[2 + 2 * chain, _bucket(context, end, CHAINS[chain], record.capacity)]
        enough = found + PER_CHAIN
        while place and found < enough:
            if place < before:
                length = shared_suffix(text, place, context, end, depth)
                if length >= CHAINS[chain]:
                    matches[found, 0], matches[found, 1] = place, length
                    found += 1
                    before = place
            place = block[1 + 2 * chain, np.uintp(place)]
        if not place:
            break
    return found


@entry
def _fault(records: Records, slots: Ints) -> tuple[int, int]:
    for slot in slots:
        if not 0 <= slot < len(records):
            return _NO_SUCH_SLOT, slot
        if not records[slot].address:
            return _IDLE, slot
    return _FINE, 0


@entry
def _append(records: Records, slots: Ints, starts: Ints, tokens: Ints, call: int) -> tuple[int, int]:
    """Append to every sequence, or to none and say why."""
    fault, slot = _fault(records, slots)
    if fault:
        return fault, slot
    for i, slot in enumerate(slots):
        if records[slot].seen == call:
            return _REPEATED, slot
        records[slot].seen = call
        if not 0 <= starts[i] < starts[i + 1] <= len(tokens):
            return _NO_TOKENS, slot
        for k in range(starts[i], starts[i + 1]):
            if tokens[k] < 0:
                return _NEGATIVE, slot
        if records[slot].end + starts[i + 1] - starts[i] > records[slot].capacity:
            return _FULL, slot
    for i, slot in enumerate(slots):
        record = records[slot]
        block = ints_at(record.address, _ROWS, record.capacity)
        for k in range(starts[i], starts[i + 1]):
            place = record.end
            block[0, place] = tokens[k]
            for chain in range(len(CHAINS)):
                bucket = _bucket(block[0], place, CHAINS[chain], record.capacity)
                block[1 + 2 * chain, place] = block[2 + 2 * chain, bucket]
                block[2 + 2 * chain, bucket] = place
            record.end = place + 1
    return _FINE, 0


class Histories:
    """Owns the blocks. Compiled code reaches them through `records`, where an idle slot has the address 0."""

    def __init__(self, slots: int) -> None:
        if slots < 1:
            raise ValueError(f"slots must be at least 1, not {slots}.")
        self.records: Records = np.zeros(slots, RECORD)
        self._blocks: dict[int, Ints] = {}
        self._calls = 0

    @property
    def memory_bytes(self) -> int:
        return self.records.nbytes + sum(block.nbytes for block in self._blocks.values())

    def start(self, slot: int, prompt: ArrayLike) -> None:
        if not 0 <= slot < len(self.records):
            self._refuse(_NO_SUCH_SLOT, slot)
        if slot in self._blocks:
            raise ValueError(f"Slot {slot} is in use. Finish its sequence before starting another.")
        tokens = as_tokens("The prompt", prompt)
        self._rebuild(slot, tokens, DEPTH + len(tokens), room=256)

    def extend(self, slots: Ints, starts: Ints, tokens: Ints) -> None:
        if len(starts) != len(slots) + 1:
            raise ValueError(f"starts has {len(starts)} items, and {len(slots)} slots need {len(slots) + 1}.")
        while True:
            self._calls += 1
            fault, slot = _append(self.records, slots, starts, tokens, self._calls)
            if fault != _FULL:
                return self._refuse(fault, slot)
            _, capacity, end, output_start, _ = self.records[slot].item()
            self._rebuild(slot, self._blocks[slot][0, DEPTH:end], output_start, room=capacity - end + 1)

    def finish(self, slot: int) -> None:
        self.require(slot)
        self.records[slot] = 0
        del self._blocks[slot]

    def require(self, slot: int) -> None:
        if slot not in self._blocks:
            self._refuse(_IDLE if 0 <= slot < len(self.records) else _NO_SUCH_SLOT, slot)

    def running(self, slots: ArrayLike) -> Ints:
        """`slots` as an array, if each of them holds a sequence."""
        ints = as_ints("slots", slots)
        self._refuse(*_fault(self.records, ints))
        return ints

    def output(self, slot: int) -> Ints:
        _, _, end, output_start, _ = self.records[slot].item()
        return self._blocks[slot][0, output_start:end]

    def _rebuild(self, slot: int, tokens: Ints, output_start: int, room: int) -> None:
        capacity = 1 << (DEPTH + len(tokens) + room - 1).bit_length()
        block = self._blocks[slot] = np.zeros((_ROWS, capacity), np.int32)
        block[0, :DEPTH] = PAD
        self.records[slot] = (block.ctypes.data, capacity, DEPTH, output_start, 0)
        if len(tokens):
            self.extend(np.array([slot], np.int32), np.array([0, len(tokens)], np.int32), tokens)

    def _refuse(self, fault: int, slot: int) -> None:
        if fault:
            problem = {
                _NO_SUCH_SLOT: f"does not exist: the slots are 0 to {len(self.records) - 1}",
                _IDLE: "holds no sequence. Start one first",
                _REPEATED: "is extended twice in one call. Join its tokens",
                _NO_TOKENS: "gains no tokens: starts must rise, and stay within the tokens",
                _NEGATIVE: "gains a negative token id",
            }
            raise ValueError(f"Slot {slot} {problem[fault]}.")
