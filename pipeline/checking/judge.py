"""Whether a stored record holds: bit for bit under the run's numerics, and within a tolerance under others."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.checking.parting import name_of, partings
from pipeline.checking.teacher_forcing import Mismatch
from pipeline.data.store.parts import Record

_SCORES = ("logprobs", "top_logprobs")


class Judge:
    def __init__(self, fault: Callable[[str], None], tolerance: float | None, *, same_release: bool) -> None:
        """`tolerance` is None under the run's own numerics. Another release may word an error's message otherwise."""
        self.completions = self.tokens = 0
        self._fault, self._tolerance, self._same_release = fault, tolerance, same_release
        self._margins: Counter[float] = Counter()  # rounded, so that they take bounded memory
        self._drift: float | None = None  # the largest difference between two log-probabilities

    def first_lost(self, misses: list[Mismatch]) -> Mismatch | None:
        """The first token that rounding cannot explain. A tolerance of 0 lets no tie pass either."""
        return next((miss for miss in misses if not self._tolerance or miss.margin > self._tolerance), None)

    def compare(self, stored: Record, expected: Record, misses: list[Mismatch]) -> None:
        """`expected` is what the job would store if it drew the stored tokens; `misses` are where it would not."""
        self.completions += 1
        self.tokens += len(stored.token_ids)
        self._margins.update(float(f"{miss.margin:.2g}") for miss in misses)
        if not self._same_release and _code(stored.error) == _code(expected.error):
            expected = expected._replace(error=stored.error)
        if self._tolerance is not None and not self.first_lost(misses):
            expected = self._forgiven(stored, expected)
        found = [parting for parting in partings(stored, expected) if parting.column != "seed"]  # the audit's
        faults = [f"{place} is {has}, but should be {wanted}" for _, place, has, wanted in found]
        if miss := self.first_lost(misses):  # what follows from a wrong token is not named as well
            how = "is not allowed there" if miss.margin == math.inf else f"lost by {miss.margin:.3g}"
            faults = [text for text, parting in zip(faults, found, strict=True) if parting.column == "prompt"]
            faults.append(
                f"token {miss.place} is {stored.token_ids[miss.place]}, but should be {miss.drawn} (it {how})"
            )
        elif found and found[0].column in ("error", "token_ids"):
            faults = faults[:1]
        if faults:
            self._fault(f"{name_of(expected.id, expected.child, expected.turn)}: {'; '.join(faults)}")

    def agreement(self) -> Iterator[str]:
        """How near the two numerics came."""
        missed = self._margins.total()
        if self.tokens:
            share = math.floor(10_000 * (1 - missed / self.tokens)) / 100
            yield f"Equal tokens: {self.tokens - missed:,} of {self.tokens:,} ({share:.2f}%)"
        if missed:
            median, most, worst = (self._quantile(share) for share in (0.5, 0.99, 1))
            yield f"The others lost by, in logits: median {median:g}, 99th percentile {most:g}, at most {worst:g}"
        if self._drift is not None:
            yield f"Log-probabilities differ by at most {self._drift:.2g}"

    def _quantile(self, share: float) -> float:
        left = share * self._margins.total()
        for margin in sorted(self._margins):
            left -= self._margins[margin]
            if left <= 0:
                break
        return margin

    def _forgiven(self, stored: Record, expected: Record) -> Record:
        """The expected record, with the stored log-probabilities wherever they are near enough."""
        for column in _SCORES:
            has, wanted = getattr(stored, column), getattr(expected, column)
            if has is not None and wanted is not None and len(has) == len(wanted):
                kept: Any = [a if self._near(a, b) else b for a, b in zip(has, wanted, strict=True)]
                expected = expected._replace(**{column: kept})
        return expected

    def _near(self, has: Any, wanted: Any) -> bool:
        if not isinstance(has, list):
            gap = 0.0 if has == wanted else abs(has - wanted)
            self._drift = max(self._drift or 0.0, gap)
            return gap <= (self._tolerance or 0.0)
        # Alternatives that nearly tie may change places, also with the first that is not listed.
        ours = {top["token_id"]: top["logprob"] for top in wanted}
        return len({top["token_id"] for top in has}) == len(has) == len(wanted) and all(
            self._near(a["logprob"], b["logprob"])
            and self._near(a["logprob"], ours.get(a["token_id"], wanted[-1]["logprob"]))
            for a, b in zip(has, wanted, strict=True)
        )


def _code(error: str | None) -> str | None:
    return error and error.partition(":")[0]
