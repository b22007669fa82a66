"""Whether a stored record is right: bit for bit under the run's numerics, and within a tolerance under others."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline.checking.record_diff import ColumnDiff, completion_name, diff_records
from pipeline.checking.teacher_forcing import Mismatch
from pipeline.data.store.parts import Record


class RecordChecker:
    def __init__(self, report: Callable[[str], None], tolerance: float | None, *, same_release: bool) -> None:
        """`tolerance` is None under the run's own numerics. Another release may word an error's message otherwise."""
        self.completions = self.tokens = 0
        self._report, self._tolerance, self._same_release = report, tolerance, same_release
        self._margins: Counter[float] = Counter()  # rounded, so that they take bounded memory
        self._max_logprob_gap: float | None = None

    def first_wrong(self, mismatches: list[Mismatch]) -> Mismatch | None:
        """The first that rounding cannot explain. With no tolerance, or one of 0, even a tie is wrong."""
        return next((one for one in mismatches if not self._tolerance or one.margin > self._tolerance), None)

    def check(self, stored: Record, expected: Record, mismatches: list[Mismatch]) -> None:
        """`expected` is what the job would store if it drew the stored tokens; `mismatches` are where it would not."""
        self.completions += 1
        self.tokens += len(stored.token_ids)
        self._margins.update(float(f"{one.margin:.2g}") for one in mismatches)
        wrong = self.first_wrong(mismatches)
        if not self._same_release and _code(stored.error) == _code(expected.error):
            expected = expected._replace(error=stored.error)
        if self._tolerance is not None and not wrong:
            expected = expected._replace(
                logprobs=_tolerate(stored.logprobs, expected.logprobs, self._logprobs_agree),
                top_logprobs=_tolerate(stored.top_logprobs, expected.top_logprobs, self._alternatives_agree),
            )
        diffs = [diff for diff in diff_records(stored, expected) if diff.column != "seed"]  # the audit reports seeds
        if problems := _describe(stored, diffs, wrong):
            self._report(f"{completion_name(expected.id, expected.child, expected.turn)}: {'; '.join(problems)}")

    def agreement(self) -> Iterator[str]:
        """Lines that say how near the two numerics came."""
        unequal = self._margins.total()
        if self.tokens:
            percent = math.floor(10_000 * (1 - unequal / self.tokens)) / 100  # rounded down, so that 100 means all
            yield f"Equal tokens: {self.tokens - unequal:,} of {self.tokens:,} ({percent:.2f}%)"
        if unequal:
            median, p99, worst = (self._margin_quantile(share) for share in (0.5, 0.99, 1))
            yield f"The others lost by, in logits: median {median:g}, 99th percentile {p99:g}, at most {worst:g}"
        if self._max_logprob_gap is not None:
            yield f"Log-probabilities differ by at most {self._max_logprob_gap:.2g}"

    def _margin_quantile(self, share: float) -> float:
        margins, counts = zip(*self._margins.items(), strict=True)
        return float(np.quantile(margins, share, weights=counts, method="inverted_cdf"))

    def _logprobs_agree(self, stored: float, expected: float) -> bool:
        gap = 0.0 if stored == expected else abs(stored - expected)  # both may be -inf
        self._max_logprob_gap = max(self._max_logprob_gap or 0.0, gap)
        return gap <= (self._tolerance or 0.0)

    def _alternatives_agree(self, stored: list[dict[str, float]], expected: list[dict[str, float]]) -> bool:
        """Tokens that nearly tie may swap ranks, so each must be near both its rank's value and its own token's."""
        if not len({entry["token_id"] for entry in stored}) == len(stored) == len(expected):
            return False
        by_token = {entry["token_id"]: entry["logprob"] for entry in expected}
        for entry, same_rank in zip(stored, expected, strict=True):
            same_token = by_token.get(entry["token_id"], expected[-1]["logprob"])  # an unlisted one has at most this
            if not all(self._logprobs_agree(entry["logprob"], value) for value in (same_rank["logprob"], same_token)):
                return False
        return True


def _tolerate(stored: list[Any] | None, expected: list[Any] | None, agree: Callable[[Any, Any], bool]) -> Any:
    """The expected values, with the stored one wherever the two agree."""
    if stored is None or expected is None or len(stored) != len(expected):
        return expected
    return [a if agree(a, b) else b for a, b in zip(stored, expected, strict=True)]


def _describe(stored: Record, diffs: list[ColumnDiff], wrong: Mismatch | None) -> list[str]:
    """What only follows from a wrong token or an error is left out."""
    if wrong:
        diffs = [diff for diff in diffs if diff.column == "prompt"]
    elif diffs and diffs[0].column in ("error", "token_ids"):
        diffs = diffs[:1]
    problems = [f"{diff.where} is {diff.first}, but should be {diff.second}" for diff in diffs]
    if wrong:
        how = "is not allowed there" if wrong.margin == math.inf else f"lost by {wrong.margin:.3g}"
        problems.append(
            f"token {wrong.position} is {stored.token_ids[wrong.position]}, but should be {wrong.drawn} (it {how})"
        )
    return problems


def _code(error: str | None) -> str | None:
    return error and error.partition(":")[0]
