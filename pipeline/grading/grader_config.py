"""The `grader` keys. None of them can change a completion."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import ClassVar

from pipeline.errors import UsageError, require

MAX_SCORE = 1e100  # so that sums of squares stay finite


@dataclass
class NoGrader:
    """`grader=none`."""


@dataclass
class GraderConfig(NoGrader):
    extract: str | None = None  # a regular expression; the answer is its last match, or that match's first group
    category: str | None = None  # the column to give scores by; unset: category, if the rows have one
    pass_score: float | None = None  # the least score that passes; unset: 1
    timeout_s: float = 10.0  # an answer whose grading takes longer gets a null score

    # The size of a Ray task: enough work to pay for the start of its grader's process.
    TASK_COMPLETIONS: ClassVar[int] = 500

    def __post_init__(self) -> None:
        require(self.extract != "", "grader.extract", self.extract, "a regular expression")
        require(self.category != "", "grader.category", self.category, "a column's name")
        require(is_score(self.pass_score or 0), "grader.pass_score", self.pass_score, "a finite number")
        require(0 < self.timeout_s <= 86_400, "grader.timeout_s", self.timeout_s, "above 0, and at most 86,400")
        try:
            re.compile(self.extract or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"grader.extract is no regular expression that Python reads: {error}.") from None

    @property
    def least_passing(self) -> float:
        return 1.0 if self.pass_score is None else self.pass_score


@dataclass
class AnswerConfig(GraderConfig):
    """The graders that compare with a right answer."""

    answer: str = "answer"  # the column with the right answer, or with a list of right ones

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.answer != "", "grader.answer", self.answer, "a column's name")


@dataclass
class ExactConfig(AnswerConfig):
    TASK_COMPLETIONS: ClassVar[int] = 50_000


@dataclass
class MathConfig(AnswerConfig):
    pass


@dataclass
class PythonConfig(GraderConfig):
    function: str | None = None  # module:name or file.py:name; takes a record and its input row, and returns a number

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.function:
            raise UsageError("grader=python needs grader.function, such as grader.function=rewards:score.")
        module, _, name = self.function.rpartition(":")
        require(bool(module and name), "grader.function", self.function, "module:name or file.py:name")
        if module == "__main__":
            raise UsageError("grader.function runs in a process of its own, so put it in a module, not in __main__.")


@dataclass
class JudgeConfig(GraderConfig):
    run: str | None = None  # the folder of a dataset=run job over this run, whose answers are the verdicts
    verdicts: dict[str, float] = field(default_factory=dict)  # scores for words, such as {yes:1,no:0}; unset: numbers

    TASK_COMPLETIONS: ClassVar[int] = 50_000

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.run:
            raise UsageError("grader=judge needs grader.run, the folder of the judge's job.")
        for word, score in self.verdicts.items():
            require(isinstance(score, int | float) and is_score(score), f"grader.verdicts.{word}", score, "a number")
        self.verdicts = {str(word).casefold(): float(score) for word, score in self.verdicts.items()}


def is_score(number: float) -> bool:
    """False for NaN too."""
    return abs(number) <= MAX_SCORE


GRADERS: dict[str, type[NoGrader]] = {
    "none": NoGrader,
    "exact": ExactConfig,
    "math": MathConfig,
    "python": PythonConfig,
    "judge": JudgeConfig,
}
