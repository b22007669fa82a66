"""Writing the paged float16 KV cache.

A layer is [blocks, KV heads, page]. With the head's size padded to P, a page is 16 tokens' keys as [P, 16
tokens], so that a vector runs across positions, and then their values as [P / 16, 16 tokens, 16], so that it
runs across the head. Both are panels for `tile.py`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu.halves import store_float16
from reprise_kernels.cpu.program import Count, kernel
from reprise_kernels.cpu.rowwise import inverse_rms, rms_norm
from reprise_kernels.cpu.simd import F32, I64, LANES, U16, Vec, at, lanes, load, prefetch, retyped, store, where

BLOCK = LANES


@inlined
def _page(layer: U16, slot: int, head: int, block_stride: int, padded: int) -> U16:
    return at(layer, slot // BLOCK * block_stride + head * 2 * padded * BLOCK)


@inlined
def _norm_and_rotate(op: Any, x: F32, weight: F32, position: int) -> None:
    """A rotation is two rounded products and their sum for each element."""
    if op.norms:
        rms_norm(x, op.size, weight, op.eps, x)
    pairs, partners = op.pairs, at(x, op.to_partner)
    angles = at(op.rotary, position * 2 * pairs)
    for i in range(0, pairs, LANES):
        inside = lanes() < pairs - i
        cos, sin, first, second = load(angles, i), load(angles, pairs + i), load(x, i), load(partners, i)
        store(x, i, where(inside, first * cos - second * sin, first))
        store(partners, i, where(inside, second * cos + first * sin, load(partners, i)))


@inlined
def _scale(x: F32, width: int, factor: float) -> None:
    for i in range(0, width, LANES):
        store(x, i, where(lanes() < width - i, load(x, i) * factor, load(x, i)))


@inlined
def _to_store(op: Any, x: Vec, count: int) -> Vec:
    """The first `count` lanes, and zeros."""
    if op.infinite_is_nan:
        x = where(x - x == 0.0, x, np.nan)
    return where(lanes() < count, x, 0.0)


class Store(NamedTuple):
    qkv: F32
    stride: int
    layer: U16
    block_stride: int
    kv_group: int
    query_heads: int
    kv_heads: int  # 0 stores nothing
    to_value: int  # from a key
    size: int
    padded: int
    rotary: F32
    pairs: int
    to_partner: int  # from a pair's first element
    norms: int
    query_weight: F32
    key_weight: F32
    norms_values: int
    scales_queries: int
    query_scales: F32
    eps: float
    infinite_is_nan: int  # in the cache. Otherwise it saturates, as a large finite number does.
    grain: int


@kernel(Store)
def rotate_store(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op, step = arguments[0], view[0]
    halves = retyped(scratch, np.uint16)
    rows = step.counts[Count.TOKENS.value]
    slots = at(step.slot_mapping, op.kv_group * rows)
    for row in range(task * op.grain, min((task + 1) * op.grain, rows)):
        following = slots[min(row + 1, rows - 1)]
        if following // BLOCK != slots[row] // BLOCK:  # a key is spread over all the lines of its half page
            for i in range(0, op.padded * BLOCK, 2 * BLOCK):
                for head in range(op.kv_heads):
                    prefetch(_page(op.layer, following, head, op.block_stride, op.padded), i)
        heads, position = at(op.qkv, row * op.stride), step.positions[row]
        for head in range(op.query_heads):
            _norm_and_rotate(op, at(heads, head * op.size), op.query_weight, position)
        if op.scales_queries:
            _scale(heads, op.query_heads * op.size, op.query_scales[position])
        slot = slots[row]
        for head in range(op.kv_heads):
            page = _page(op.layer, slot, head, op.block_stride, op.padded)
            key = at(heads, (op.query_heads + head) * op.size)
            value = at(key, op.to_value)  # it goes first, as it may be the key
            scale = inverse_rms(value, op.size, op.eps) if op.norms_values else np.float32(1)
            for i in range(0, op.padded, LANES):
                part = _to_store(op, load(value, i) * scale, op.size - i)
                store_float16(page, (op.padded + i + slot % BLOCK) * LANES, part)
            _norm_and_rotate(op, key, op.key_weight, position)
            for i in range(0, op.padded, LANES):
                store_float16(halves, 0, _to_store(op, load(key, i), op.size - i))
                for lane in range(LANES):
                    page[(i + lane) * BLOCK + slot % BLOCK] = halves[lane]


class Copy(NamedTuple):
    """The fields of a `storage.Cache`."""

    memory: U16
    groups: I64
    planes: int


@kernel(Copy)
def copy_slots(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    """A task is one plane. A block may pass from one group to another between two copies, so their order counts."""
    op, step = arguments[0], view[0]
    for copy in range(step.counts[Count.COPIES.value]):
        group, old, new = at(op.groups, 5 * step.copies[3 * copy]), step.copies[3 * copy + 1], step.copies[3 * copy + 2]
        layers, kv_heads, padded, layer_stride, block_stride = group[0], group[1], group[2], group[3], group[4]
        for index in range(task, layers, op.planes):
            layer = at(op.memory, index * layer_stride)
            for head in range(kv_heads):
                source = _page(layer, old, head, block_stride, padded)
                target = _page(layer, new, head, block_stride, padded)
                for i in range(padded):
                    target[i * BLOCK + new % BLOCK] = source[i * BLOCK + old % BLOCK]
                    value = (padded + i // LANES * LANES) * BLOCK + i % LANES
                    target[value + new % BLOCK * LANES] = source[value + old % BLOCK * LANES]
