"""The noise that `reprise_kernels.noise` defines, and the token that wins with it."""

from __future__ import annotations

import numpy as np

from reprise_kernels.compiling import called, compiled, inlined
from reprise_kernels.cpu.arithmetic import log, log_of_parts, maximum, split
from reprise_kernels.cpu.simd import (
    F32,
    LANES,
    Vec,
    any_of,
    bits_of,
    data_of,
    fma,
    greatest,
    high_product,
    lanes,
    load,
    store,
    to_floats,
    where,
    words,
)
from reprise_kernels.noise import BELOW_ONE, LARGEST, LN2, PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS, SMALL

GROUP = 4 * LANES  # tokens for one call of Philox; rows of logits are padded to it


@inlined
def _philox(seed: int, index: int, first: int) -> tuple[Vec, Vec, Vec, Vec]:
    a, b, c, d = lanes() + first // 4, words(index), words(0), words(0)
    left, right = PHILOX_MULTIPLIERS
    for turn in range(PHILOX_ROUNDS):
        low, high = seed + turn * PHILOX_KEY_STEPS[0], (seed >> 32) + turn * PHILOX_KEY_STEPS[1]
        a, b, c, d = high_product(c, right) ^ b ^ low, c * right, high_product(a, left) ^ d ^ high, a * left
    return a, b, c, d


@inlined
def _uniform(bits: Vec) -> Vec:
    w = (to_floats(bits) + 0.5) * 2.0**-32
    return where(w > BELOW_ONE, BELOW_ONE, w)


@inlined
def _gumbel(w: Vec) -> Vec:
    fraction, exponent = split(1.0 - w)
    small = w < SMALL
    return log(log_of_parts(where(small, w * -1.0, fraction), where(small, 0.0, exponent)) * -1.0) * -1.0


@called
def gumbel_argmax(x: F32, size: int, top: float, inv_temp: float, seed: int, index: int, spare: F32) -> int:
    """The argmax of (x - top) * inv_temp + G, the lowest among ties. `top` is the greatest of x.

    Two bounds on G skip the tokens that cannot win: its largest value, and -log(w), read from w's exponent.
    """
    best, found = np.float32(-3.0), -1  # G is above -2.9, so the top token scores more
    for first in range(0, size, GROUP):
        highest = maximum(load(x, first), load(x, first + LANES))
        highest = maximum(highest, maximum(load(x, first + 2 * LANES), load(x, first + 3 * LANES)))
        if not any_of((highest - top) * inv_temp + LARGEST > best):
            continue
        start = first
        for bits in _philox(seed, index, first):
            z, w = (load(x, start) - top) * inv_temp, _uniform(bits)
            if any_of(z + fma(to_floats(bits_of(w) >> 23), -LN2, 127 * LN2 + 0.01) > best):
                scores = z + _gumbel(w)
                if any_of(scores > best):
                    best, lane = greatest(scores), 0
                    store(spare, 0, scores)
                    while spare[lane] != best:
                        lane += 1
                    found = start + lane
            start += LANES
    return found


@compiled
def _fill(out: np.ndarray, seed: int, index: int) -> None:
    start = 0
    for first in range(0, len(out), GROUP):
        for bits in _philox(seed, index, first):
            store(data_of(out), start, _gumbel(_uniform(bits)))
            start += LANES


def noise(seed: int, index: int, size: int) -> np.ndarray:
    """G(seed, index, token) for the first `size` tokens."""
    out = np.empty(-(-size // GROUP) * GROUP, np.float32)
    _fill(out, seed, index)
    return out[:size]
