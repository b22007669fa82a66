"""What the page takes from a run's grades beside their figures: how the rows' scores spread, and the best and worst."""

from __future__ import annotations

import heapq
import zlib
from collections import Counter
from operator import itemgetter
from typing import NamedTuple

from pipeline.data.store.grades import Grade, Grades, mean_score

_SHOWN = 4  # of the best, and as many of the worst
_EXAMPLES = 3
_DIGITS = 4  # to which a row's score is counted, so that the counter stays small


class _Candidate(NamedTuple):
    """The greatest is shown. One for the worst has both of its scores negated."""

    score: float
    row_score: float
    shuffled_row: int  # with scores of 0 and 1 most rows tie, and the first rows would always win
    row: int
    grade: Grade


class RowScores:
    """One pass over the grades, in constant memory."""

    def __init__(self, grades: Grades) -> None:
        self.rows_by_score: Counter[float] = Counter()
        self.unextracted_ids: list[str] = []  # the first few rows with an answer in which the grader found none
        self._high: list[_Candidate] = []
        self._low: list[_Candidate] = []
        for row in grades.rows():
            self._add(row)
        self.best, self.worst = self._extremes()

    def _add(self, row: list[Grade]) -> None:
        scored = [(grade.score, grade) for grade in row if grade.score is not None]
        row_score = mean_score(score for score, _ in scored)
        if row_score is None:
            return
        self.rows_by_score[float(f"{row_score:.{_DIGITS}g}")] += 1
        if len(self.unextracted_ids) < _EXAMPLES and any(grade.extracted is None for _, grade in scored):
            self.unextracted_ids.append(row[0].id)
        number, shuffled = row[0].row, zlib.crc32(row[0].id.encode())
        (highest, best), (lowest, worst) = max(scored, key=itemgetter(0)), min(scored, key=itemgetter(0))
        _keep(self._high, _Candidate(highest, row_score, shuffled, number, best))
        _keep(self._low, _Candidate(-lowest, -row_score, shuffled, number, worst))

    def _extremes(self) -> tuple[list[Grade], list[Grade]]:
        """Each from another row. Every one of the best has a higher score than every one of the worst."""
        best: list[_Candidate] = []
        worst: list[_Candidate] = []
        high, low = sorted(self._high, reverse=True), sorted(self._low, reverse=True)
        if not high or high[0].score == -low[0].score:
            return [], []
        taken = set()
        for _ in range(_SHOWN):
            for chosen, candidates, others in ((best, high, worst or low[:1]), (worst, low, best)):
                candidate = next((each for each in candidates if each.row not in taken), None)
                if candidate and all(candidate.score > -other.score for other in others):
                    chosen.append(candidate)
                    taken.add(candidate.row)
        return [each.grade for each in best], [each.grade for each in worst]


def _keep(heap: list[_Candidate], candidate: _Candidate) -> None:
    """There are twice as many as are shown, as the other side may take half of them."""
    push = heapq.heappush if len(heap) < 2 * _SHOWN else heapq.heappushpop
    push(heap, candidate)
