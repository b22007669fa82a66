"""Write an export: whole or not at all, and with no more than one part of the run in memory."""

from __future__ import annotations

import json
import re
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterable
from typing import IO

from pipeline.data.exports import fastchat, messages, openai_batch
from pipeline.data.sample import Sample
from pipeline.data.store.location import Location
from pipeline.data.store.reader import Run
from pipeline.errors import JobError

_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")  # some readers end a line at the first three


def check_sample(formats: Iterable[str], sample: Sample) -> None:
    """Refuse, before anything is generated, a sample that one of the formats cannot hold."""
    if "fastchat" in formats:
        fastchat.check(sample.id)
    if "openai-batch" in formats:
        openai_batch.check(sample.id, sample.answers)


def export_to_stream(run: Run, format: str, stream: IO[bytes], model: str | None = None) -> str:
    """Returns what was written, in words. `model` is another place for the run's tokenizer."""
    failed: Counter[str] = Counter()
    if format == "openai-batch":
        lines = openai_batch.lines(run, failed, model)
    else:
        lines = {"fastchat": fastchat, "messages": messages}[format].lines(run, failed)
    count = 0
    for line in lines:
        text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(line, ensure_ascii=False))
        stream.write(f"{text}\n".encode())
        count += 1
    stream.flush()
    return "; ".join([f"lines: {count:,}", *(f"{what}: {number:,}" for what, number in failed.items())])


def export_to_file(run: Run, format: str, file: Location, model: str | None = None) -> str:
    try:
        with tempfile.TemporaryFile() as scratch:
            written = export_to_stream(run, format, scratch, model)
            file.write(scratch)
    except (OSError, sqlite3.OperationalError) as error:
        raise JobError(
            f"Cannot assemble {file} in {tempfile.gettempdir()}: {error}. Make room there, or set TMPDIR."
        ) from None
    return written
