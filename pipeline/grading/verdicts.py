"""`grader=judge`: the verdicts in a judge's run become the grades of the run that it judged."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from pipeline.data.store.grades import mean_score
from pipeline.data.store.reader import Run, open_run
from pipeline.errors import UsageError
from pipeline.grading.columns import category_of, values_of
from pipeline.grading.grader_config import JudgeConfig
from pipeline.grading.outcome import Outcome, ungraded
from pipeline.grading.shards import COLUMNS, Graded

_PLACE = ("row", "child", "turn")  # a `dataset=run` row has these of its completion, and its id and text


class _Verdict(NamedTuple):
    place: tuple[int, ...]
    id: str
    text: str  # that was judged
    outcome: Outcome


def open_judge(config: JudgeConfig) -> Run:
    try:
        return open_run(str(config.run), finished=True)
    except UsageError as error:
        raise UsageError(f"grader.run: {error}") from None


def apply_verdicts(run: Run, judge: Run, judge_grades: Iterator[Graded], config: JudgeConfig) -> Iterator[Graded]:
    """One for each completion of `run`. The judge has them in the same order, but may have left some out.

    `judge_grades` has the verdict of each of the judge's own completions, as its score.
    """
    verdicts = _verdicts(judge, judge_grades)
    verdict = next(verdicts, None)
    for shard in run.shards:
        run.require_intact(shard)
        for first, completions in run.rows(COLUMNS, [shard]):
            category = category_of(values_of(first["input"]), config)
            for stored in completions:
                outcome = ungraded("not_judged", "the judge's run has no row for it.")
                if verdict and verdict.place == _place(stored):
                    if (verdict.id, verdict.text) != (stored["id"], stored["text"]):
                        raise _another_run(run, judge, verdict)
                    outcome, verdict = verdict.outcome, next(verdicts, None)
                if stored["error"]:
                    outcome = ungraded("row_error", stored["error"])
                yield Graded.of(stored, category, outcome)
    if verdict:
        raise _another_run(run, judge, verdict)


def _verdicts(judge: Run, judge_grades: Iterator[Graded]) -> Iterator[_Verdict]:
    by_row = groupby(judge_grades, key=lambda graded: graded.grade.row)
    for (first, _), (_, graded) in zip(judge.rows(["row", "input"]), by_row, strict=True):
        judged = values_of(first["input"])
        if not judged.keys() >= {*_PLACE, "id", "text"}:
            raise UsageError(
                f"grader.run names {judge.folder}, whose rows are not completions of a run. "
                "A judge's job reads them with dataset=run."
            )
        yield _Verdict(_place(judged), judged["id"], judged["text"], _combined(list(graded)))


def _combined(graded: list[Graded]) -> Outcome:
    """A judge that was asked `n` times gives the mean of the verdicts that can be read."""
    read = [each.grade for each in graded if each.grade.score is not None]
    if read:
        return Outcome(", ".join(str(grade.extracted) for grade in read), mean_score(grade.score for grade in read))
    cause, message = graded[0].cause, graded[0].message
    return (
        ungraded("no_verdict", f"the judge's row failed: {message}")
        if cause == "row_error"
        else ungraded(cause, message)
    )


def _place(completion: Any) -> tuple[int, ...]:
    return tuple(completion[key] for key in _PLACE)


def _another_run(run: Run, judge: Run, verdict: _Verdict) -> UsageError:
    return UsageError(
        f"grader.run names {judge.folder}, which judged an answer to id {verdict.id!r:.80} that {run.folder} does not "
        "have in that place. Run the judge with this folder as its dataset.path."
    )
