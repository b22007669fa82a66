"""Rotary frequencies and their table of cosines and sines.

Powers, logarithms and sines differ between machines in libm, numpy and torch. So the frequencies come from
`decimal`, and the table from float64 additions and multiplications, which IEEE fixes.
"""

from __future__ import annotations

import decimal
import math
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import UsageError

_TURN = Decimal("6.283185307179586476925286766559")
_DIGITS = decimal.Context(prec=30, rounding=decimal.ROUND_HALF_EVEN)
_KINDS = ("default", "linear", "llama3", "longrope")
_ROWS_AT_ONCE = 1024


class Rotary(NamedTuple):
    turns: tuple[float, ...]  # whole turns for each position, for each pair
    scale: float  # of the cosines and sines


@lru_cache(maxsize=16)
def _plain_turns(theta: float, pairs: int) -> tuple[Decimal, ...]:
    return tuple(Decimal(theta) ** (Decimal(-pair) / pairs) / _TURN for pair in range(pairs))


def read_rotary(parameters: Mapping[str, Any], head_size: int, context: int) -> Rotary:
    """LongRoPE's factors follow from the context limit alone, so that they never change within a sequence."""
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    kind = "longrope" if kind == "su" else kind
    if kind not in _KINDS:
        raise UsageError(f"the rope_type {kind!r} is not implemented; {', '.join(_KINDS)} are.")
    pairs = int(head_size * parameters.get("partial_rotary_factor", 1)) // 2
    with decimal.localcontext(_DIGITS):
        turns, scale = list(_plain_turns(parameters["rope_theta"], pairs)), 1.0
        if kind == "linear":
            turns = [turn / Decimal(parameters["factor"]) for turn in turns]
        elif kind == "llama3":
            names = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
            factor, low, high, trained = (Decimal(parameters[name]) for name in names)
            kept = [min(max((trained * turn - low) / (high - low), Decimal(0)), Decimal(1)) for turn in turns]
            turns = [turn * (share + (1 - share) / factor) for turn, share in zip(turns, kept, strict=True)]
        elif kind == "longrope":
            trained = Decimal(parameters["original_max_position_embeddings"])
            factors = parameters["long_factor" if context > trained else "short_factor"]
            turns = [turn / Decimal(factor) for turn, factor in zip(turns, factors, strict=True)]
            stretch = max(
                Decimal(parameters.get("factor") or parameters["max_position_embeddings"] / trained), Decimal(1)
            )
            scale = float(parameters.get("attention_factor") or (1 + stretch.ln() / trained.ln()).sqrt())
    return Rotary(tuple(map(float, turns)), scale)


def rotary_table(rotary: Rotary, context: int) -> np.ndarray:
    """[context, 2 (cos, sin), pairs] in float32, by Taylor series over at most half a turn."""
    table = np.empty((context, 2, len(rotary.turns)), np.float32)
    for first in range(0, context, _ROWS_AT_ONCE):
        rows = table[first : first + _ROWS_AT_ONCE]
        turns = np.arange(first, first + len(rows), dtype=np.float64)[:, None] * np.array(rotary.turns)
        angle = (turns - np.rint(turns)) * float(_TURN)
        square = angle * -angle
        for odd in (0, 1):
            series = np.zeros_like(angle)
            for power in range(22 + odd, -1, -2):
                series = series * square + 1 / math.factorial(power)
            rows[:, odd] = (series * angle if odd else series) * rotary.scale
    return table
