"""What `stats/` holds for each shard, and how those figures add up to `summary.json`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from pipeline.data.store.digest import digest

ERRORS_NAMED = 5


@dataclass
class Tally:
    """The decoding statistics of some completions. `ShardStats.tallies` stores them."""

    output_tokens: int = 0
    passes: int = 0  # of one sequence through the model
    drafts: int = 0
    draft_tokens: int = 0
    accepted: list[int] = field(default_factory=list)  # how many drafts had at least 1, 2, ... tokens accepted

    @staticmethod
    def of(passes: Iterable[tuple[int, int, int]]) -> Tally:
        """The sum of some passes, each given as its numbers of output, drafted and accepted tokens."""
        tally = Tally()
        for tokens, drafted, accepted in passes:
            tally.count(tokens, 1, min(drafted, 1), drafted, [1] * accepted)
        return tally

    def count(self, output_tokens: int, passes: int, drafts: int, draft_tokens: int, accepted: Sequence[int]) -> None:
        self.output_tokens += output_tokens
        self.passes += passes
        self.drafts += drafts
        self.draft_tokens += draft_tokens
        if len(accepted):
            self.accepted = [a + int(b) for a, b in zip_longest(self.accepted, accepted, fillvalue=0)]

    def figures(self) -> dict[str, Any]:
        """These counts and their ratios, under the summary's names."""
        accepted = sum(self.accepted)
        return {
            "output_tokens": self.output_tokens,
            "num_drafts": self.drafts,
            "num_draft_tokens": self.draft_tokens,
            "num_accepted_tokens": accepted,
            "mean_acceptance_length": 1 + accepted / max(self.drafts, 1),
            "acceptance_per_position": [count / max(self.drafts, 1) for count in self.accepted],
            "tokens_per_step": self.output_tokens / self.passes if self.passes else 1.0,
        }


@dataclass(frozen=True)
class ShardStats:
    """Written after its part, so a part counts as committed when this file holds its checksum."""

    shard: int
    sha256: str  # of the part
    record_sum: str  # the part's share of the digest, in hexadecimal
    completions: int
    errors: int
    crashed: int  # of the errors
    first_errors: list[list[str]]  # the id and the error of the first few rows that hold one
    prompt_tokens: int
    attempt: int  # which start of the driver made it, from 0
    worker: str
    started: float  # Unix time of the first prefill
    ended: float  # and of the last token
    tallies: dict[str, dict[str, Any]]  # a `Tally` for each category of sample; "" is for those without one
    drafted: list[dict[str, Any]]  # for a few completions: row, child, turn, and `places`: drafted indices
    reused: int = 0  # completions copied from earlier runs, which the tallies leave out
    earlier_spans: list[list[Any]] = field(default_factory=list)  # attempt, start and end of the work that was saved
    parses: bool = False  # its part has the columns of `output.parse`
    unparsed: int = 0  # completions with a malformed tool call

    def check(self) -> None:
        """Raise ValueError or TypeError for figures that cannot be added up."""
        totals = Totals()
        totals.add(self)
        totals.summary()


class Totals:
    """The sum of some shards' statistics."""

    def __init__(self) -> None:
        self.completions = self.errors = self.reused = self.prompt_tokens = 0
        self.tally = Tally()
        self.by_category: defaultdict[str, Tally] = defaultdict(Tally)
        self.by_worker: defaultdict[str, Tally] = defaultdict(Tally)
        self._parses, self._unparsed = False, 0
        self._record_sum = 0
        self._spans: dict[int, tuple[float, float]] = {}
        self._first_errors: list[tuple[int, list[str]]] = []

    def add(self, stats: ShardStats) -> None:
        self.completions += stats.completions
        self.errors += stats.errors
        self.reused += stats.reused
        self.prompt_tokens += stats.prompt_tokens
        self._parses |= stats.parses
        self._unparsed += stats.unparsed
        self._record_sum += int(stats.record_sum, 16)
        for category, counts in stats.tallies.items():
            self.tally.count(**counts)
            self.by_worker[stats.worker].count(**counts)
            if category:
                self.by_category[category].count(**counts)
        for attempt, started, ended in [*stats.earlier_spans, (stats.attempt, stats.started, stats.ended)]:
            first, last = self._spans.get(attempt, (started, ended))
            self._spans[attempt] = min(first, started), max(last, ended)
        named = self._first_errors + [(stats.shard, error) for error in stats.first_errors]
        self._first_errors = sorted(named, key=lambda entry: entry[0])[:ERRORS_NAMED]

    def summary(self) -> dict[str, Any]:
        seconds = sum(ended - started for started, ended in self._spans.values())
        return {
            "digest": digest(self._record_sum),
            "completions": self.completions,
            "errors": self.errors,
            "reused": self.reused,
            **({"unparsed": self._unparsed} if self._parses else {}),
            "prompt_tokens": self.prompt_tokens,
            "seconds": seconds,
            "tokens_per_s": self.tally.output_tokens / seconds if seconds > 0 else 0.0,
            **self.tally.figures(),
            "first_errors": [{"id": name, "error": error} for _, (name, error) in self._first_errors],
            "by_category": {name: tally.figures() for name, tally in sorted(self.by_category.items())},
            "by_worker": {name: tally.figures() for name, tally in sorted(self.by_worker.items())},
        }
