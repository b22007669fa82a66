"""Which completions the page shows. Each is from another row."""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from pipeline.data.store.reader import Run


class Key(NamedTuple):
    row: int
    child: int
    turn: int


def spread(items: Sequence[int], most: int) -> list[int]:
    """At most so many of the items, evenly apart."""
    count = min(most, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def from_all_over(run: Run, shards: Sequence[int], most: int, taken_rows: Container[int]) -> list[Key]:
    """Shards from all over the run take turns to give one."""
    offers = [_offers(run, shard, most, taken_rows) for shard in spread(shards, most)]
    in_turns = (key for key in chain.from_iterable(zip_longest(*offers)) if key is not None)
    return sorted(islice(in_turns, most))


def drafted_places(run: Run, shard: int) -> dict[Key, list[int]]:
    """`stats/` says which tokens were drafted for a few of a shard's completions."""
    stats = run.folder.read_stats(shard)
    return {Key(one["row"], one["child"], one["turn"]): one["places"] for one in (stats.drafted if stats else ())}


def _offers(run: Run, shard: int, most: int, taken_rows: Container[int]) -> list[Key]:
    """One completion of each of some rows without an error. Those whose drafted tokens are known come first."""
    by_row: dict[int, Key] = {}
    for stored in run.completions(["row", "child", "turn", "finish_reason"], [shard]):
        if stored["finish_reason"] != "error" and stored["row"] not in taken_rows:
            by_row.setdefault(stored["row"], Key(stored["row"], stored["child"], stored["turn"]))
    known = {key.row: key for key in drafted_places(run, shard) if key.row in by_row}
    others = [row for row in by_row if row not in known]
    return [*known.values(), *(by_row[row] for row in spread(others, most))]
