"""The arithmetic of `exact-1` in Triton: IEEE operations only, in the order of `reprise_kernels.exact`."""

from __future__ import annotations

import triton
import triton.language as tl

_LN2 = tl.constexpr(0.6931471805599453)
_LN2_HIGH = tl.constexpr(0.693359375)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves a whole number, in the low bits


@triton.jit
def exact_exp(x: tl.tensor) -> tl.tensor:
    """Exactly 0 below -80. Saturates above 88; NaN stays NaN."""
    x = tl.where(x > 88.0, 88.0, x)
    rounded = tl.fma(x, 1 / _LN2, _ROUNDER)
    whole = rounded - _ROUNDER
    rest = tl.fma(whole, _LN2_HIGH - _LN2, tl.fma(whole, -_LN2_HIGH, x))
    series = tl.fma(tl.fma(rest, 0.0013933651, 0.00836318), rest, 0.041666467)
    series = tl.fma(tl.fma(series, rest, 0.16666576), rest, 0.5)
    power = ((rounded.to(tl.int32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    return tl.where(x < -80.0, 0.0, (tl.fma(rest * rest, series, rest) + 1.0) * power)
