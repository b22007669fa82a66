"""Lengths, finish reasons, errors and answers that came out wrong, counted over a run's parts."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.store.reader import Run

_EXAMPLES = 3  # of each error code, and of each kind of answer
_MAX_CODES = 20  # the product has fewer; a damaged folder may have one for each row


class FinishCounts:
    def __init__(self, run: Run, shards: Iterable[int]) -> None:
        self.is_scoring = bool(run.manifest.reading.get("continuations"))
        self.reasons: Counter[str] = Counter()
        self.lengths: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by finish reason, then by output tokens
        self.errors: Counter[str] = Counter()  # by code
        self.examples: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by code: messages by id
        self.empty = 0  # answers with no error, no tool call, and no text but white space
        self.unparsed = 0  # answers with a tool call that `output.parse` could not read
        self.first_ids: defaultdict[str, list[str]] = defaultdict(list)  # under `empty`, `unparsed` and `length`
        self.scored_tokens = 0
        self._logprob_sum = 0.0
        columns = ["id", "text", "token_ids", "finish_reason", "error", "answer", "tool_calls"]
        if self.is_scoring:
            columns.append("logprobs")
        for table in (group for shard in shards for group in run.row_groups(shard, columns)):
            self._count(table)
        self.reasons.update({reason: sizes.total() for reason, sizes in self.lengths.items()})
        self.reasons["error"] = self.errors.total()

    @property
    def mean_logprob(self) -> float:
        """Of a scored token."""
        return self._logprob_sum / self.scored_tokens

    @property
    def perplexity(self) -> float:
        return math.inf if self.mean_logprob < -700 else math.exp(-self.mean_logprob)

    def length_quantile(self, share: float) -> int:
        """The length that this share of the completions without an error do not pass."""
        sizes = sum(self.lengths.values(), Counter[int]())
        return int(np.quantile(list(sizes), share, weights=list(sizes.values()), method="inverted_cdf"))

    def _count(self, table: pa.Table) -> None:
        sizes = pc.list_value_length(table["token_ids"]).fill_null(0)
        for reason in ("scored",) if self.is_scoring else ("stop", "length"):
            self.lengths[reason].update(sizes.filter(pc.equal(table["finish_reason"], reason)).to_pylist())
        failed = table.select(["id", "error"]).filter(pc.is_valid(table["error"]))
        for name, error in zip(failed["id"].to_pylist(), failed["error"].to_pylist(), strict=True):
            self._count_error(name, error)
        answers = table.filter(pc.is_null(table["error"]))
        if self.is_scoring:
            logprobs = pc.list_flatten(answers["logprobs"])
            self.scored_tokens += len(logprobs)
            self._logprob_sum += pc.sum(logprobs, min_count=0).as_py()
        else:
            self._count_answers(answers)

    def _count_answers(self, answers: pa.Table) -> None:
        is_parsed = "answer" in answers.column_names
        is_empty = pc.equal(pc.utf8_trim_whitespace(answers["answer" if is_parsed else "text"]), "")
        if is_parsed:
            is_empty = pc.and_(is_empty, pc.equal(pc.list_value_length(answers["tool_calls"]).fill_null(0), 0))
            self.unparsed += self._note("unparsed", answers["id"].filter(pc.is_null(answers["tool_calls"])))
        self.empty += self._note("empty", answers["id"].filter(is_empty))
        self._note("length", answers["id"].filter(pc.equal(answers["finish_reason"], "length")))

    def _note(self, kind: str, ids: pa.ChunkedArray) -> int:
        """Keeps the first few ids of this kind of answer, and returns how many there are."""
        first = [*self.first_ids[kind], *ids.unique()[:_EXAMPLES].to_pylist()]
        self.first_ids[kind] = list(dict.fromkeys(first))[:_EXAMPLES]
        return len(ids)

    def _count_error(self, name: str, error: str) -> None:
        code, _, message = error.partition(": ")
        if code not in self.errors and len(self.errors) >= _MAX_CODES:
            code = "others"
        self.errors[code] += 1
        if len(self.examples[code]) < _EXAMPLES:
            self.examples[code].setdefault(name, message)
