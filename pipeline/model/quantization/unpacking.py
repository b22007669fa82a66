"""From packed codes and a scale for each block to `Quantized`. Words are little-endian, as in safetensors."""

from __future__ import annotations

import torch
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.quantization.scheme import Scheme
from reprise_kernels.quantized import FP4_INTEGERS, Quantized

_TWICE_E2M1 = torch.tensor(FP4_INTEGERS, dtype=torch.int8)


def _nibbles(packed: Tensor) -> Tensor:
    """Of each row's bytes, the low one first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)


def integers(words: Tensor, bits: int, count: int) -> Tensor:
    """[rows, count] int8, from rows of int32. Their fields, the lowest first, are offset by half their range."""
    packed = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    fields = packed if bits == 8 else _nibbles(packed)
    return (fields[:, :count] - 2 ** (bits - 1)).view(torch.int8)


def fp4(packed: Tensor, scales: Tensor, scheme: Scheme, global_scale: Tensor | None = None) -> Quantized:
    """From rows of bytes. NVFP4 has E4M3 scales and divides by a global one; MXFP4's are bytes that hold an exponent.

    The codes are twice their values, so the scales are halved. bfloat16 holds either kind exactly.
    """
    codes = _TWICE_E2M1.numpy()[_nibbles(packed).numpy()]  # torch would widen the indices to 32 bits
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    halves = (scales.float() / 2).bfloat16()
    row_scales = None
    if global_scale is not None:
        row_scales = (torch.ones(1) / global_scale.float().reshape(1)).repeat(len(codes))
    return Quantized("fp4", torch.from_numpy(codes), scheme.group, halves, row_scales=row_scales)


def regrouped(
    codes: Tensor, scales: Tensor, scheme: Scheme, zeros: Tensor | None = None, g_idx: Tensor | None = None
) -> Quantized:
    """With each block's scale and zero point repeated for the rows and the device's groups that lie within it."""
    rows, columns = codes.shape
    block_of_row = torch.arange(rows) // (scheme.height or rows)
    block_of_column = torch.arange(columns) // (scheme.width or columns)

    def of_groups(of_blocks: Tensor) -> Tensor:
        grid = of_blocks.reshape(scheme.blocks(rows, columns))
        return grid[:, block_of_column[:: scheme.group]][block_of_row]

    order = None if g_idx is None else _order(g_idx, block_of_column)
    if order is not None:
        codes = codes[:, order]
    if scales.itemsize == 1:
        scales = scales.float().bfloat16()
    zeros = None if zeros is None else of_groups(zeros)
    return Quantized(scheme.kind, codes.contiguous(), scheme.group, of_groups(scales), zeros, order=order)


def _order(g_idx: Tensor, block_of_column: Tensor) -> Tensor | None:
    """The columns, sorted by their block; None if they are so already."""
    blocks, order = g_idx.long().sort(stable=True)
    if not torch.equal(blocks, block_of_column):
        raise UsageError(
            "its g_idx does not give each group its full number of columns. "
            "The files are damaged, or config.json has another group_size."
        )
    return None if torch.equal(blocks, g_idx.long()) else order.int()
