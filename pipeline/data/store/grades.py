"""A run's stored grades: one Parquet file under `grades/`, and `grades.json`, which names it and has the figures.

The Parquet file is named by its content, and `grades.json` is written after it. That one write replaces the old grades
with the new, also on an object store. docs/grading.md describes both files.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, islice
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location, StorageError
from pipeline.data.store.reader import Run
from pipeline.data.store.scratch import scratch_space
from pipeline.errors import UsageError

_GROUP_ROWS = 16_384
_SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("id", pa.string()),
        ("child", pa.int32()),
        ("turn", pa.int32()),
        ("extracted", pa.string()),
        ("score", pa.float64()),
    ]
)
_FILE_NAME = re.compile(r"[0-9a-f]{16}\.parquet")
_SUMMARY_TYPES: dict[str, Any] = {
    "digest": str,
    "sha256": str,
    "grader": dict,
    "pass_score": int | float,
    "rows": int,
    "completions": int,
    "unextracted": int,
    "ungraded": int,
    "ungraded_by_cause": dict,
    "first_ungraded": list,
    "intervals": dict,
    "by_category": dict,
    "by_turn": dict,
}
_CANNOT_STAGE = "Cannot keep the grades"


class Grade(NamedTuple):
    row: int
    id: str
    child: int
    turn: int
    extracted: str | None  # what the grader took for the answer; None if it found none
    score: float | None  # None if the completion could not be graded


class Figure(NamedTuple):
    name: str  # such as mean, pass@4 or maj@4
    value: float | None  # None if no completion has a score
    interval: tuple[float, float] | None


def figures_of(group: Mapping[str, Any]) -> list[Figure]:
    """Those of `grades.json` itself, or of one of its entries under `by_category` or `by_turn`."""
    return [Figure(name, group[name], ends and (ends[0], ends[1])) for name, ends in group["intervals"].items()]


def mean_score(scores: Iterable[float | None]) -> float | None:
    """A row's score. `mean` is the mean of these, over the rows that have one."""
    given = [score for score in scores if score is not None]
    return math.fsum(given) / len(given) if given else None


@dataclass(frozen=True)
class Grades:
    """There is one grade for each completion, in the same order."""

    run: Run
    summary: dict[str, Any]  # what grades.json holds

    @property
    def file(self) -> Location:
        return _table_file(self.run.folder, self.summary["sha256"])

    def passes(self, score: float | None) -> bool:
        return score is not None and score >= self.summary["pass_score"]

    def is_intact(self) -> bool:
        try:
            return bool(self.file.sha256() == self.summary["sha256"])
        except FileNotFoundError:
            return False

    def completions(self) -> Iterator[Grade]:
        """Holds one row group in memory."""
        if not self.is_intact():
            raise _damaged(self.file)
        try:
            with self.file.open_seekable() as file:
                table = pq.ParquetFile(file)
                for group in range(table.num_row_groups):
                    columns = table.read_row_group(group, use_threads=False).to_pydict()
                    yield from map(Grade, *(columns[name] for name in Grade._fields))
        except (OSError, KeyError, pa.ArrowException):
            raise _damaged(self.file) from None

    def rows(self) -> Iterator[list[Grade]]:
        """The grades of each input row."""
        return (list(grades) for _, grades in groupby(self.completions(), key=lambda grade: grade.row))


def read_grades(run: Run) -> Grades | None:
    """None if the run is unfinished or ungraded, or if its completions have changed since. Raises UsageError."""
    if run.summary is None:
        return None
    file = _summary_file(run.folder)
    try:
        summary = json.loads(file.read())
        _check_summary(summary)
    except FileNotFoundError:
        return None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise _damaged(file) from None
    return Grades(run, summary) if summary["digest"] == run.summary.get("digest") else None


def require_grades(run: Run) -> Grades:
    if grades := read_grades(run):
        return grades
    raise UsageError(f"The run in {run.folder} has no grades. Once it is finished, grade it with `reprise grade`.")


@contextlib.contextmanager
def staged_table(grades: Iterator[Grade]) -> Iterator[IO[bytes]]:
    """The Parquet file, as a temporary one. Every option is fixed, so its bytes depend on the grades and on pyarrow."""
    with tempfile.TemporaryFile(buffering=0) as file:
        options = {"compression": "zstd", "compression_level": 3, "write_statistics": ["row", "score"]}
        with scratch_space(_CANNOT_STAGE):
            writer = pq.ParquetWriter(file, _SCHEMA, version="2.6", data_page_version="1.0", **options)
        try:
            while group := list(islice(grades, _GROUP_ROWS)):
                with scratch_space(_CANNOT_STAGE):
                    writer.write_table(pa.table(list(zip(*group, strict=True)), schema=_SCHEMA))
        finally:
            with scratch_space(_CANNOT_STAGE):
                writer.close()
        yield file


def commit_grades(run: Run, table: IO[bytes], summary: dict[str, Any]) -> Grades:
    """Replace the run's grades. If this raises, the old ones stand, or else the new. The caller holds the claim."""
    assert run.summary is not None
    table.seek(0)
    sha256 = hashlib.file_digest(table, "sha256").hexdigest()  # type: ignore[call-overload]
    encoded = json.dumps(summary | {"digest": run.summary["digest"], "sha256": sha256}, indent=2, allow_nan=False)
    try:
        _table_file(run.folder, sha256).write(table)
        _summary_file(run.folder).write(encoded.encode() + b"\n")
    except BaseException:
        with contextlib.suppress(StorageError, UsageError), run.folder.root.without_retries():
            sweep_grades(run)
        raise
    sweep_grades(run)
    return Grades(run, json.loads(encoded))


def sweep_grades(run: Run) -> None:
    """Delete all but the grades in force: older ones, those of other completions, and what a killed writer left."""
    grades, tables = read_grades(run), run.folder.root / "grades"
    if grades is None:
        _summary_file(run.folder).delete()
    for name in filter(_FILE_NAME.fullmatch, tables.names()):
        if grades is None or name != grades.file.name:
            (tables / name).delete()
    tables.sweep()


def _summary_file(folder: RunFolder) -> Location:
    return folder.root / "grades.json"


def _table_file(folder: RunFolder, sha256: str) -> Location:
    return folder.root / f"grades/{sha256[:16]}.parquet"


def _check_summary(summary: dict[str, Any]) -> None:
    if not all(isinstance(summary[key], kind) for key, kind in _SUMMARY_TYPES.items()):
        raise TypeError
    if not re.fullmatch("[0-9a-f]{64}", summary["sha256"]) or not isinstance(summary["grader"]["kind"], str):
        raise ValueError
    for group in (summary, *summary["by_category"].values(), *summary["by_turn"].values()):
        for _, value, interval in figures_of(group):
            if not all(isinstance(number, int | float) for number in (group["rows"], value or 0, *(interval or ()))):
                raise TypeError


def _damaged(file: Location) -> UsageError:
    return UsageError(f"{file} is missing or damaged. Grade the run anew with `reprise grade`.")
