"""Write an export: whole or not at all, and with no more than one part of the run in memory."""

from __future__ import annotations

import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from pipeline.data.exports import fastchat, messages, openai_batch, training
from pipeline.data.exports.json_lines import json_line
from pipeline.data.sample import Sample
from pipeline.data.store.grades import require_grades
from pipeline.data.store.location import Location
from pipeline.data.store.reader import Run
from pipeline.errors import JobError, UsageError

_NOTHING_ANSWERED = "The openai-batch format holds answers, and a scoring job has none. Use the messages format."


@dataclass(frozen=True)
class Export:
    format: str
    model: str | None = None  # another place for the run's tokenizer
    unparsed: bool = False  # an answer is its whole `text`, also where `output.parse` has split it
    scores: training.Scores | None = None  # for `sft` and `dpo`, in place of the stored grades


def check_sample(formats: Iterable[str], sample: Sample) -> None:
    """Refuse, before anything is generated, a sample that one of the formats cannot hold."""
    if "fastchat" in formats:
        fastchat.check(sample.id)
    if "openai-batch" in formats:
        openai_batch.check(sample.id, sample.answers)
        if sample.continuations is not None:
            raise UsageError(_NOTHING_ANSWERED)


def export_to_stream(run: Run, export: Export, stream: IO[bytes]) -> str:
    """Returns what was written, in words."""
    failed: Counter[str] = Counter()
    count = 0
    for line in _lines(run, export, failed):
        stream.write(f"{json_line(line)}\n".encode())
        count += 1
    stream.flush()
    return "; ".join([f"lines: {count:,}", *(f"{what}: {number:,}" for what, number in failed.items())])


def export_to_file(run: Run, export: Export, file: Location) -> str:
    try:
        with tempfile.TemporaryFile() as scratch:
            written = export_to_stream(run, export, scratch)
            file.write(scratch)
    except (OSError, sqlite3.OperationalError) as error:
        raise JobError(
            f"Cannot assemble {file} in {tempfile.gettempdir()}: {error}. Make room there, or set TMPDIR."
        ) from None
    return written


def _lines(run: Run, export: Export, failed: Counter[str]) -> Iterator[dict[str, Any]]:
    if export.format == "openai-batch":
        if run.manifest.reading.get("continuations"):
            raise UsageError(_NOTHING_ANSWERED)
        return openai_batch.lines(run, failed, export.model)
    if export.format == "fastchat":
        return fastchat.lines(run, failed, unparsed=export.unparsed)
    if export.format == "messages":
        return messages.lines(run, failed, unparsed=export.unparsed)
    lines = training.sft_lines if export.format == "sft" else training.dpo_lines
    return lines(run, failed, export.scores or _stored_scores(run), unparsed=export.unparsed)


def _stored_scores(run: Run) -> training.Scores:
    grades = require_grades(run)
    return training.Scores(run.shards, grades.completions(), grades.summary["pass_score"])
