"""How weights, activations and the KV cache lie in device memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reprise_kernels.gpu.device import Gpu
from reprise_kernels.interface import Heads, KVGroup, Limits, Rows
from reprise_kernels.quantized import Kind

DEPTH = 64  # the stretch of k that a matmul takes at a time
PANEL = 32  # outputs whose weights lie together
WIDEST_TILE = 256
WIDEST_QUANTIZED_TILE = 128
BLOCK_SIZE = 16
SLAB = 4096  # outputs reordered at a time, which bounds the scratch memory
SMALLER_MODEL = "Use a smaller model, or a GPU with more free memory."


class Quantization(NamedTuple):
    """The rest of a `Quantized` weight on the device. `quantized_storage.py` gives the order of the elements."""

    kind: Kind
    group: int
    operand: torch.dtype  # to which the codes are widened for the tensor cores
    scales: Tensor
    zeros: Tensor | None
    row_scales: Tensor | None
    order: Tensor | None


class Matrix(NamedTuple):
    """Weights [outputs, inputs], padded with zeros and stored as [panel, k // DEPTH, PANEL, DEPTH].

    A program thus reads each of its panels as one stream. A gated matrix alternates gate and up outputs.
    """

    panels: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    quantization: Quantization | None = None  # with it, the panels are words of packed codes


class Buffer(NamedTuple):
    """Activations. Rows are padded to a multiple of DEPTH, and the padding stays zero: a matmul reads it."""

    values: Tensor
    rows: Rows
    width: int

    @property
    def stride(self) -> int:
        return self.values.stride(0)

    @property
    def padded_width(self) -> int:
        return self.values.shape[1]

    def columns(self, first: int, width: int) -> Buffer:
        """A view for writing some columns. Those to their right count as its padding, so write them later."""
        return Buffer(self.values[:, first:], self.rows, width)


class Pages(NamedTuple):
    """One layer's view of the KV cache."""

    values: Tensor  # [2 (keys, values), KV head, slot, head size]
    heads: Heads
    group: int


class Cache(NamedTuple):
    planes: Tensor  # all its memory as [plane, slot, width]: a slot has the same cells in every group
    layers: list[Pages]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def empty_matrix(gpu: Gpu, dtype: torch.dtype, outputs: int, inputs: int, height: int) -> Matrix:
    """Zeros, with room for `height` outputs."""
    depth = round_up(inputs, DEPTH)
    with gpu.allocating("a weight matrix", 2 * height * depth, SMALLER_MODEL):
        return Matrix(gpu.empty((height, depth), dtype).zero_(), None, outputs, inputs)


def fill_panels(gpu: Gpu, panels: Tensor, parts: Sequence[Tensor], *, alternate: bool = False) -> None:
    """Stack or alternate the parts' rows. Each goes to the device as it is, and is reordered there."""
    outputs, inputs, depth = sum(len(part) for part in parts), parts[0].shape[1], panels.shape[1]
    with gpu.allocating("a weight matrix", 2 * panels.numel(), SMALLER_MODEL):
        start = 0
        for index, part in enumerate(parts):
            rows = slice(index, outputs, len(parts)) if alternate else slice(start, start + len(part))
            for to, source in zip(panels[rows, :inputs].split(SLAB), part.split(SLAB), strict=True):
                to.copy_(source)
            start += len(part)
        for slab in panels.split(SLAB):
            slab.view(-1).copy_(slab.view(-1, PANEL, depth // DEPTH, DEPTH).transpose(1, 2).flatten())


def unpack_panels(panels: Tensor, inputs: int) -> Tensor:
    """The inverse of `fill_panels`, on the host, with the rows that pad the weights."""
    depth = panels.shape[1]
    return panels.cpu().view(-1, depth // DEPTH, PANEL, DEPTH).transpose(1, 2).reshape(-1, depth)[:, :inputs].clone()


def pad_bias(gpu: Gpu, bias: Tensor, height: int) -> Tensor:
    """Along its last dimension."""
    with gpu.allocating("a bias", 4 * bias.numel(), SMALLER_MODEL):
        return torch.nn.functional.pad(bias.to(gpu.device, torch.float32), (0, height - bias.shape[-1]))


def new_buffer(gpu: Gpu, dtype: torch.dtype, limits: Limits, rows: Rows, width: int) -> Buffer:
    shape = (limits.tokens if rows == Rows.TOKENS else limits.outputs, round_up(width, DEPTH))
    remedy = "Lower engine.max_step_tokens or engine.max_sequences."
    with gpu.allocating(f"{shape[0]:,} rows of activations", shape[0] * shape[1] * dtype.itemsize, remedy):
        return Buffer(gpu.empty(shape, dtype).zero_(), rows, width)


def new_cache(gpu: Gpu, dtype: torch.dtype, groups: Sequence[KVGroup], blocks: int) -> Cache:
    """Groups with one size of head lie head by head. With several sizes they lie slot by slot."""
    slots, sizes = blocks * BLOCK_SIZE, {group.heads.size for group in groups}
    row, width = max(group.token_bytes for group in groups) // dtype.itemsize, math.gcd(*sizes)
    with gpu.allocating("a KV cache", slots * row * dtype.itemsize, "Lower engine.kv_cache_gb, or leave it unset."):
        memory = gpu.empty((slots, row), dtype)

    def planes(count: int, size: int) -> Tensor:
        if len(sizes) == 1:
            return memory.view(-1, slots, size)[:count]
        return memory[:, : count * size].unflatten(1, (count, size)).transpose(0, 1)

    layers = []
    for index, (count, heads) in enumerate(groups):
        values = planes(count * 2 * heads.kv, heads.size).unflatten(0, (count, 2, heads.kv))
        layers += [Pages(layer, heads, index) for layer in values]
    return Cache(planes(row // width, width), layers)


def plane_strides(planes: Tensor) -> tuple[int, int]:
    """Of a view [..., plane, slot, width]: from plane to plane in widths, and from slot to slot in elements."""
    return planes.stride(-3) // planes.shape[-1], planes.stride(-2)
