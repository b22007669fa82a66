"""Recounts a suffix cache from its text, slowly, and compares."""

from collections import Counter, defaultdict

import numpy as np

from drafters.compiled import entry
from drafters.history import DEPTH, PAD
from drafters.suffix.cache import STRIDE
from drafters.suffix.index import ORDERS, look_up


@entry
def _look_up(index, context, found):
    return look_up(index, context, len(context), len(index.orders), found)


def _listed(index, count, value):
    if value >= 0:
        return {int(index.text[value]): count}
    return dict(index.lists[~value + 1 :][: index.lists[~value, 1]].tolist())


def successors_in(drafter, context):
    """For each indexed length at which a suffix of `context` occurs: what follows it, most frequent first."""
    index, found = drafter.cache.index, np.zeros((len(ORDERS), 2), np.int32)
    levels = _look_up(index, np.concatenate([np.full(DEPTH, PAD), context]).astype(np.int32), found)
    return {order: _listed(index, *found[level].tolist()) for level, order in enumerate(index.orders[:levels].tolist())}


def _require(holds, problem):
    if not holds:
        raise AssertionError(f"The suffix cache is damaged: {problem}.")


def check_suffix_cache(drafter):
    cache = drafter.cache
    index, rows = cache.index, cache.store.rows
    positions = [row * STRIDE + DEPTH + i for row in cache.live_rows().tolist() for i in range(rows["fill"][row])]
    _require(
        len(positions) == cache.state["tokens"] <= cache.state["max_tokens"], "its rows do not add up to its tokens"
    )

    expected = Counter[tuple[int, int]]()  # the count and newest occurrence of each entry
    for order in index.orders.tolist():
        groups = defaultdict(list)
        for position in positions:
            groups[index.text[position - order : position].tobytes()].append(position)
        for group in groups.values():
            expected[len(group), group[-1]] += 1
            successors = successors_in(drafter, index.text[group[0] - order : group[0]]).get(order, {})
            _require(successors == Counter(index.text[group].tolist()), f"a context of {order} has wrong successors")
            _require(sorted(successors.values(), reverse=True) == list(successors.values()), "a list is out of order")
        positions = [position for group in groups.values() if len(group) > 1 for position in group]

    entries = index.table[index.table["count"] > 0]
    newest, blocks = entries["value"].copy(), ~entries["value"][entries["value"] < 0]
    newest[newest < 0] = index.lists[blocks, 0]
    _require(Counter(zip(entries["count"].tolist(), newest.tolist(), strict=True)) == expected, "it has stray entries")
    _require(len(entries) == cache.sizes["entries"], "its entries are miscounted")

    owners = np.zeros(cache.sizes["lists_end"], np.int32)
    for block in blocks.tolist():
        owners[block : block + (1 << int(index.lists[block, 1]).bit_length())] += 1
    for size, block in enumerate(cache.sizes["free"].tolist()):
        while block:
            _require(not owners[block], "a free block is in use")
            owners[block : block + (1 << size)] += 1
            block = index.lists[block, 0]
    _require((owners[4:] == 1).all(), "blocks overlap or have leaked")
