"""Exact counts of the tokens that follow each context, for contexts of a few fixed lengths (the levels).

An occurrence is the position in `text` of a token, with its context before it. A hash table has an entry for a context
if its next shorter context occurs at least twice. Longer contexts of a lone occurrence are read from the text, so a
token of ordinary text takes fewer than two entries.

An entry's `value` is its newest occurrence if all have the same successor, and otherwise `~block` in `lists`. A block
is a header (newest occurrence, successors) and then (token, count) pairs, most frequent first. Occurrences are removed
oldest first, so the newest is the one that remains when a count falls to 1.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.compiled import PAIRS, as_intp, first_of_pairs, inner, long_entry, prefetch
from drafters.history import DEPTH, shared_suffix
from drafters.protocol import Ints

ORDERS = (1, 2, 3, 5, 10, DEPTH)  # the context length of each level
ENTRY = np.dtype([("key", "u8"), ("count", "i4"), ("value", "i4")], align=True)
SIZES = np.dtype(
    [(name, "i8") for name in ("entries", "lists_end", "largest_block", "oldest_position")] + [("free", "i8", (32,))]
)
_HASH_FACTORS = np.random.PCG64(1).random_raw(DEPTH) | np.uint64(1)  # odd, one for each distance from the end
PREFETCH_LEAD = 2  # contexts from stage 0 of `prefetch_context` to stage 1, and from there to the use
_AHEAD = 3  # levels whose entries are fetched together


class Index(NamedTuple):
    orders: Ints
    text: Ints  # a ring
    table: NDArray[Any]  # of ENTRY, with linear probing; a count of 0 is empty
    lists: Ints  # [n, 2]; a free block starts with the next free block of its size, or 0
    sizes: NDArray[Any]  # one SIZES
    keys: NDArray[np.uint64]  # scratch: one context's key at each level


@inner
def _sum(text: Ints, end: int, low: int, high: int) -> np.uint64:
    total = np.uint64(0)
    for back in range(low, high):
        total += np.uint64(text[np.uintp(end - 1 - back)] + 3) * _HASH_FACTORS[np.uintp(back)]  # pads: -1, -2
    return total


@inner
def _mix(total: np.uint64) -> np.uint64:
    return (total ^ (total >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)


@inner
def _key(index: Index, position: int, level: int) -> np.uint64:
    return _mix(_sum(index.text, position, as_intp(0), as_intp(index.orders[level])))


@inner
def _home(table: NDArray[Any], key: np.uint64) -> int:
    return as_intp((key >> np.uint64(32)) * np.uint64(len(table)) >> np.uint64(32))


@inner
def fetch_keys(index: Index, text: Ints, end: int, level: int) -> None:
    """Make the keys of the levels from `level` ready, a few at a time so that their cache misses overlap."""
    if level % _AHEAD == 0:
        total, low = np.uint64(0), as_intp(0)
        for ahead in range(level, min(level + _AHEAD, len(index.orders))):
            high = as_intp(index.orders[ahead])
            total += _sum(text, end, low, high)
            low = high
            index.keys[ahead] = _mix(total)
            prefetch(index.table, 16 * _home(index.table, index.keys[ahead]))


@inner
def _find(table: NDArray[Any], key: np.uint64) -> int:
    """The key's entry, or the empty one where it would go."""
    at = _home(table, key)
    while table[np.uintp(at)].count and table[np.uintp(at)].key != key:
        at = at + 1 if at + 1 < len(table) else 0
    return at


@inner
def prefetch_context(index: Index, text: Ints, end: int, stage: int) -> None:
    """Start loading what a context will soon need: at stage 0 its first entries, and at stage 1 what they point to."""
    total, low = np.uint64(0), as_intp(0)
    for level in range(min(_AHEAD, len(index.orders))):
        high = as_intp(index.orders[level])
        total += _sum(text, end, low, high)
        low = high
        if stage == 0:
            prefetch(index.table, 16 * _home(index.table, _mix(total)))
        else:
            value = index.table[_find(index.table, _mix(total))].value
            prefetch(index.lists, 8 * max(~value, 0))
            prefetch(index.text, 4 * max(value, 0))


@inner
def _put(index: Index, key: np.uint64, position: int) -> None:
    item = index.table[_find(index.table, key)]
    item.key, item.count, item.value = key, 1, position
    index.sizes[0].entries += 1


@inner
def _delete(index: Index, hole: int) -> None:
    """Backward-shift deletion: an entry that was probed past the hole moves into it, and leaves the next hole."""
    table, at = index.table, hole
    while True:
        at = at + 1 if at + 1 < len(table) else 0
        if not table[at].count:
            break
        home = _home(table, table[at].key)
        if (home <= hole or home > at) if hole < at else (at < home <= hole):
            table[hole] = table[at]
            hole = at
    table[hole].count = 0
    index.sizes[0].entries -= 1


@inner
def _size_class(successors: int) -> int:
    """A list's block has `1 << size` pairs: the least power of two, from 4, for its header and its successors."""
    size = 2
    while successors >> size:
        size += 1
    return size


@inner
def _allocate(index: Index, successors: int) -> int:
    sizes, size = index.sizes[0], _size_class(successors)
    block = sizes.free[size]
    if block:
        sizes.free[size] = index.lists[block, 0]
    else:
        block = sizes.lists_end
        sizes.lists_end += 1 << size
        sizes.largest_block = max(sizes.largest_block, 1 << size)
    return block


