"""A finished run folder with given answers, for measuring and testing what reads one. No model has made them."""

from __future__ import annotations

import hashlib
import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from pipeline.data.reading import Reading
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.manifest import Manifest
from pipeline.data.store.parts import RECORD_SCHEMA, write_part
from pipeline.data.store.stats import ShardStats, Totals

# An input row, and each child's answer, or its list of answers by turn. None stands for a completion with an error.
AnsweredRow = tuple[Mapping[str, Any], Sequence[str | list[str] | None]]
_CHARS_PER_TOKEN = 4


def write_run(
    address: str | os.PathLike[str], rows: int, row_at: Callable[[int], AnsweredRow], shard_rows: int
) -> None:
    folder, totals = RunFolder.at(address), Totals()
    for shard, first in enumerate(range(0, rows, shard_rows)):
        answered = {row: row_at(row) for row in range(first, min(first + shard_rows, rows))}
        records = [
            _record(row, child, turn, text)
            for row, (_, children) in answered.items()
            for child, turns in enumerate(children)
            for turn, text in enumerate(turns if isinstance(turns, list) else [turns])
        ]
        part = io.BytesIO()
        inputs = pa.chunked_array([[json.dumps(values) for values, _ in answered.values()]])
        write_part(part, [pa.Table.from_pylist(records, RECORD_SCHEMA)], inputs, first)
        stats = _stats(shard, hashlib.sha256(part.getvalue()).hexdigest(), len(records))
        folder.commit(part, stats)
        totals.add(stats)
    folder.write_manifest(_manifest(rows, totals.completions, shard_rows))
    folder.finish(totals.summary())


def _record(row: int, child: int, turn: int, text: str | None) -> dict[str, Any]:
    place = {"row": row, "id": f"q{row}", "child": child, "turn": turn, "seed": 0}
    if text is None:
        return place | {"text": "", "token_ids": [], "finish_reason": "error", "error": "too_long: it does not fit."}
    token_ids = list(text.encode()[::_CHARS_PER_TOKEN])
    return place | {"prompt": f"Problem {row}.", "text": text, "token_ids": token_ids, "finish_reason": "stop"}


def _stats(shard: int, sha256: str, completions: int) -> ShardStats:
    counts: dict[str, Any] = dict.fromkeys(("errors", "crashed", "prompt_tokens", "attempt", "started", "ended"), 0)
    return ShardStats(shard, sha256, sha256, completions, first_errors=[], worker="", tallies={}, drafted=[], **counts)


def _manifest(rows: int, completions: int, shard_rows: int) -> Manifest:
    return Manifest(
        id="0" * 32,
        created="2026-01-01T00:00:00+00:00",
        job={},
        identity={"seed": 0, "input.rows": rows, "input.sha256": "", "model.tokenizer": "", "model.max_context": 0},
        seed=0,
        seed_drawn=False,
        rows=rows,
        completions=completions,
        shard_rows=shard_rows,
        model={"name": "none", "revision": None},
        sampling={},
        reading=asdict(Reading(None)),
        versions={},
        numerics="none",
    )
