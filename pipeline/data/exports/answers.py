"""A run's completions, one input row at a time."""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from pipeline.data.store.parts import Record
from pipeline.data.store.reader import Run, record_of

TIMESTAMP = 0  # a clock would make two exports of one job differ


class Answers(NamedTuple):
    row: int
    id: str
    input: Any
    children: list[list[Record]]  # each child's turns

    @property
    def error(self) -> str | None:
        return next((record.error for turns in self.children for record in turns if record.error), None)

    @property
    def content_id(self) -> str:
        """A name that follows from the content, for the formats that want a unique one."""
        content = [self.id, [(record.seed, record.token_ids) for turns in self.children for record in turns]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]


def answer_of(record: Record, *, unparsed: bool = False) -> str:
    """Its text, less the reasoning and the tool calls that `output.parse` has split off. `unparsed` leaves them in."""
    return record.text if unparsed or record.answer is None else record.answer


def committed_shards(run: Run) -> Sequence[int]:
    """A part is committed once it has its figures."""
    return [stats.shard for stats in run.stats()] if run.summary is None else run.shards


def answers_of(
    run: Run, left_out: Counter[str], *, logprobs: bool = False, shards: Sequence[int] | None = None
) -> Iterator[Answers]:
    """Of an unfinished run, those of its committed shards. The other rows are counted in `left_out`.

    Without `logprobs` the records have none, which saves most of their memory.
    """
    columns = [name for name in Record._fields if logprobs or name not in ("logprobs", "top_logprobs")]
    shards = committed_shards(run) if shards is None else shards
    if run.summary is None:
        committed = sum(len(run.manifest.rows_of(shard)) for shard in shards)
        left_out["rows that are not finished"] = run.manifest.rows - committed
    for shard in shards:
        run.require_intact(shard)
        for first, stored in run.rows([*columns, "input"], [shard]):
            records = map(record_of, stored)
            children = [list(turns) for _, turns in groupby(records, key=lambda record: record.child)]
            yield Answers(first["row"], first["id"], first["input"], children)


def model_name(run: Run) -> str:
    """The hub id; or a folder's last name, as its path says nothing to a reader elsewhere."""
    name = str(run.manifest.model["name"])
    return os.path.basename(name) if os.path.isabs(name) else name
