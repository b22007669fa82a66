"""How quantised weights lie in device memory, where they stay packed.

All is in 32-bit words, the least that a GPU copies asynchronously, and by panels of PANEL outputs:

    codes             [panel, k // (CHUNK * fields), PANEL, CHUNK // 2]
    scales and zeros  [panel, group, PANEL], with as many outputs in a word as fit

A chunk is the 16 values of k that one tensor-core instruction takes. The halves of a word belong to two neighbouring
values of k, and each half has 2 or 4 fields, for successive chunks. So a shift and a mask give a register of two
operands, in the thread that needs it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.storage import DEPTH, PANEL, SLAB, SMALLER_MODEL, Matrix, Quantization, round_up
from reprise_kernels.quantized import Kind, Quantized, nibbles, stacked

CHUNK = 16
ZERO_SHIFTS = (24, 16, 8, 0)  # words that come before the zeros: the shift that takes each byte to a word's top
BITS: dict[Kind, int] = {"int8": 8, "int4": 4, "fp4": 4, "fp8": 8}


def empty_matrix(gpu: Gpu, operand: torch.dtype, like: Quantized, outputs: int, height: int) -> Matrix:
    """Zeros, with room for `height` outputs that are stored as `like` is."""
    inputs = like.shape[1]
    depth = round_up(inputs, DEPTH)
    groups, row_words = depth // like.group, depth * BITS[like.kind] // 32

    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return gpu.empty(shape, dtype).zero_()

    with gpu.allocating("a weight matrix", height * (4 * row_words + groups * like.scales.itemsize), SMALLER_MODEL):
        zero_words = None
        if like.zeros is not None:
            zero_words = zeros((len(ZERO_SHIFTS) + height * groups // 4,), torch.int32)
            zero_words[: len(ZERO_SHIFTS)].copy_(torch.tensor(ZERO_SHIFTS))
        quantization = Quantization(
            kind=like.kind,
            group=like.group,
            operand=operand,
            scales=zeros((height, groups), like.scales.dtype),
            zeros=zero_words,
            row_scales=None if like.row_scales is None else zeros((height,), torch.float32),
            order=None if like.order is None else zeros((inputs,), torch.int32).copy_(like.order),
        )
        return Matrix(zeros((height, row_words), torch.int32), None, outputs, inputs, quantization)


def _unsigned(kind: Kind, codes: Tensor) -> Tensor:
    """The bits that are stored, as uint8. Integers are offset by half their range."""
    if kind == "fp4":
        return nibbles(kind, codes)
    if kind == "int4":
        return nibbles(kind, codes) ^ 8
    return codes.view(torch.uint8) ^ 128 if kind == "int8" else codes.view(torch.uint8)


def _padded(values: Tensor, columns: int) -> Tensor:
    return functional.pad(values, (0, columns - values.shape[1], 0, -len(values) % PANEL))


def _words(kind: Kind, codes: Tensor) -> Tensor:
    depth, fields = round_up(codes.shape[1], DEPTH), 16 // BITS[kind]
    bits = _padded(_unsigned(kind, codes), depth).reshape(-1, PANEL, depth // (CHUNK * fields), fields, CHUNK)
    if fields == 4:
        bits = bits[:, :, :, 0::2] | (bits[:, :, :, 1::2] << 4)
    return bits.permute(0, 2, 1, 4, 3).flatten().view(torch.int32)


def _by_panel(values: Tensor, groups: int) -> Tensor:
    return _padded(values, groups).reshape(-1, PANEL, groups).transpose(1, 2).flatten()


def fill(gpu: Gpu, matrix: Matrix, first: int, parts: Sequence[Quantized], *, alternate: bool = False) -> None:
    """Stack or alternate the parts' rows from output `first` on. They are packed on the device, a slab at a time."""
    weight, stored = stacked(parts), matrix.quantization
    assert stored is not None
    if alternate:
        weight = weight[torch.arange(len(weight)).view(len(parts), -1).T.flatten()]
    groups = stored.scales.shape[1]

    def put(target: Tensor, row: int, values: Tensor) -> None:
        target[row:].view(-1)[: len(values)].copy_(values)

    with gpu.allocating("a weight matrix", 4 * matrix.panels.numel(), SMALLER_MODEL):
        for start in range(0, len(weight), SLAB):
            slab, row = weight[start : start + SLAB], first + start
            put(matrix.panels, row, _words(slab.kind, slab.codes.view(torch.int8).to(gpu.device)))
            put(stored.scales, row, _by_panel(slab.scales.to(gpu.device), groups))
            if stored.zeros is not None and slab.zeros is not None:
                zeros = stored.zeros[len(ZERO_SHIFTS) :].view(torch.int8).view(-1, groups)
                put(zeros, row, _by_panel(slab.zeros.to(gpu.device), groups))
            if stored.row_scales is not None and slab.row_scales is not None:
                put(stored.row_scales, row, slab.row_scales)


def unpack(matrix: Matrix, rows: slice) -> Quantized:
    """Whole panels, on the host. Only of the form that `as_integers` rounds to, since no other is ever overwritten."""
    stored = matrix.quantization
    assert stored is not None
    assert (stored.kind, stored.zeros, stored.row_scales, stored.order) == ("int8", None, None, None)
    depth, groups, fields = round_up(matrix.inputs, DEPTH), stored.scales.shape[1], 16 // BITS["int8"]
    bits = matrix.panels[rows].cpu().view(torch.uint8).view(-1, depth // (CHUNK * fields), PANEL, CHUNK, fields)
    codes = (bits.permute(0, 2, 1, 4, 3).reshape(-1, depth) ^ 128).view(torch.int8)
    scales = stored.scales[rows].cpu().view(-1, groups, PANEL).transpose(1, 2).reshape(-1, groups).clone()
    return Quantized("int8", codes[:, : matrix.inputs], stored.group, scales)
