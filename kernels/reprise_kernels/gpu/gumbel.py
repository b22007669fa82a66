"""The Gumbel noise that `reprise_kernels.noise` defines, in Triton."""

from __future__ import annotations

import triton
import triton.language as tl

from reprise_kernels import noise
from reprise_kernels.gpu.arithmetic import exact_log, log_of_parts, split

_ROUNDS = tl.constexpr(noise.PHILOX_ROUNDS)
_MULTIPLIER_0, _MULTIPLIER_1 = map(tl.constexpr, noise.PHILOX_MULTIPLIERS)
_KEY_STEP_0, _KEY_STEP_1 = map(tl.constexpr, noise.PHILOX_KEY_STEPS)
_SMALL, _BELOW_ONE = tl.constexpr(noise.SMALL), tl.constexpr(noise.BELOW_ONE)


@triton.jit
def _words(low: tl.tensor, high: tl.tensor, index: tl.tensor, start: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Philox's word for each of SPAN tokens from `start`. Both are multiples of 64."""
    a = (start // 4 + tl.arange(0, SPAN // 4)).to(tl.uint32)
    c = tl.zeros((SPAN // 4,), tl.uint32)
    b, d = c + index.to(tl.uint32), c
    low, high = low.to(tl.uint32), high.to(tl.uint32)
    first, second = tl.full((), _MULTIPLIER_0, tl.uint32), tl.full((), _MULTIPLIER_1, tl.uint32)
    for _ in tl.static_range(_ROUNDS):
        a, b, c, d = tl.umulhi(c, second) ^ b ^ low, c * second, tl.umulhi(a, first) ^ d ^ high, a * first
        low += tl.full((), _KEY_STEP_0, tl.uint32)
        high += tl.full((), _KEY_STEP_1, tl.uint32)
    words = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (SPAN // 64, 16, 4))
    return tl.reshape(tl.permute(words, (0, 2, 1)), (SPAN,))


@triton.jit
def gumbel_of(words: tl.tensor) -> tl.tensor:
    w = tl.minimum((words.to(tl.float32) + 0.5) * 2.3283064365386963e-10, _BELOW_ONE)
    f, exponent = split(1.0 - w)
    inner = log_of_parts(tl.where(w < _SMALL, -w, f), tl.where(w < _SMALL, 0.0, exponent))
    return exact_log(-inner) * -1.0  # some releases negate by subtracting from 0, which loses the sign of a zero


@triton.jit
def gumbel(low: tl.tensor, high: tl.tensor, index: tl.tensor, start: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """G for SPAN tokens from `start`, given the seed's low and high words."""
    return gumbel_of(_words(low, high, index, start, SPAN))
