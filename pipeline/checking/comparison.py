"""Compare two runs: their settings, and their completions by id, child and turn."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any

from pipeline.checking.matching import Matching, Place
from pipeline.checking.parting import name_of, partings
from pipeline.data.store.manifest import Manifest, decisive_differences, differences
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import Run

_CAUSES = ("seed", "prompt", "error")


def compare(a: Run, b: Run, show: int, say: Callable[[str], None]) -> int:
    """Returns the exit code. It is the rows that are compared: a summary's digest is taken on nobody's word."""
    for label, run in zip("AB", (a, b), strict=True):
        say(f"{label}: {run.folder}{'' if run.summary is not None else ' (not finished)'}")
    for line in _settings(a.manifest, b.manifest):
        say(line)
    with closing(Matching(a, b)) as matching:
        counts = matching.counts()
        tables = lru_cache(2)(lambda side, shard: (a, b)[side].table(shard, Record._fields))

        def record(side: int, place: Place) -> Record:
            return Record(**tables(side, place.shard).slice(place.offset, 1).to_pylist()[0])

        say(
            f"Completions: {counts.shared - counts.differing:,} equal, {counts.differing:,} different, "
            f"{counts.alone[0]:,} only in A, {counts.alone[1]:,} only in B"
        )
        for ours, theirs in matching.differing(show):
            for line in _where(record(0, ours), record(1, theirs)):
                say(line)
        for side, label in enumerate("AB"):
            for key in matching.alone(side, show):
                say(f"  {name_of(*key)}: only in {label}")
    # What an unfinished run lacks may be still to come.
    if counts.differing or (counts.alone[0] and b.summary is not None) or (counts.alone[1] and a.summary is not None):
        say("The runs differ.")
        return 1
    if a.summary is None or b.summary is None:
        say("The runs are equal so far, but not both are finished. Run the job again to resume it.")
        return 2
    say("The runs are equal" + (", in another row order, so their digests differ." if counts.moved else "."))
    return 0


def _settings(a: Manifest, b: Manifest) -> Iterator[str]:
    """The identity has each setting by its effect, so of the job's keys only those are added that it lacks."""
    decisive = differences(*({"numerics": run.numerics, "probe": run.probe} for run in (a, b)))
    decisive |= decisive_differences(a, b)
    keys = differences(a.job, b.job)
    named = a.identity.keys() | b.identity.keys() | decisive.keys() | {"output.dir"}
    groups = {key for key in keys if "." not in key}  # another choice has other keys, which need no line each
    others = {
        key: values
        for key, values in keys.items()
        if key not in named and ((key in a.job and key in b.job) or key.partition(".")[0] not in groups)
    }
    others |= {f"version of {name}": values for name, values in differences(a.versions, b.versions).items()}
    for heading, changed in (("Settings that can change a completion:", decisive), ("Other settings:", others)):
        if changed:
            yield heading
            yield from (f"  {key}: {_shown(old)} in A, {_shown(new)} in B" for key, (old, new) in changed.items())


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if re.fullmatch('"[0-9a-f]{64}"', text):
        return f"{value[:12]}..."
    return text if len(text) <= 70 else f"{text[:40]}...{text[-27:]}"


def _where(a: Record, b: Record) -> Iterator[str]:
    found = list(partings(a, b))
    columns = {parting.column for parting in found}
    if "error" in columns:
        found = [parting for parting in found if parting.column in _CAUSES]
    elif "token_ids" in columns:
        found = [parting for parting in found if parting.column in (*_CAUSES, "token_ids", "text")]
    yield f"  {name_of(a.id, a.child, a.turn)}:"
    for column, place, first, second in found:
        if column in ("prompt", "text", "error"):
            yield from (f"    {place}:", f"      A: {first}", f"      B: {second}")
        else:
            yield f"    {place}: {first} in A, {second} in B"
