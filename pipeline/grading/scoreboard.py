"""The figures of `grades.json`, added up a row at a time."""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from pipeline.data.store.grades import Grade, mean_score
from pipeline.data.store.stats import ERRORS_NAMED
from pipeline.grading.intervals import CONFIDENCE, RowMean
from pipeline.grading.shards import Graded

log = logging.getLogger(__name__)

MAX_CATEGORIES = 1000
_Values = dict[tuple[str, int], float]  # a row's, by figure: ("mean", 0), ("pass", K) or ("maj", K)
_MEAN = ("mean", 0)
_ORDER = ("mean", "pass", "maj")


@lru_cache(maxsize=4096)
def pass_at_k(children: int, passed: int, k: int) -> float:
    """The chance that one of k passes, if they are drawn from these without replacement (Chen et al. 2021)."""
    draws = math.comb(children, k)
    return (draws - math.comb(children - passed, k)) / draws


def majority(grades: Sequence[Grade]) -> Grade | None:
    """The first that has the commonest answer. Ties go to the lowest child, and those with no answer do not vote."""
    if len(grades) == 1:
        return None if grades[0].extracted is None else grades[0]
    voters = [grade for grade in grades if grade.extracted is not None]
    votes = Counter(grade.extracted for grade in voters)
    return max(voters, key=lambda grade: votes[grade.extracted], default=None)


@lru_cache(maxsize=64)
def _sample_sizes(children: int) -> list[int]:
    """1, each power of two, and all."""
    return sorted({children, *(2**power for power in range(children.bit_length()))})


class _Group:
    """The figures of some rows."""

    def __init__(self) -> None:
        self._rows = 0
        self._means: defaultdict[tuple[str, int], RowMean] = defaultdict(RowMean, {_MEAN: RowMean()})

    def add(self, values: _Values) -> None:
        self._rows += 1
        for figure, value in values.items():
            self._means[figure].add(value)

    def summary(self, scores_are_shares: bool) -> dict[str, Any]:
        """If rows differ in `n`, a K that only some of them have is left out."""
        values: dict[str, float | None] = {}
        intervals = {}
        for figure in sorted(self._means, key=lambda figure: (_ORDER.index(figure[0]), figure[1])):
            mean = self._means[figure]
            if figure != _MEAN and mean.rows < self._rows:
                continue
            name = "mean" if figure == _MEAN else "{}@{}".format(*figure)
            is_share = mean.rows > 0 and (figure != _MEAN or scores_are_shares)
            values[name] = mean.mean if mean.rows else None
            intervals[name] = mean.share_interval() if is_share else mean.t_interval()
        return {**values, "intervals": intervals, "rows": self._rows}


class Scoreboard:
    """Rows are added in their order and one at a time, so no figure depends on shards or on workers."""

    def __init__(self, pass_score: float, *, with_pass: bool, with_majority: bool, ratings: bool = False) -> None:
        """Scores from 0 to 1 are taken for shares, unless they are `ratings`, whose scale may begin at 1."""
        self._pass_score, self._with_pass, self._with_majority = pass_score, with_pass, with_majority
        self._all = _Group()
        self._by_category: defaultdict[str, _Group] = defaultdict(_Group)
        self._by_turn: defaultdict[int, _Group] = defaultdict(_Group)
        self._scores_are_shares = not ratings
        self._completions = self._unextracted = 0
        self._causes: Counter[str] = Counter()
        self._first_ungraded: list[dict[str, Any]] = []

    def counting(self, graded: Iterable[Graded]) -> Iterator[Grade]:
        """Passes the grades on, and counts them on the way."""
        for _, group in groupby(graded, key=lambda each: each.grade.row):
            row = list(group)
            grades = [each.grade for each in row]
            for each in row:
                self._count(each)
            self._add_row(grades, row[0].category)
            yield from grades

    def summary(self) -> dict[str, Any]:
        shares = self._scores_are_shares
        categories = sorted(self._by_category.items())
        if len(categories) > MAX_CATEGORIES:
            log.warning("The rows have over %s categories, so there are no scores by category.", f"{MAX_CATEGORIES:,}")
            categories = []
        turns = sorted(self._by_turn.items()) if len(self._by_turn) > 1 else []
        return {
            **self._all.summary(shares),
            "confidence": CONFIDENCE,
            "pass_score": self._pass_score,
            "completions": self._completions,
            "unextracted": self._unextracted,
            "ungraded": self._causes.total(),
            "ungraded_by_cause": dict(self._causes.most_common()),
            "first_ungraded": self._first_ungraded,
            "by_category": {name: group.summary(shares) for name, group in categories},
            "by_turn": {str(turn): group.summary(shares) for turn, group in turns},
        }

    def _count(self, graded: Graded) -> None:
        grade = graded.grade
        self._completions += 1
        if grade.score is not None:
            self._unextracted += grade.extracted is None
            self._scores_are_shares &= 0 <= grade.score <= 1
            return
        self._causes[graded.cause] += 1
        if self._causes[graded.cause] <= ERRORS_NAMED:
            place = {"id": grade.id, "child": grade.child, "turn": grade.turn}
            self._first_ungraded.append(place | {"cause": graded.cause, "message": graded.message})

    def _add_row(self, grades: list[Grade], category: str | None) -> None:
        """Each turn is a problem of its own, and a row has the mean of its turns."""
        turns: defaultdict[int, list[Grade]] = defaultdict(list)
        for grade in grades:
            turns[grade.turn].append(grade)
        of_turns = []
        for turn, children in turns.items():
            of_turns.append(self._values(children))
            self._by_turn[turn].add(of_turns[-1])
        values = of_turns[0]
        if len(of_turns) > 1:
            shares = values.keys() - {_MEAN}
            values = {figure: math.fsum(turn[figure] for turn in of_turns) / len(of_turns) for figure in shares}
            values |= _mean_of(grades)
        self._all.add(values)
        if category is not None and len(self._by_category) <= MAX_CATEGORIES:
            self._by_category[category].add(values)

    def _values(self, children: list[Grade]) -> _Values:
        values = _mean_of(children)
        passed = sum(map(self._passes, children))
        for k in _sample_sizes(len(children)):
            if self._with_pass:
                values["pass", k] = pass_at_k(len(children), passed, k)
            if self._with_majority:
                values["maj", k] = float(self._passes(majority(children[:k])))
        return values

    def _passes(self, grade: Grade | None) -> bool:
        return grade is not None and grade.score is not None and grade.score >= self._pass_score


def _mean_of(grades: list[Grade]) -> _Values:
    mean = mean_score(grade.score for grade in grades)
    return {} if mean is None else {_MEAN: mean}
