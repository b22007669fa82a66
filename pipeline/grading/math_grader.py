"""`grader=math`: Hugging Face's math-verify finds the answer in a text, and compares it by value.

Importing this changes sympy for the whole process, so only the grader's own process does.
"""

from __future__ import annotations

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

import math_verify
import sympy
from sympy.core import random as sympy_random
from sympy.parsing import sympy_parser

from pipeline.grading.outcome import Outcome, Submission, ungraded

_HAS_DELIMITERS = re.compile(r"\\boxed|\\\(|(?<!\\)\\\[|(?<!\\)\$.*(?<!\\)\$", re.DOTALL)
_ARITHMETIC_OR_NAME = re.compile(r"([0-9.\s()+*/-]|(?<=[0-9.])[eE](?=[+-]?[0-9]))*|[A-Za-z][A-Za-z0-9]*")
_MAX_DECIMALS = 30
_MAX_WORKED_OUT = 1e100  # a larger number stays a formula, as its digits may take for ever

_stringify_expr = sympy_parser.stringify_expr


def _stringify_only_arithmetic(text: str, *arguments: Any, **options: Any) -> str:
    """math-verify gives pieces of an answer to sympy's `parse_expr` and `sympify`, which hand them to `eval`.

    Its own patterns are meant to let only numbers and operators get that far. This does not rely on them: every text
    passes here on its way to `eval`. A lone name is let through, as sympy makes symbols of its own that way.
    """
    if not _ARITHMETIC_OR_NAME.fullmatch(text):
        raise ValueError("only arithmetic is evaluated")
    return str(_stringify_expr(text, *arguments, **options))


sympy_parser.stringify_expr = _stringify_only_arithmetic
# Its time limits are off, which it would warn of. They score a slow answer as wrong, and cannot stop a loop in C.
logging.getLogger("math_verify").setLevel(logging.ERROR)


class MathGrader:
    def __init__(self, *, whole_texts: bool) -> None:
        """`whole_texts`: no `grader.extract` has cut the answer out."""
        self._whole_texts = whole_texts
        self(Submission("", ["x"], None), "$x + 1$")  # the libraries' slow first use must not count against an answer

    def __call__(self, submission: Submission, extracted: str | None) -> Outcome:
        sympy_random.seed(0)  # sympy compares some expressions at random points
        right = [parsed for answer in submission.right_answers for parsed in _parse_formula(answer)]
        if not right:
            return ungraded("no_right_answer", f"math-verify cannot read {submission.right_answers[0]!r}.")
        given = (_parse_text if self._whole_texts else _parse_formula)(extracted or "")
        if not given:
            return Outcome(None, 0.0)
        is_right = math_verify.verify(right, given, timeout_seconds=None)
        return Outcome(_canonical_text(given), float(is_right))


def _parse_text(text: str) -> list[Any]:
    """The answer as an expression, and then as text; only the text if it is no expression; or nothing."""
    return list(math_verify.parse(text, parsing_timeout=None))


@lru_cache(maxsize=64)
def _parse_formula(formula: str) -> list[Any]:
    """Outside of delimiters math-verify would read 2\\sqrt{3} as 2."""
    return _parse_text(formula if _HAS_DELIMITERS.search(formula) else f"$${formula}$$")


def _canonical_text(parsed: list[Any]) -> str:
    """One spelling for 0.50, 1/2 and x = \\frac{2}{4}, so that they vote together."""
    answer = parsed[0]
    try:
        if isinstance(answer, sympy.Eq) and answer.lhs.is_Symbol and answer.rhs.is_number:
            answer = answer.rhs
        if isinstance(answer, sympy.Expr) and answer.is_number and abs(answer.evalf()) < _MAX_WORKED_OUT:
            answer = answer.doit()
        if isinstance(answer, sympy.Float):
            answer = sympy.Rational(str(answer))
        if isinstance(answer, sympy.Rational) and answer.q > 1 and 10**_MAX_DECIMALS % answer.q == 0:
            digits = answer.p * 10**_MAX_DECIMALS // answer.q
            return f"{Decimal(f'{digits}e-{_MAX_DECIMALS}'):f}".rstrip("0")
        return str(answer)
    except Exception:  # sympy cannot evaluate or print it, so it votes as it was written
        return str(parsed[-1])
