"""What a grader is given for one completion, and what it gives back."""

from __future__ import annotations

from typing import Any, NamedTuple


class Submission(NamedTuple):
    text: str  # the answer, without any reasoning that was split off
    right_answers: list[str]  # for `exact` and `math`
    stored: dict[str, Any] | None  # for `python`: the completion's row of its part


class Outcome(NamedTuple):
    extracted: str | None
    score: float | None
    cause: str = ""  # why there is no score: one of the few that docs/grading.md lists
    message: str = ""


def ungraded(cause: str, message: str, extracted: str | None = None) -> Outcome:
    return Outcome(extracted, None, cause, " ".join(message[:1000].split())[:200])


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
