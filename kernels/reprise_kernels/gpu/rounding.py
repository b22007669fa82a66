"""Under `exact-1`, the rounding of activations to integers before a product, as `quantized.round_groups` does it."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels import quantized
from reprise_kernels.gpu.arithmetic import ROUNDER
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.storage import DEPTH, Buffer, Matrix, power_of_two, round_up

_CELLS = 2048  # that a program rounds
_WIDEST_SPAN = 256
_LARGEST = tl.constexpr(float(quantized.LARGEST_ACTIVATION))
_SMALLEST_SCALE = tl.constexpr(quantized.SMALLEST_SCALE)


class Rounded(NamedTuple):
    integers: Tensor  # [rows, depth] float16, in the order of the weight's columns
    scales: Tensor  # [groups, rows] float32


class Rounder:
    """Products run in turn, so those of one depth and group share their scratch. Graphs hold its address."""

    def __init__(self, gpu: Gpu, rows: int) -> None:
        self._gpu, self._rows = gpu, round_up(rows, 16)
        self._scratch: dict[tuple[int, int], Rounded] = {}

    def reserve(self, matrix: Matrix) -> None:
        """Called as the matrix is packed, so before the KV cache takes the free memory."""
        assert matrix.quantization is not None
        gpu, rows, depth, group = self._gpu, self._rows, round_up(matrix.inputs, DEPTH), matrix.quantization.group
        if (depth, group) not in self._scratch:
            with gpu.allocating(f"{rows:,} rounded rows", 2 * rows * depth, "Lower engine.max_step_tokens."):
                integers = gpu.empty((rows, depth), torch.float16)
                self._scratch[depth, group] = Rounded(integers, gpu.empty((depth // group, rows), torch.float32))

    def __call__(self, count: Tensor, rows: int, x: Buffer, matrix: Matrix, repeats: int = 1) -> Rounded:
        """Round `repeats` times `count` rows for this matrix. `count` points at a number that is at most `rows`."""
        assert matrix.quantization is not None
        rounded = self._scratch[x.stride, matrix.quantization.group]
        span = min(power_of_two(x.stride), _WIDEST_SPAN)
        height = _CELLS // span
        self._gpu.launch(
            round_kernel,
            (-(-rows * repeats // height) * -(-x.stride // span),),
            *(count, x.values, matrix.quantization.order, *rounded, x.width, x.stride, self._rows),
            REPEATS=repeats,
            GROUP=matrix.quantization.group,
            HEIGHT=height,
            SPAN=span,
            num_warps=4,
        )
        return rounded


@triton.jit
def round_kernel(
    count: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    integers: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    x_height: tl.tensor,
    REPEATS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    rows, across = tl.load(count) * REPEATS, tl.cdiv(depth, SPAN)
    top = tl.program_id(0) // across * HEIGHT
    if top >= rows:
        return
    row = (top + tl.arange(0, HEIGHT)).to(tl.int64)[:, None, None]
    group = (tl.program_id(0) % across * (SPAN // GROUP) + tl.arange(0, SPAN // GROUP))[None, :, None]
    column, live = group * GROUP + tl.arange(0, GROUP)[None, None, :], row < rows
    source = column if order is None else tl.load(order + column, mask=column < width, other=0)
    values = tl.load(x + row * depth + source, mask=live & (column < width), other=0.0).to(tl.float32)

    # As integers, sizes keep their order and NaN is the largest. A maximum of floats would drop it.
    sizes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    scale = tl.div_rn(tl.max(sizes, axis=2, keep_dims=True).to(tl.float32, bitcast=True), _LARGEST)
    scale = tl.where(scale < _SMALLEST_SCALE, 0.0, tl.where(scale < float("inf"), scale, float("nan")))
    whole = tl.where(scale > 0, (values * tl.div_rn(1.0, scale) + ROUNDER) - ROUNDER, 0.0)
    tl.store(integers + row * depth + column, whole.to(tl.float16), mask=live & (column < depth))
    tl.store(scales + group * x_height + row, scale, mask=live & (group < depth // GROUP))
