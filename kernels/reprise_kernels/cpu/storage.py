"""The CPU's arrays: packed weights, activations and the KV cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reprise_kernels.cpu.simd import CACHE_LINE, LANES
from reprise_kernels.cpu.tile import PLANE_LINES, PLANES
from reprise_kernels.interface import Heads, KVGroup, Rows

_PAGE = 4096
_ARENA_BYTES = 64 << 20
_PACKED_AT_ONCE = 64  # panels


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """An array that starts on a page and can be read a little past both ends. It takes memory as it is written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _PAGE + 512, np.uint8)
    first = 256 + -(raw.ctypes.data + 256) % _PAGE
    return raw[first : first + size].view(dtype).reshape(shape)


def table(values: np.ndarray) -> np.ndarray:
    """A float32 copy that kernels can read in whole vectors."""
    kept = zeros(values.shape, np.float32)
    kept[:] = values
    return kept


class Activations(NamedTuple):
    """Rows of float32. They are padded with zeros for whole tiles, and to spread them over the cache's sets."""

    data: np.ndarray
    rows: Rows
    width: int

    @property
    def stride(self) -> int:
        return int(self.data.shape[1])


def new_activations(count: int, rows: Rows, width: int) -> Activations:
    """The last run of a product may write up to 31 columns past the width."""
    return Activations(zeros((count, round_up(width, 4 * LANES) + 3 * LANES), np.float32), rows, width)


class Pages(NamedTuple):
    """One layer's view of the KV cache."""

    data: np.ndarray  # [blocks, KV heads, page] uint16, with any stride between blocks
    heads: Heads
    padded: int
    group: int

    @property
    def block_stride(self) -> int:
        return self.data.strides[0] // self.data.itemsize


class Cache(NamedTuple):
    memory: np.ndarray
    layers: list[Pages]
    groups: np.ndarray  # [groups, 5] for each: its layers, KV heads and padded size, and its layer and block strides
    planes: int  # layers of any groups lie apart if their places in their groups differ modulo this


def new_cache(groups: Sequence[KVGroup], blocks: int) -> Cache:
    """Groups of one shape lie layer by layer. Those of several lie block by block, so that a block is one's alone."""
    padded = [round_up(group.heads.size, LANES) for group in groups]
    shapes = [(group.layers, group.heads.kv, 2 * size * LANES) for group, size in zip(groups, padded, strict=True)]
    alike = len({shape[1:] for shape in shapes}) == 1
    memory = zeros((blocks, max(map(math.prod, shapes))), np.uint16)
    layers, described = [], []
    for index, (group, shape) in enumerate(zip(groups, shapes, strict=True)):
        if alike:
            data = memory.reshape(-1, blocks, *shape[1:])[: group.layers]
        else:
            data = memory[:, : math.prod(shape)].reshape(blocks, *shape).swapaxes(0, 1)
        layers += [Pages(layer, group.heads, padded[index], index) for layer in data]
        described.append((*shape[:2], padded[index], *(stride // data.itemsize for stride in data.strides[:2])))
    return Cache(memory, layers, np.array(described, np.int64), max(shapes)[0] if alike else 1)


class Arena:
    """Lays matrices one after another in large arrays, which numpy gives huge pages."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """Zeros, from the start of a cache line."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = zeros((max(size, _ARENA_BYTES),), np.uint8)
        taken, self._free = self._free[:size], self._free[round_up(size, CACHE_LINE) :]
        return taken.view(dtype).reshape(shape)

    def panels(self, count: int, columns: int) -> np.ndarray:
        """For 16-bit weights: [planes, panels, strips, lines, 16]."""
        return self.take((PLANES, count, -(-columns // LANES), PLANE_LINES, LANES), np.uint16)


def pack(parts: Sequence[Tensor], panels: np.ndarray) -> None:
    """Write weights [N, K], stacked along N, into panels, a few at a time so as not to hold another copy."""
    weight = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    bits = weight.contiguous().view(torch.uint16).numpy()
    order = _lane_order(weight.dtype)
    for first in range(0, -(-len(bits) // LANES), _PACKED_AT_ONCE):
        rows = bits[first * LANES : (first + _PACKED_AT_ONCE) * LANES]
        if any(size % LANES for size in rows.shape):
            rows = np.pad(rows, [(0, -size % LANES) for size in rows.shape])
        lines = rows.reshape(len(rows) // LANES, LANES, -1, PLANES, PLANE_LINES)[:, order].transpose(3, 0, 2, 4, 1)
        panels[:, first : first + len(rows) // LANES] = lines


def unpack(panels: np.ndarray, dtype: torch.dtype) -> Tensor:
    """The inverse of `pack`, with the padding."""
    rows = panels.transpose(1, 4, 2, 0, 3)[:, _lane_order(dtype).argsort()]
    return torch.from_numpy(np.ascontiguousarray(rows)).view(dtype).view(panels.shape[1] * LANES, -1)


def _lane_order(dtype: torch.dtype) -> np.ndarray:
    """Which of a panel's outputs each lane has."""
    return np.arange(LANES).reshape(2, -1).T.ravel() if dtype == torch.bfloat16 else np.arange(LANES)
