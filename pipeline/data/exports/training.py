"""A graded run as TRL's conversational datasets: `sft` has each row's best answer, and `dpo` its best and its worst."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from pipeline.data.exports.answers import Answers, answers_of
from pipeline.data.exports.chats import RowChats
from pipeline.data.exports.json_lines import input_object
from pipeline.data.messages import for_template
from pipeline.data.reading import Reading
from pipeline.data.store.grades import Grade, mean_score
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import Run
from pipeline.errors import UsageError

_EMPTY_FIELDS: dict[str, Any] = {"tools": [], "chat_template_kwargs": {}}


@dataclass(frozen=True)
class Scores:
    shards: Sequence[int]  # that were graded; a job that still runs may commit more
    grades: Iterator[Grade]  # one for each of their completions, in order
    pass_score: float


class _Child(NamedTuple):
    """One of a row's answers, with all its turns."""

    number: int
    turns: list[Record]
    score: float  # the mean of its turns
    passes: bool  # in every turn


class _Row(NamedTuple):
    answers: Answers
    chats: RowChats
    children: list[_Child]  # those that have a score for every turn, in order
    template_fields: dict[str, Any]


def sft_lines(run: Run, counts: Counter[str], scores: Scores, *, unparsed: bool) -> Iterator[dict[str, Any]]:
    for row in _graded_rows(run, counts, scores, unparsed):
        passing = [child for child in row.children if child.passes]
        if not passing:
            counts["rows left out with no passing answer"] += 1
            continue
        best = _best(passing)
        _count_if_cut_short(best, counts)
        yield {
            "id": row.answers.id,
            "child": best.number,
            "score": best.score,
            "messages": for_template(row.chats.messages(best.turns)),
            **row.template_fields,
            "input": input_object(row.answers.input),
        }


def dpo_lines(run: Run, counts: Counter[str], scores: Scores, *, unparsed: bool) -> Iterator[dict[str, Any]]:
    for row in _graded_rows(run, counts, scores, unparsed):
        best, worst = _best(row.children), min(row.children, key=attrgetter("score"))
        prompt = row.chats.prompt()
        chosen, rejected = (row.chats.messages(child.turns)[len(prompt) :] for child in (best, worst))
        if best.score == worst.score or chosen == rejected:  # a judge may give one text two scores
            counts["rows left out with no difference"] += 1
            continue
        _count_if_cut_short(best, counts)
        yield {
            "id": row.answers.id,
            "prompt": for_template(prompt),
            "chosen": for_template(chosen),
            "rejected": for_template(rejected),
            "score_chosen": best.score,
            "score_rejected": worst.score,
            **row.template_fields,
            "input": input_object(row.answers.input),
        }


def _best(children: list[_Child]) -> _Child:
    """`max` and `min` keep the first of equals, so a tie goes to the lowest child."""
    return max(children, key=attrgetter("score"))


def _count_if_cut_short(best: _Child, counts: Counter[str]) -> None:
    if any(turn.finish_reason == "length" for turn in best.turns):
        counts["lines whose best answer was cut short"] += 1


def _graded_rows(run: Run, counts: Counter[str], scores: Scores, unparsed: bool) -> Iterator[_Row]:
    reading, job_arguments = Reading(**run.manifest.reading), run.manifest.model.get("template_args", {})
    empty_fields = _empty_template_fields(run, reading, job_arguments)
    grades_by_row = groupby(scores.grades, key=attrgetter("row"))
    for answers in answers_of(run, counts, shards=scores.shards):
        row, grades = next(grades_by_row, (None, ()))
        if row != answers.row:
            raise UsageError(f"The grades of {run.folder} are not those of its rows. Grade it anew.")
        children = list(_scored_children(answers, list(grades), scores.pass_score))
        if not children:
            counts["rows left out with no score"] += 1
            continue
        chats = RowChats(reading, answers, unparsed=unparsed)
        yield _Row(answers, chats, children, empty_fields | chats.template_fields(job_arguments))


def _scored_children(answers: Answers, grades: list[Grade], pass_score: float) -> Iterator[_Child]:
    """An answer that holds an error, or could not be graded, is neither the best nor the worst."""
    for turns, (number, its_grades) in zip(answers.children, groupby(grades, attrgetter("child")), strict=True):
        scores = [grade.score for grade in its_grades if grade.score is not None]
        score = mean_score(scores)
        if score is not None and len(scores) == len(turns) and not any(turn.error for turn in turns):
            yield _Child(number, turns, score, min(scores) >= pass_score)


def _empty_template_fields(run: Run, reading: Reading, job_arguments: dict[str, Any]) -> dict[str, Any]:
    """What one line has, all must have: `datasets` makes a missing field null, and TRL fails on a null there."""
    used: set[str] = set()
    for answers in answers_of(run, Counter()):
        used.update(RowChats(reading, answers).template_fields(job_arguments))
    return {name: empty for name, empty in _EMPTY_FIELDS.items() if name in used}
