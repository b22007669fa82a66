"""Compare two runs: their settings, and their completions by id, child and turn."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any

from pipeline.checking.completion_index import CompletionIndex, RecordLocation
from pipeline.checking.console import print_line
from pipeline.checking.record_diff import completion_name, diff_records
from pipeline.checking.score_change import describe_score_change
from pipeline.data.store.grades import read_grades
from pipeline.data.store.manifest import Manifest, decisive_differences, differences
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import Run
from pipeline.errors import UsageError

_CAUSES = ("seed", "prompt", "error")  # columns whose difference explains those of the others


def compare(a: Run, b: Run, show: int) -> int:
    """Prints what differs, and returns the exit code. It compares the rows, and trusts no summary's digest."""
    for label, run in (("A", a), ("B", b)):
        print_line(f"{label}: {run.folder}{'' if run.summary is not None else ' (not finished)'}")
    for line in _describe_settings(a.manifest, b.manifest):
        print_line(line)
    with closing(CompletionIndex(a, b)) as index:
        counts = index.counts()
        only_in_a, only_in_b = counts.unmatched
        print_line(
            f"Completions: {counts.shared - counts.differing:,} equal, {counts.differing:,} different, "
            f"{only_in_a:,} only in A, {only_in_b:,} only in B"
        )
        read_a, read_b = _record_reader(a), _record_reader(b)
        for in_a, in_b in index.differing(show):
            for line in _describe_records(read_a(in_a), read_b(in_b)):
                print_line(line)
        for side, label in enumerate("AB"):
            for key in index.unmatched(side, show):
                print_line(f"  {completion_name(*key)}: only in {label}")
    for line in _describe_grades(a, b):
        print_line(line)
    # What an unfinished run lacks may be still to come.
    if counts.differing or (only_in_a and b.summary is not None) or (only_in_b and a.summary is not None):
        print_line("The runs differ.")
        return 1
    if a.summary is None or b.summary is None:
        print_line("The runs are equal so far, but not both are finished. Run the job again to resume it.")
        return 2
    if counts.moved:
        print_line("The runs are equal, in another row order, so their digests differ.")
    elif a.manifest.parses != b.manifest.parses:
        print_line("The runs are equal, but only one has the columns of output.parse, so their digests differ.")
    else:
        print_line("The runs are equal.")
    return 0


def _record_reader(run: Run) -> Callable[[RecordLocation], Record]:
    table = lru_cache(maxsize=1)(lambda shard: run.table(shard, Record._fields))
    return lambda at: Record(**table(at.shard).slice(at.offset, 1).to_pylist()[0])


def _describe_settings(a: Manifest, b: Manifest) -> Iterator[str]:
    """What can change a completion comes from the two identities. The jobs' keys add only what those lack."""
    decisive = differences(*({"numerics": run.numerics, "probe": run.probe} for run in (a, b)))
    decisive |= decisive_differences(a, b)
    covered = a.identity.keys() | b.identity.keys() | decisive.keys() | {"output.dir"}
    changed_keys = differences(a.job, b.job)
    others = {}
    for key, values in changed_keys.items():
        group = key.partition(".")[0]
        # With another choice for a group, such as `drafter`, come other keys, which need no line each.
        came_with_choice = group in changed_keys and not (key in a.job and key in b.job)
        if key not in covered and not came_with_choice:
            others[key] = values
    others |= {f"version of {name}": values for name, values in differences(a.versions, b.versions).items()}
    for heading, changed in (("Settings that can change a completion:", decisive), ("Other settings:", others)):
        if changed:
            yield heading
            yield from (f"  {key}: {_shown(old)} in A, {_shown(new)} in B" for key, (old, new) in changed.items())


def _describe_grades(a: Run, b: Run) -> Iterator[str]:
    """Grades are no part of a run's content, so neither they nor damage to them decides whether two runs are equal."""
    try:
        of_a, of_b = read_grades(a), read_grades(b)
        if of_a and of_b:
            yield from describe_score_change(of_a, of_b)
            for key, (old, new) in differences(of_a.summary["grader"], of_b.summary["grader"]).items():
                yield f"  The graders differ in {key}: {_shown(old)} in A, {_shown(new)} in B"
        elif of_a or of_b:
            yield f"Scores: only {'A' if of_a else 'B'} is graded. `reprise grade` grades the other."
    except UsageError as error:
        yield f"Scores cannot be compared: {error}"


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if re.fullmatch('"[0-9a-f]{64}"', text):  # a hash
        return f"{value[:12]}..."
    return text if len(text) <= 70 else f"{text[:40]}...{text[-27:]}"


def _describe_records(a: Record, b: Record) -> Iterator[str]:
    """What only follows from an error or from another token is left out."""
    diffs = list(diff_records(a, b))
    columns = {diff.column for diff in diffs}
    if "error" in columns:
        diffs = [diff for diff in diffs if diff.column in _CAUSES]
    elif "token_ids" in columns:
        diffs = [diff for diff in diffs if diff.column in (*_CAUSES, "token_ids", "text")]
    yield f"  {completion_name(a.id, a.child, a.turn)}:"
    for column, where, first, second in diffs:
        if column in ("prompt", "text", "error"):
            yield from (f"    {where}:", f"      A: {first}", f"      B: {second}")
        else:
            yield f"    {where}: {first} in A, {second} in B"
