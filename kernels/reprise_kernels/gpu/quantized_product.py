"""Inside a kernel: packed weights widened in registers, and a tile's product with them."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from reprise_kernels.gpu import quantized_storage
from reprise_kernels.gpu.storage import Matrix

CHUNK = tl.constexpr(quantized_storage.CHUNK)
SHIFT_WORDS = tl.constexpr(len(quantized_storage.ZERO_SHIFTS))
_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def weight_arguments(matrix: Matrix) -> dict[str, Any]:
    """What a kernel needs beside the panels. All is None for a 16-bit matrix."""
    stored = matrix.quantization
    return {
        "scales": stored and stored.scales.view(-1).view(torch.int32),
        "zeros": stored and stored.zeros,
        "row_scales": stored and stored.row_scales,
        "KIND": stored and stored.kind,
        "BITS": stored and quantized_storage.BITS[stored.kind],
        "GROUP": stored and stored.group,
        "SCALE": stored and _DTYPES[stored.scales.dtype],
        "OPERAND": stored and _DTYPES[stored.operand],
    }


@triton.jit
def load_scales(words: tl.tensor, start: tl.tensor, place: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """The scales at `start + place`, as float32. `start` is a multiple of a panel."""
    if SCALE.is_fp32():
        bits = tl.load(words + start + place)
    else:
        bits = (tl.load(words + start // 2 + place // 2) >> (place % 2 * 16)).to(tl.int16)
    return bits.to(SCALE, bitcast=True).to(tl.float32)


@triton.jit
def zero_shifts(words: tl.tensor, place: tl.tensor) -> tl.tensor:
    """What moves each zero point to the top of its word.

    It is looked up, as Triton widens weights in place only if all that goes into them is loaded or constant.
    Otherwise they take a detour through shared memory.
    """
    return tl.load(words + place % 4)


@triton.jit
def load_zeros(words: tl.tensor, start: tl.tensor, place: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Likewise the zero points, as int32. `shift` is from `zero_shifts`."""
    return tl.load(words + SHIFT_WORDS + start // 4 + place // 4) << shift >> 24


@triton.jit
def widen(words: tl.tensor, field: tl.tensor, zero: tl.tensor, KIND: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """One field of words [N, CHUNK // 2], less any `zero` [N, 1], as float16 [N, CHUNK]. Nothing here rounds.

    The bits are moved into place for both halves of a word at once. A GPU's own conversions are slower, and before
    sm_89 it has none for fp8.
    """
    if KIND == "fp8":
        top = words << (8 - 8 * field)
        size = (top >> 1) & 0x3F803F80
        not_a_number = (size + 0x00800080) & 0x40004000  # only a size of all ones carries into the exponent's top
        pairs = (top & -0x7FFF8000) | size | not_a_number
    elif KIND == "fp4":
        top = words << (12 - 4 * field)
        pairs = (top & -0x7FFF8000) | ((top >> 3) & 0x0E000E00)
    else:
        pairs = ((words >> (BITS * field)) & ((2**BITS - 1) * 0x10001)) | 0x64006400  # 1024 + the unsigned code
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(words.shape[0], CHUNK)
    values = halves.to(tl.float16, bitcast=True)
    if KIND == "fp8":
        values *= 2.0**8  # for the biases of the two exponents
    elif KIND == "fp4":
        values *= 2.0**15  # likewise, and twice that for integers
    elif zero is None:
        values -= 1024.0 + 2 ** (BITS - 1)
    else:
        values -= (zero + (0x6400 + 2 ** (BITS - 1))).to(tl.int16).to(tl.float16, bitcast=True)
    return values


@triton.jit
def quantized_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    panels: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    tile: tl.tensor,
    depth: tl.tensor,
    x_height: tl.tensor,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND: tl.constexpr,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """These rows of x times the transpose of the matrix's `tile`-th WIDTH outputs, as [HEIGHT, WIDTH].

    Each group is summed from zero, and the groups are folded in ascending order: total = fma(sum, scale, total).
    Under `exact-1`, x holds integers, and the scale includes theirs from `x_scales` [groups, x_height].
    The weights are the dot's left operand, the one that sm_90 takes from registers.
    """
    # Given a chain of dots, Triton hands each warp its own outputs, so no two warps widen the same weights.
    STEP: tl.constexpr = CHUNK if GROUP == CHUNK else 2 * CHUNK
    FIELDS: tl.constexpr = 16 // BITS
    output, k, groups = tl.arange(0, WIDTH), tl.arange(0, STEP), depth // GROUP
    first, panel, within = tile.to(tl.int64) * WIDTH, output // PANEL * PANEL, output % PANEL
    panels += first * (depth // 32 * BITS)
    words = (panel * (depth // 32 * BITS) + within * (CHUNK // 2))[:, None] + tl.arange(0, CHUNK // 2)[None, :]
    place, inputs = panel * groups + within, x_rows[None, :] * depth + k[:, None]
    if row_scales is not None:
        row_scale = tl.load(row_scales + first + output)
    if zeros is not None:
        shift = zero_shifts(zeros, place[:, None])
    total = tl.zeros((WIDTH, HEIGHT), tl.float32)
    # Only a loop that names its stages has its scales loaded ahead too.
    for stretch in tl.range(depth // DEPTH, num_stages=STAGES, loop_unroll_factor=UNROLL):
        own = panels + stretch * (PANEL * DEPTH * BITS // 32) + words
        for part in tl.static_range(DEPTH // GROUP):
            group = stretch * (DEPTH // GROUP) + part
            start = first * groups + group * PANEL
            zero = None if zeros is None else load_zeros(zeros, start, place[:, None], shift)
            sums = tl.zeros((WIDTH, HEIGHT), tl.float32)
            for offset in tl.static_range(part * GROUP, (part + 1) * GROUP, STEP):
                codes = tl.load(own + offset // (CHUNK * FIELDS) * (PANEL * CHUNK // 2))
                weight = widen(codes, offset // CHUNK % FIELDS, zero, KIND, BITS)
                if STEP > CHUNK:
                    second = widen(codes, offset // CHUNK % FIELDS + 1, zero, KIND, BITS)
                    weight = tl.join(weight, second).permute(0, 2, 1).reshape(WIDTH, STEP)
                if OPERAND.is_bf16():
                    weight = weight.to(tl.float32).to(OPERAND)
                values = tl.load(x + (stretch * DEPTH + offset) + inputs, mask=live[None, :], other=0.0)
                sums = tl.dot(weight, values.to(OPERAND), sums)
            scale = load_scales(scales, start, place, SCALE)
            if row_scales is not None:
                scale *= row_scale
            scale = scale[:, None]
            if x_scales is not None:
                scale *= tl.load(x_scales + group * x_height + x_rows, mask=live, other=0.0)[None, :]
            total = tl.fma(sums, scale, total)
    return tl.trans(total)
