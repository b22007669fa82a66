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
_KINDS = ("default", "linear", "llama3", "longrope", "yarn", "proportional")
_ROWS_AT_ONCE = 1024
# The Taylor series of cos(x) and of sin(x) / x, as polynomials in -x^2 with the highest power first.
_COSINE_SERIES = [1 / math.factorial(power) for power in range(22, -1, -2)]
_SINE_SERIES = [1 / math.factorial(power) for power in range(23, 0, -2)]


class Rotary(NamedTuple):
    turns: tuple[float, ...]  # each pair's frequency, in turns for each position
    scale: float  # of the cosines and sines
    pairs_halves: bool = False  # a pair is half a head apart, even if only the first few pairs turn


class QueryScale(NamedTuple):
    """Llama 4's scaling of the queries at far positions: 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


@lru_cache(maxsize=16)
def _plain_turns(theta: float, pairs: int) -> tuple[Decimal, ...]:
    return tuple(Decimal(theta) ** (Decimal(-pair) / pairs) / _TURN for pair in range(pairs))


def _kind(parameters: Mapping[str, Any]) -> str:
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    kind = "longrope" if kind == "su" else kind  # its name in early Phi-3 checkpoints
    if kind not in _KINDS:
        raise UsageError(f"the rope_type {kind!r} is not implemented; {', '.join(_KINDS)} are.")
    return kind


def stretched_context(parameters: Mapping[str, Any]) -> int:
    """The context that YaRN gives, or 0. Qwen's recipe for it leaves `max_position_embeddings` as it was."""
    if _kind(parameters) != "yarn":
        return 0
    return int(parameters.get("original_max_position_embeddings", 0) * (parameters["factor"] or 0))


def read_rotary(parameters: Mapping[str, Any], head_size: int, context: int) -> Rotary:
    """LongRoPE's factors follow from the context limit alone, so that they never change within a sequence."""
    kind = _kind(parameters)
    pairs = int(head_size * parameters.get("partial_rotary_factor", 1)) // 2
    with decimal.localcontext(_DIGITS):
        turns, scale = list(_plain_turns(parameters["rope_theta"], pairs)), 1.0
        if kind == "proportional":  # the frequencies of a whole head, of which only the highest are used
            turns = list(_plain_turns(parameters["rope_theta"], head_size // 2)[:pairs])
            turns = [turn / Decimal(parameters.get("factor", 1)) for turn in turns]
        elif kind == "linear":
            turns = [turn / Decimal(parameters["factor"]) for turn in turns]
        elif kind == "llama3":
            turns = [_llama3(turn, parameters) for turn in turns]
        elif kind == "longrope":
            trained = Decimal(parameters["original_max_position_embeddings"])
            factors = parameters["long_factor" if context > trained else "short_factor"]
            turns = [turn / Decimal(factor) for turn, factor in zip(turns, factors, strict=True)]
            stretch = Decimal(parameters.get("factor") or parameters["max_position_embeddings"] / trained)
            default_scale = (1 + max(stretch, Decimal(1)).ln() / trained.ln()).sqrt()
            scale = float(parameters.get("attention_factor") or default_scale)
        elif kind == "yarn":
            turns, scale = _yarn(turns, parameters)
    return Rotary(tuple(map(float, turns)), scale, kind == "proportional")


def _llama3(turn: Decimal, parameters: Mapping[str, Any]) -> Decimal:
    """High frequencies stay, low ones are divided by the factor, and those between are blended."""
    names = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
    factor, low, high, trained = (Decimal(parameters[name]) for name in names)
    unscaled = min(max((trained * turn - low) / (high - low), Decimal(0)), Decimal(1))
    return turn * (unscaled + (1 - unscaled) / factor)


def _yarn(turns: list[Decimal], parameters: Mapping[str, Any]) -> tuple[list[Decimal], float]:
    """Pairs that turn often in the trained context stay, slow ones are divided by the factor, and a ramp joins them."""
    limit = parameters["max_position_embeddings"]
    trained = Decimal(parameters.get("original_max_position_embeddings", limit))
    factor = Decimal(parameters["factor"] or limit / trained)

    def pair_that_turns(times: float) -> Decimal:
        return len(turns) * (trained / (Decimal(times) * _TURN)).ln() / Decimal(parameters["rope_theta"]).ln()

    def magnitude(multiplier: float) -> Decimal:
        return 1 + Decimal(multiplier) * max(factor, Decimal(1)).ln() / 10

    low, high = pair_that_turns(parameters.get("beta_fast") or 32), pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    low, high = max(low, Decimal(0)), min(high, Decimal(2 * len(turns) - 1))
    length = high - low or Decimal("0.001")
    ramp = [min(max((pair - low) / length, Decimal(0)), Decimal(1)) for pair in range(len(turns))]
    turns = [turn * (1 - scaled + scaled / factor) for turn, scaled in zip(turns, ramp, strict=True)]

    if parameters.get("attention_factor") is not None:
        return turns, float(parameters["attention_factor"])
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return turns, float(magnitude(parameters["mscale"]) / magnitude(parameters["mscale_all_dim"]))
    return turns, float(magnitude(1))


def rotary_table(rotary: Rotary, context: int) -> np.ndarray:
    """[context, 2 (cos, sin), pairs] in float32."""
    table = np.empty((context, 2, len(rotary.turns)), np.float32)
    for first in range(0, context, _ROWS_AT_ONCE):
        rows = table[first : first + _ROWS_AT_ONCE]
        turns = np.arange(first, first + len(rows), dtype=np.float64)[:, None] * np.array(rotary.turns)
        angle = (turns - np.rint(turns)) * float(_TURN)  # from -pi to pi
        rows[:, 0] = _horner(_COSINE_SERIES, angle * -angle) * rotary.scale
        rows[:, 1] = _horner(_SINE_SERIES, angle * -angle) * angle * rotary.scale
    return table


def query_scale_table(scale: QueryScale, context: int) -> np.ndarray:
    """[context] in float32."""
    periods = np.arange(context) // scale.period
    with decimal.localcontext(_DIGITS):
        values = [float(1 + Decimal(scale.beta) * Decimal(1 + period).ln()) for period in range(periods[-1] + 1)]
    return np.array(values, np.float32)[periods]


def _horner(coefficients: list[float], x: np.ndarray) -> np.ndarray:
    """Not `np.polyval`, which does not promise an order of operations."""
    total = np.zeros_like(x)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total
