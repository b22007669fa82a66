"""Each grader as a function of one submission. They run only in the grader's own process."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from pipeline.grading.grader_config import GraderConfig, JudgeConfig, MathConfig, PythonConfig, is_score
from pipeline.grading.outcome import Outcome, Submission, ungraded

Grader = Callable[[Submission, str | None], Outcome]  # the second argument is what `extract` gave

_BRACKETED = re.compile(r"\[\[([^\[\]]+)\]\]")  # the verdicts of MT-bench and its successors: "Rating: [[7]]"
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)")


def make_grader(config: GraderConfig, working_folder: str) -> Grader:
    """Raises UsageError."""
    if isinstance(config, MathConfig):
        from pipeline.grading.math_grader import MathGrader

        return MathGrader(whole_texts=config.extract is None)
    if isinstance(config, PythonConfig):
        from pipeline.grading.python_grader import PythonGrader

        return PythonGrader(str(config.function), working_folder)
    return partial(_read_verdict, config) if isinstance(config, JudgeConfig) else _compare_exactly


def extract(pattern: re.Pattern[str] | None, text: str) -> str | None:
    """The last match, or its first group that took part; with no pattern, the text. Stripped, and None if empty."""
    if pattern is None:
        return text.strip() or None
    matches = list(pattern.finditer(text))
    if not matches:
        return None
    groups = (group for group in matches[-1].groups() if group is not None)
    return next(groups, matches[-1][0]).strip() or None


def _compare_exactly(submission: Submission, extracted: str | None) -> Outcome:
    return Outcome(extracted, float(extracted in submission.right_answers))


def _read_verdict(config: JudgeConfig, submission: Submission, extracted: str | None) -> Outcome:
    """A judge that gives no verdict says nothing against the answer, so the score is null and not 0."""
    if config.extract is None:
        extracted = extract(_BRACKETED, submission.text) or extracted
    verdict = (extracted or "").casefold().removesuffix(".")
    if verdict in config.verdicts:
        return Outcome(extracted, config.verdicts[verdict])
    if not config.verdicts and _NUMBER.fullmatch(verdict) and is_score(float(verdict)):
        return Outcome(extracted, float(verdict))
    return ungraded("no_verdict", f"the judge's answer has none. It ends: {submission.text[-100:]!r}")
