"""The lookup of tokens' rows in a matrix that is packed for products, so that it may serve as the head too."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.quantized_product import CHUNK, load_scales, load_zeros, weight_arguments, widen, zero_shifts
from reprise_kernels.gpu.storage import DEPTH, PANEL, Buffer, Matrix

_CHUNKS = 128  # that a program looks up


@triton.jit
def embed_kernel(
    step: tl.tensor,
    panels: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND: tl.constexpr,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """A quantised element is ((code - zero) * (scale * row_scale)) * factor. Rows past the step's read token 0."""
    index = tl.program_id(0).to(tl.int64) * CHUNKS + tl.arange(0, CHUNKS)
    row, chunk = index // (STRIDE // CHUNK), (index % (STRIDE // CHUNK)).to(tl.int32)
    live, column = row < r.header(step, r.TOKENS), chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    token = tl.load(step + r.HEADER + r.TOKEN + row * r.TOKEN_WORDS, mask=live, other=0)
    panel, within = (token // PANEL * PANEL).to(tl.int64), token % PANEL
    if KIND is None:
        first = (panel * STRIDE + within * DEPTH)[:, None]
        values = tl.load(panels + first + (column // DEPTH * (PANEL * DEPTH) + column % DEPTH)).to(tl.float32)
    else:
        FIELDS: tl.constexpr = 16 // BITS
        first = panel * (STRIDE * BITS // 32) + (chunk // FIELDS * PANEL + within) * (CHUNK // 2)
        words = tl.load(panels + first[:, None] + tl.arange(0, CHUNK // 2)[None, :])
        start = panel * (STRIDE // GROUP) + chunk * CHUNK // GROUP * PANEL
        zero = None if zeros is None else load_zeros(zeros, start, within, zero_shifts(zeros, within))[:, None]
        scale = load_scales(scales, start, within, SCALE)
        if row_scales is not None:
            scale *= tl.load(row_scales + token)
        values = widen(words, (chunk % FIELDS)[:, None], zero, KIND, BITS).to(tl.float32) * scale[:, None]
    tl.store(out + row[:, None] * STRIDE + column, values * factor, mask=live[:, None] & (column < WIDTH))


def embed(gpu: Gpu, step: Tensor, rows: int, matrix: Matrix, scale: float, out: Buffer) -> None:
    gpu.launch(
        embed_kernel,
        (-(-rows * out.stride // (CHUNK.value * _CHUNKS)),),
        *(step, matrix.panels, out.values, float(scale)),
        **weight_arguments(matrix),
        DEPTH=DEPTH,
        PANEL=PANEL,
        WIDTH=out.width,
        STRIDE=out.stride,
        CHUNKS=_CHUNKS,
        num_warps=4,
    )
