"""The arithmetic of `exact-1` in Triton: IEEE operations only, in the order of `reprise_kernels.exact`."""

from __future__ import annotations

import triton
import triton.language as tl

from reprise_kernels import noise

SHORTEST_CHAIN = 16  # the least k of a `chain_matmul` that every Triton takes
_LN2, _SQRT_HALF_BITS = tl.constexpr(noise.LN2), tl.constexpr(noise.SQRT_HALF_BITS)
_P8, _P7, _P6, _P5, _P4, _P3, _P2, _P1, _P0 = map(tl.constexpr, noise.LOG_TERMS)
_LN2_HIGH = tl.constexpr(0.693359375)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves a whole number, in the low bits


@triton.jit
def exact_exp(x: tl.tensor) -> tl.tensor:
    """Exactly 0 below -80. Saturates above 88; NaN stays NaN."""
    x = tl.where(x > 88.0, 88.0, x)
    rounded = tl.fma(x, 1 / _LN2, ROUNDER)
    whole = rounded - ROUNDER
    rest = tl.fma(whole, _LN2_HIGH - _LN2, tl.fma(whole, -_LN2_HIGH, x))
    series = tl.fma(tl.fma(rest, 0.0013933651, 0.00836318), rest, 0.041666467)
    series = tl.fma(tl.fma(series, rest, 0.16666576), rest, 0.5)
    power = ((rounded.to(tl.int32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    return tl.where(x < -80.0, 0.0, (tl.fma(rest * rest, series, rest) + 1.0) * power)


@triton.jit
def split(x: tl.tensor) -> tuple:
    """The (f, e) with x = (1 + f) * 2**e and 1 + f in [sqrt(1/2), sqrt(2)), for a positive, normal x."""
    bits = x.to(tl.int32, bitcast=True)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    return (bits - (exponent << 23)).to(tl.float32, bitcast=True) - 1.0, exponent.to(tl.float32)


@triton.jit
def log_of_parts(f: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """log((1 + f) * 2**exponent)."""
    p = tl.fma(tl.fma(tl.fma(tl.fma(f, _P8, _P7), f, _P6), f, _P5), f, _P4)
    p = tl.fma(tl.fma(tl.fma(tl.fma(p, f, _P3), f, _P2), f, _P1), f, _P0)
    return tl.fma(exponent, _LN2, tl.fma(f * f, p, f))


@triton.jit
def exact_log(x: tl.tensor) -> tl.tensor:
    f, exponent = split(x)
    return log_of_parts(f, exponent)


@triton.jit
def inverse_sqrt(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(x))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, exact_exp(-x) + 1.0)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, exact_exp(-x) + 1.0)


@triton.jit
def chain_matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Continue each output's chain of fused multiply-adds, over ascending k.

    That is what Triton makes of an IEEE float32 dot, which no tensor core can do: one thread holds all of an output's
    k, and `FMADotUtility.cpp` takes it in order.
    """
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def add_lanes(lanes: tl.tensor) -> tl.tensor:
    """[rows, 16] to [rows, 1], half onto half. A sum of two has no order for the compiler to choose."""
    for _ in tl.static_range(4):
        lanes = tl.sum(tl.reshape(lanes, (lanes.shape[0], 2, lanes.shape[1] // 2)), axis=1)
    return lanes


@triton.jit
def lane_dot(a: tl.tensor, b: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The dot products [rows, 1] of the rows that start at these pointers [rows, 1]. A `b` of None is `a` again.

    They come from memory, as a lane's chain is in one thread, and a tile in registers is spread over many.
    """
    lane = tl.arange(0, 16)[None, :]
    lanes = tl.zeros((a.shape[0], 16), tl.float32)
    UNROLL: tl.constexpr = min((WIDTH + 15) // 16, 32)  # so many loads are in flight together
    for start in tl.range(0, WIDTH, 16, num_stages=1, loop_unroll_factor=UNROLL):
        cells = live & (start + lane < WIDTH) if WIDTH % 16 else live
        left = tl.load(a + start + lane, mask=cells, other=0.0).to(tl.float32)
        right = left if b is None else tl.load(b + start + lane, mask=cells, other=0.0).to(tl.float32)
        lanes = tl.fma(left, right, lanes)
    return add_lanes(lanes)


@triton.jit
def inverse_rms(rows: tl.tensor, live: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Of the rows that start at these pointers [rows, 1]."""
    return inverse_sqrt(tl.div_rn(lane_dot(rows, None, live, WIDTH), WIDTH * 1.0) + eps)
