"""The change in score from one graded run to another, paired by row."""

from __future__ import annotations

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing

from pipeline.data.store.grades import Grades, mean_score
from pipeline.errors import JobError
from pipeline.grading.intervals import CONFIDENCE, RowMean


def describe_score_change(a: Grades, b: Grades) -> Iterator[str]:
    """Pairing takes out how much the rows differ in difficulty, which is most of each run's own interval."""
    in_a, in_b, change = RowMean(), RowMean(), RowMean()
    better = worse = unpaired = 0
    for old, new in _scores_by_id(a, b):
        if old is None or new is None:
            unpaired += 1
            continue
        in_a.add(old)
        in_b.add(new)
        change.add(new - old)
        better += new > old
        worse += new < old
    if not change.rows:
        yield "Scores: no row has one in both runs."
        return
    yield f"Mean score: {in_a.mean:.4f} in A, {in_b.mean:.4f} in B, over the rows with one in both ({change.rows:,})"
    ends = change.t_interval()
    interval = "{:.0%} confidence interval {:+.4f} to {:+.4f}".format(CONFIDENCE, *ends) if ends else "no interval"
    yield f"  Change from A to B: {change.mean:+.4f} ({interval})"
    yield f"  Rows: {better:,} better, {worse:,} worse, {change.rows - better - worse:,} the same"
    if unpaired:
        yield f"  Rows left out, with a score in one run only: {unpaired:,}"


def _scores_by_id(a: Grades, b: Grades) -> Iterator[tuple[float | None, float | None]]:
    """For each id that has a score in either run, both scores. The index is on disk, so memory does not grow."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE scores (id, a, b)")
            database.executemany("INSERT INTO scores (id, a) VALUES (?, ?)", _row_scores(a))
            database.executemany("INSERT INTO scores (id, b) VALUES (?, ?)", _row_scores(b))
            yield from database.execute("SELECT max(a), max(b) FROM scores GROUP BY id ORDER BY id")
    except sqlite3.OperationalError as error:
        raise JobError(
            f"Cannot pair the scores in {tempfile.gettempdir()}: {error}. Make room there, or set TMPDIR."
        ) from None


def _row_scores(grades: Grades) -> Iterator[tuple[str, float]]:
    for row in grades.rows():
        if (score := mean_score(grade.score for grade in row)) is not None:
            yield row[0].id, score
