"""Our own exp and log, since the libraries' differ between machines. Both are good to a few float32 ulps."""

from __future__ import annotations

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu.simd import Vec, bits_of, floats, fma, from_bits, to_floats, where
from reprise_kernels.noise import LN2, LOG_TERMS, SQRT_HALF_BITS

ROUNDER = 1.5 * 2**23  # adding it leaves a whole number, in the low bits
_LN2_HIGH = 0.693359375
# A least-squares fit of (exp(r) - 1 - r) / r**2 at Chebyshev nodes, highest power first.
_EXP_TERMS = (0.0013933651, 0.00836318, 0.041666467, 0.16666576, 0.5)


@inlined
def maximum(x: Vec, best: Vec) -> Vec:
    return where(x > best, x, best)


@inlined
def exp(x: Vec) -> Vec:
    """Exactly 0 below -80, which keeps denormal numbers out of the sums. Saturates above 88; NaN stays NaN."""
    x = where(x > 88.0, 88.0, x)
    rounded = fma(x, 1 / LN2, ROUNDER)
    whole = rounded - ROUNDER
    rest = fma(whole, _LN2_HIGH - LN2, fma(whole, -_LN2_HIGH, x))
    series = floats(_EXP_TERMS[0])
    for term in _EXP_TERMS[1:]:
        series = fma(series, rest, term)
    value = (fma(rest * rest, series, rest) + 1.0) * from_bits((bits_of(rounded) + 127) << 23)
    return where(x < -80.0, 0.0, value)


@inlined
def gelu_exponent(x: Vec) -> Vec:
    """The y for which GELU's tanh form is x / (exp(y) + 1): minus twice the argument of tanh."""
    return x * fma(x * x, -0.07135481627, -1.5957691216)


@inlined
def split(x: Vec) -> tuple[Vec, Vec]:
    """The (f, e) with x = (1 + f) * 2**e and 1 + f in [sqrt(1/2), sqrt(2)), for a positive, normal x."""
    moved = bits_of(x) + (0x3F800000 - SQRT_HALF_BITS)
    return from_bits((moved & 0x7FFFFF) + SQRT_HALF_BITS) - 1.0, to_floats(moved >> 23) - 127.0


@inlined
def log_of_parts(fraction: Vec, exponent: Vec) -> Vec:
    series = floats(LOG_TERMS[0])
    for term in LOG_TERMS[1:]:
        series = fma(series, fraction, term)
    return fma(exponent, LN2, fma(fraction * fraction, series, fraction))


@inlined
def log(x: Vec) -> Vec:
    fraction, exponent = split(x)
    return log_of_parts(fraction, exponent)