@inner
def _release(index: Index, block: int) -> None:
    size = _size_class(as_intp(index.lists[block, 1]))
    index.lists[block, 0] = index.sizes[0].free[size]
    index.sizes[0].free[size] = block


@inner
def _resize(index: Index, block: int, successors: int) -> int:
    """Give a list one successor more or fewer, in a block of the size for that number."""
    lists = index.lists
    before = as_intp(lists[block, 1])
    if min(before, successors) > 2 and before & successors == 0:  # they lie either side of a power of two
        moved = _allocate(index, successors)
        for i in range(1 + min(before, successors)):
            lists[moved + i, 0], lists[moved + i, 1] = lists[block + i, 0], lists[block + i, 1]
        _release(index, block)
        block = moved
    lists[block, 1] = successors
    return block


@inner
def _recount(lists: Ints, block: int, token: int, change: int) -> bool:
    """Change a listed token's count by 1 or -1 and keep the order. False if it is not listed."""
    low, high = block + 1, block + 1 + lists[block, 1]
    at = low  # the search reads up to PAIRS rows past the list; `lists` always has that many to spare
    while at < high and first_of_pairs(lists, at, token) == PAIRS:
        at += PAIRS
    if at < high:
        at += first_of_pairs(lists, at, token)
    if at >= high:
        return False
    count = lists[at, 1]
    # It swaps with the first of its equals when it rises, and with the last when it falls.
    edge = count if change > 0 else count - 1
    low, high = (low, at) if change > 0 else (at + 1, high)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if lists[np.uintp(middle), 1] > edge else (low, middle)
    to = low if change > 0 else low - 1
    lists[at, 0] = lists[to, 0]
    lists[to, 0], lists[to, 1] = token, count + change
    return True


@inner
def newest(index: Index, value: int) -> int:
    return as_intp(value if value >= 0 else index.lists[~value, 0])


@inner
def _newer(index: Index, position: int, other: int) -> int:
    """The later of two positions in the ring, which wraps around."""
    oldest = index.sizes[0].oldest_position
    return max(position, other) if (position < oldest) == (other < oldest) else min(position, other)


@inner
def insert(index: Index, position: int, twin_level: int) -> int:
    """Count an occurrence. Returns an earlier one, if all at `twin_level` had the same successor, else -1."""
    text, lists, token, agreed = index.text, index.lists, index.text[position], -1
    for level in range(len(index.orders)):
        fetch_keys(index, text, position, level)
        item = index.table[_find(index.table, index.keys[level])]
        if not item.count:
            _put(index, index.keys[level], position)
            break
        other = newest(index, item.value)
        if item.count == 1 and level + 1 < len(index.orders):
            _put(index, _key(index, other, level + 1), other)
        if level == twin_level and item.value >= 0:
            agreed = other
        if item.value >= 0 and text[other] == token:
            item.value = _newer(index, position, other)
        else:
            block = as_intp(~item.value)
            if item.value >= 0:
                block = _allocate(index, as_intp(1))
                lists[block, 1], lists[block + 1, 0], lists[block + 1, 1] = 1, text[other], item.count
            if not _recount(lists, block, token, as_intp(1)):
                successors = lists[block, 1] + 1
                block = _resize(index, block, successors)
                lists[block + successors, 0], lists[block + successors, 1] = token, 1
            lists[block, 0], item.value = _newer(index, position, other), ~block
        item.count += 1
    return agreed


@inner
def remove(index: Index, position: int) -> None:
    """Forget the oldest occurrence."""
    lists, survivor = index.lists, -1
    for level in range(len(index.orders)):
        fetch_keys(index, index.text, position, level)
        at = _find(index.table, index.keys[level])
        item = index.table[at]
        count, block = item.count, as_intp(~item.value)
        if not count:
            raise RuntimeError("The suffix cache has lost an entry.")
        if count == 1 or survivor >= 0:
            if block >= 0:
                _release(index, block)
            _delete(index, at)
            if count == 1:
                if survivor >= 0:
                    _delete(index, _find(index.table, _key(index, survivor, level)))
                break
            continue
        item.count -= 1
        if count == 2:  # a lone occurrence remains, which needs no entries below this level
            survivor = newest(index, item.value)
        if block >= 0:
            _recount(lists, block, index.text[position], as_intp(-1))
            successors = lists[block, 1]
            if lists[block + successors, 1] == 0:
                if successors == 2:
                    item.value = lists[block, 0]
                    _release(index, block)
                else:
                    item.value = ~_resize(index, block, successors - 1)


@inner
def look_up(index: Index, context: Ints, end: int, levels: int, found: Ints) -> int:
    """Fill `found` with the (count, value) of each suffix of `context[:end]` that occurs, and say how many do."""
    matched = 0
    for level in range(levels):
        if matched:
            if matched < index.orders[level]:
                return level
            found[level, 0], found[level, 1] = 1, found[level - 1, 1]
            continue
        fetch_keys(index, context, end, level)
        item = index.table[_find(index.table, index.keys[level])]
        if not item.count:
            return level
        found[level, 0], found[level, 1] = item.count, item.value
        if item.count == 1:
            matched = shared_suffix(index.text, item.value, context, end, as_intp(DEPTH))
        else:
            prefetch(index.lists, 8 * max(~item.value, 0))
            prefetch(index.text, 4 * max(item.value, 0))
    return levels


@long_entry
def rehash(old: NDArray[Any], new: NDArray[Any]) -> None:
    for at in range(len(old)):
        if old[at].count:
            new[_find(new, old[at].key)] = old[at]
