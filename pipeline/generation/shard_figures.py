"""What a shard's `stats/` file says of its records, counted while they are written."""

from __future__ import annotations

import heapq
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.store.digest import hash_sum
from pipeline.data.store.stats import ERRORS_NAMED, Tally
from pipeline.generation.conversation import CRASHED

_DRAFTS_SHOWN = 4  # completions of a shard whose drafted tokens are kept, for a report


class ShardFigures:
    def __init__(self, categories: Mapping[int, str]) -> None:
        """`categories` has that of each row."""
        self._categories = categories
        self._completions = self._errors = self._crashed = self._reused = self._prompt_tokens = self._record_sum = 0
        self._unparsed = 0
        self._first_errors: dict[str, str] = {}
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._drafted: list[dict[str, Any]] = []

    def count(self, group: pa.Table) -> None:
        """Add the next of a `RecordBuffer`'s sorted groups."""
        self._completions += len(group)
        self._record_sum = hash_sum(group["hash"].to_pylist(), self._record_sum)
        if "answer" in group.column_names:  # an error has neither an answer nor calls
            self._unparsed += group["tool_calls"].null_count - group["answer"].null_count
        records = group.select(["row", "id", "child", "turn", "prompt_tokens", "error", "spec_stats"]).to_pylist()
        for record, tokens in zip(records, pc.list_value_length(group["token_ids"]).to_pylist(), strict=True):
            self._prompt_tokens += record["prompt_tokens"]
            if record["error"] is not None:
                self._count_error(record["id"], record["error"])
            elif record["spec_stats"] is None:
                self._reused += 1
            else:
                self._count_generated(record, tokens)
        # Keep those with the lowest hashes, as a fair sample.
        self._drafted = heapq.nsmallest(_DRAFTS_SHOWN, self._drafted, key=_position_hash)

    def fields(self) -> dict[str, Any]:
        """Under the names of `ShardStats`."""
        return {
            "record_sum": f"{self._record_sum:x}",
            "completions": self._completions,
            "errors": self._errors,
            "crashed": self._crashed,
            "first_errors": [[sample_id, error] for sample_id, error in self._first_errors.items()],
            "prompt_tokens": self._prompt_tokens,
            "tallies": {category: vars(tally) for category, tally in self._tallies.items()},
            "drafted": self._drafted,
            "reused": self._reused,
            "unparsed": self._unparsed,
        }

    def _count_error(self, sample_id: str, error: str) -> None:
        self._errors += 1
        self._crashed += error == CRASHED
        if len(self._first_errors) < ERRORS_NAMED:
            self._first_errors.setdefault(sample_id, error)

    def _count_generated(self, record: dict[str, Any], tokens: int) -> None:
        row, stats = record["row"], record["spec_stats"]
        self._tallies[self._categories[row]].count(
            tokens, stats["passes"], stats["drafts"], stats["draft_tokens"], stats["accepted_per_position"]
        )
        self._drafted.append({"row": row, "child": record["child"], "turn": record["turn"], "places": stats["drafted"]})


def _position_hash(drafted: dict[str, Any]) -> int:
    return zlib.crc32(b"%d %d %d" % (drafted["row"], drafted["child"], drafted["turn"]))
