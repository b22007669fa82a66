"""exp, log and long sums, from operations that IEEE 754 defines to the bit.

Throughout this package every array is float32, and each operation rounds to nearest even and keeps denormals. A Python
number is worked out in float64, and rounded to float32 when it meets an array. Only `fma` is fused.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from reprise_kernels.exact.fused import fma
from reprise_kernels.interface import Floats
from reprise_kernels.noise import LN2, LOG_TERMS, SQRT_HALF_BITS

LANES = 16
_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number, in the low bits
_LN2_HIGH = 0.693359375
_EXP_TERMS = (0.0013933651, 0.00836318, 0.041666467, 0.16666576, 0.5)


def _horner(terms: Sequence[float], x: Floats) -> Floats:
    series = np.full_like(x, terms[0])
    for term in terms[1:]:
        series = fma(series, x, term)
    return series


def exp(x: Floats) -> Floats:
    """Exactly 0 below -80. Saturates above 88; NaN stays NaN."""
    inside = np.clip(x, -80, 88)
    whole = fma(inside, 1 / LN2, _ROUNDER) - _ROUNDER
    rest = fma(whole, _LN2_HIGH - LN2, fma(whole, -_LN2_HIGH, inside))
    fraction = fma(rest * rest, _horner(_EXP_TERMS, rest), rest) + 1
    return np.where(x < -80, 0, np.ldexp(fraction, np.nan_to_num(whole).astype(np.int32)))


def split(x: Floats) -> tuple[Floats, Floats]:
    """The (f, e) with x = (1 + f) * 2**e and 1 + f in [sqrt(1/2), sqrt(2)), for a positive, normal x."""
    exponent = (np.asarray(x).view(np.int32) - SQRT_HALF_BITS) >> 23
    return np.ldexp(x, -exponent) - 1, exponent.astype(np.float32)


def log_of_parts(fraction: Floats, exponent: Floats) -> Floats:
    """log((1 + fraction) * 2**exponent)."""
    return fma(exponent, LN2, fma(fraction * fraction, _horner(LOG_TERMS, fraction), fraction))


def log(x: Floats) -> Floats:
    return log_of_parts(*split(x))


def lane_dot(a: Floats, b: Floats) -> Floats:
    """The sum of a * b over the last axis, which stays as an axis of one.

    Lane i is a chain of fused multiply-adds over the elements i, i + 16, i + 32 and so on. Then the upper half of the
    lanes is added to the lower half, until one is left.
    """
    lanes = np.zeros((*a.shape[:-1], LANES), np.float32)
    for start in range(0, a.shape[-1], LANES):
        part, live = slice(start, start + LANES), slice(a.shape[-1] - start)
        lanes[..., live] = fma(a[..., part], b[..., part], lanes[..., live])
    while lanes.shape[-1] > 1:
        lower, upper = np.split(lanes, 2, axis=-1)
        lanes = lower + upper
    return lanes


def lane_sum(x: Floats) -> Floats:
    return lane_dot(x, np.ones_like(x))


def chain_matmul(a: Floats, b: Floats) -> Floats:
    """a @ b, where each output is one chain of fused multiply-adds in ascending order."""
    total = np.zeros((), np.float32)
    for k in range(a.shape[-1]):
        total = fma(a[..., :, k, None], b[..., None, k, :], total)
    return total
