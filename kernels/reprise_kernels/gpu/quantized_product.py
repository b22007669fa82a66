"""Inside a kernel: packed weights widened in registers, and a tile's product with them."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from reprise_kernels.gpu import quantized_storage
from reprise_kernels.gpu.storage import Matrix

CHUNK = tl.constexpr(quantized_storage.CHUNK)
_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def weight_arguments(matrix: Matrix) -> dict[str, Any]:
    """What a kernel needs beside the panels. All is None for a 16-bit matrix."""
    stored = matrix.quantization
    return {
        "scales": stored and stored.scales.view(-1).view(torch.int32),
        "zeros": None if stored is None or stored.zeros is None else stored.zeros.view(-1).view(torch.int32),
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
    if tl.float32 == SCALE:
        bits = tl.load(words + start + place)
    else:
        bits = (tl.load(words + start // 2 + place // 2) >> (place % 2 * 16)).to(tl.int16)
    return bits.to(SCALE, bitcast=True).to(tl.float32)


@triton.jit
def load_zeros(words: tl.tensor, start: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Likewise the zero points, as float16."""
    return (tl.load(words + start // 4 + place // 4) << (24 - place % 4 * 8) >> 24).to(tl.float16)


@triton.jit
def widen(words: tl.tensor, field: tl.tensor, zero: tl.tensor, KIND: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """One field of words [N, CHUNK // 2], less any `zero` [N], as float16 [N, CHUNK]. Nothing here rounds.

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
        values -= (zero + (1024.0 + 2 ** (BITS - 1)))[:, None]
    return values


@triton.jit
def _chunks(
    words: tl.tensor,
    zero: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    PANEL: tl.constexpr,
) -> tl.tensor:
    """Some chunks of the stretch that starts at `words`, side by side. The compiler merges loads of the same words."""
    FIELDS: tl.constexpr = 16 // BITS
    if COUNT == 1:
        values = widen(tl.load(words + FIRST // FIELDS * (PANEL * CHUNK // 2)), FIRST % FIELDS, zero, KIND, BITS)
    else:
        left = _chunks(words, zero, FIRST, COUNT // 2, KIND, BITS, PANEL)
        right = _chunks(words, zero, FIRST + COUNT // 2, COUNT // 2, KIND, BITS, PANEL)
        values = tl.join(left, right).permute(0, 2, 1).reshape(words.shape[0], COUNT * CHUNK)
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
) -> tl.tensor:
    """These rows of x times the transpose of the matrix's `tile`-th WIDTH outputs, as [HEIGHT, WIDTH].

    Each group is summed from zero, and the groups are folded in ascending order: total = fma(sum, scale, total).
    Under `exact-1`, x holds integers, and the scale includes theirs from `x_scales` [groups, x_height].
    The weights are the dot's left operand, the one that sm_90 takes from registers.
    """
    output, k, groups = tl.arange(0, WIDTH), tl.arange(0, GROUP), depth // GROUP
    first, panel, within = tile.to(tl.int64) * WIDTH, output // PANEL * PANEL, output % PANEL
    panels += first * (depth // 32 * BITS)
    words = (panel * (depth // 32 * BITS) + within * (CHUNK // 2))[:, None] + tl.arange(0, CHUNK // 2)[None, :]
    place, inputs = panel * groups + within, x_rows[None, :] * depth + k[:, None]
    if row_scales is not None:
        row_scale = tl.load(row_scales + first + output)
    total = tl.zeros((WIDTH, HEIGHT), tl.float32)
    # Only a loop that names its stages has its scales loaded ahead too.
    for stretch in tl.range(depth // DEPTH, num_stages=STAGES):
        own = panels + stretch * (PANEL * DEPTH * BITS // 32) + words
        for part in tl.static_range(DEPTH // GROUP):
            group = stretch * (DEPTH // GROUP) + part
            start = first * groups + group * PANEL
            zero = None if zeros is None else load_zeros(zeros, start, place)
            weight = _chunks(own, zero, part * GROUP // CHUNK, GROUP // CHUNK, KIND, BITS, PANEL)
            if OPERAND != tl.float16:
                weight = weight.to(tl.float32).to(OPERAND)
            sums = tl.dot(weight, tl.load(x + group * GROUP + inputs, mask=live[None, :], other=0.0).to(OPERAND))
            scale = load_scales(scales, start, place, SCALE)
            if row_scales is not None:
                scale *= row_scale
            scale = scale[:, None]
            if x_scales is not None:
                scale *= tl.load(x_scales + group * x_height + x_rows, mask=live, other=0.0)[None, :]
            total = tl.fma(sums, scale, total)
    return tl.trans(total)
