"""Lengths, finish reasons and errors, counted over a run's parts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from pipeline.data.store.reader import Run

_EXAMPLES = 3  # of each error code
_MAX_CODES = 20  # the product has fewer; a damaged folder may have one for each row


class FinishCounts:
    def __init__(self, run: Run, shards: Iterable[int]) -> None:
        self.reasons: Counter[str] = Counter()
        self.lengths: defaultdict[str, Counter[int]] = defaultdict(Counter)  # `stop` and `length`, by output tokens
        self.errors: Counter[str] = Counter()  # by code
        self.examples: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by code: messages by id
        self.empty = 0  # answers with no error, and no text but white space
        columns = ["id", "text", "token_ids", "finish_reason", "error"]
        for table in (group for shard in shards for group in run.row_groups(shard, columns)):
            answers = table["text"].filter(pc.is_null(table["error"]))
            self.empty += len(answers.filter(pc.equal(pc.utf8_trim_whitespace(answers), "")))
            sizes = pc.list_value_length(table["token_ids"]).fill_null(0)
            for reason in ("stop", "length"):
                self.lengths[reason].update(sizes.filter(pc.equal(table["finish_reason"], reason)).to_pylist())
            failed = table.select(["id", "error"]).filter(pc.is_valid(table["error"]))
            for name, error in zip(failed["id"].to_pylist(), failed["error"].to_pylist(), strict=True):
                self._count_error(name, error)
        self.reasons.update({reason: sizes.total() for reason, sizes in self.lengths.items()})
        self.reasons["error"] = self.errors.total()

    def length_quantile(self, share: float) -> int:
        """The length that this share of the completions without an error do not pass."""
        sizes = self.lengths["stop"] + self.lengths["length"]
        return int(np.quantile(list(sizes), share, weights=list(sizes.values()), method="inverted_cdf"))

    def _count_error(self, name: str, error: str) -> None:
        code, _, message = error.partition(": ")
        if code not in self.errors and len(self.errors) >= _MAX_CODES:
            code = "others"
        self.errors[code] += 1
        if len(self.examples[code]) < _EXAMPLES:
            self.examples[code].setdefault(name, message)
