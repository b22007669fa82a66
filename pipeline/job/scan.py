"""The one pass over the input, which checks it, hashes it and spools it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from pipeline.cluster.conversation import children_of
from pipeline.data.sample import Sample
from pipeline.data.sources.jsonl import SourceRow
from pipeline.data.sources.source import Source
from pipeline.data.store.spool import Spool
from pipeline.engine.settings import CONSTRAINTS
from pipeline.errors import UsageError

_BATCH_ROWS = 256


@dataclass
class Scan:
    sha256: str = ""  # of the samples and their source rows
    completions: int = 0
    protocol_keys: set[str] = field(default_factory=set)  # that the dataset's protocol sets for some row
    constrained: bool = False  # some row has a constraint of its own
    chats: bool = False  # some row needs the chat template


def scan(source: Source, sampling: Mapping[str, Any], spool: Spool) -> Scan:
    found, hasher = Scan(), hashlib.sha256()
    for samples, inputs in _batches(source):
        for encoded, raw in zip(spool.append(samples, pa.array(inputs, source.input_type)), inputs, strict=True):
            hasher.update(b"%b\n%a\n" % (encoded, raw))
        for sample in samples:
            found.completions += children_of(sample, sampling) * sample.answers
            found.protocol_keys.update(sample.protocol)
            found.constrained |= any(sample.sampling.get(key) is not None for key in CONSTRAINTS)
            found.chats |= bool(sample.turns)
    found.sha256 = hasher.hexdigest()
    return found


def _batches(source: Source) -> Iterator[tuple[list[Sample], list[Any]]]:
    seen: dict[str, int] = {}  # each id's row
    samples, inputs = [], []
    for number, row in enumerate(source.rows):
        sample = _sample(source, number, row)
        if source.reading.id_column is not None and seen.setdefault(sample.id, number) != number:
            raise UsageError(
                f"Rows {seen[sample.id]} and {number} (counted from 0; the second is {row.place}) have the same "
                f"{source.reading.id_column}, {sample.id!r:.80}. Make the ids unique, or set dataset.id=none to number "
                "the rows."
            )
        samples.append(sample)
        inputs.append(row.input)
        if len(samples) == _BATCH_ROWS:
            yield samples, inputs
            samples, inputs = [], []
    if samples:
        yield samples, inputs


def _sample(source: Source, number: int, row: SourceRow) -> Sample:
    try:
        return source.reading.sample(number, row.values)
    except UsageError as error:
        raise UsageError(f"Cannot use {row.place}: {error}") from None
