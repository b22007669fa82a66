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
from reprise_kernels.cpu.rowwise import rms_norm
from reprise_kernels.cpu.simd import F32, LANES, U16, at, lanes, load, prefetch, retyped, store, where

BLOCK = LANES


@inlined
def _page(layer: U16, slot: int, head: int, kv_heads: int, padded: int) -> U16:
    return at(layer, (slot // BLOCK * kv_heads + head) * 2 * padded * BLOCK)


@inlined
def _rotate(x: F32, angles: F32, pairs: int) -> None:
    """Two rounded products and their sum for each element."""
    for i in range(0, pairs, LANES):
        inside = lanes() < pairs - i
        cos, sin, first, second = load(angles, i), load(angles, pairs + i), load(x, i), load(x, pairs + i)
        store(x, i, where(inside, first * cos - second * sin, first))
        store(x, pairs + i, where(inside, second * cos + first * sin, load(x, pairs + i)))


class Store(NamedTuple):
    qkv: F32
    stride: int
    layer: U16
    query_heads: int
    kv_heads: int
    size: int
    padded: int
    rotary: F32
    pairs: int
    norms: int
    query_weight: F32
    key_weight: F32
    eps: float
    grain: int


@kernel(Store)
def rotate_store(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op, step = arguments[0], view[0]
    halves = retyped(scratch, np.uint16)
    rows = step.counts[Count.TOKENS.value]
    for row in range(task * op.grain, min((task + 1) * op.grain, rows)):
        following = step.slot_mapping[min(row + 1, rows - 1)]
        if following // BLOCK != step.slot_mapping[row] // BLOCK:  # a key is spread over all the lines of its half page
            for i in range(0, op.padded * BLOCK, 2 * BLOCK):
                for head in range(op.kv_heads):
                    prefetch(_page(op.layer, following, head, op.kv_heads, op.padded), i)
        heads = at(op.qkv, row * op.stride)
        for head in range(op.query_heads + op.kv_heads):
            x = at(heads, head * op.size)
            if op.norms:
                rms_norm(x, op.size, op.query_weight if head < op.query_heads else op.key_weight, op.eps, x)
            _rotate(x, at(op.rotary, step.positions[row] * 2 * op.pairs), op.pairs)
        slot = step.slot_mapping[row]
        for head in range(op.kv_heads):
            page = _page(op.layer, slot, head, op.kv_heads, op.padded)
            key = at(heads, (op.query_heads + head) * op.size)
            value = at(key, op.kv_heads * op.size)
            for i in range(0, op.padded, LANES):
                inside = lanes() < op.size - i
                store_float16(halves, 0, where(inside, load(key, i), 0.0))
                for lane in range(LANES):
                    page[(i + lane) * BLOCK + slot % BLOCK] = halves[lane]
                store_float16(page, (op.padded + i + slot % BLOCK) * LANES, where(inside, load(value, i), 0.0))


class Copy(NamedTuple):
    cache: U16
    layer_stride: int
    kv_heads: int
    padded: int


@kernel(Copy)
def copy_slots(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    """A task is one layer."""
    op, step = arguments[0], view[0]
    layer = at(op.cache, task * op.layer_stride)
    for copy in range(step.counts[Count.COPIES.value]):
        old, new = step.copies[2 * copy], step.copies[2 * copy + 1]
        for head in range(op.kv_heads):
            source = _page(layer, old, head, op.kv_heads, op.padded)
            target = _page(layer, new, head, op.kv_heads, op.padded)
            for i in range(op.padded):
                target[i * BLOCK + new % BLOCK] = source[i * BLOCK + old % BLOCK]
                value = (op.padded + i // LANES * LANES) * BLOCK + i % LANES
                target[value + new % BLOCK * LANES] = source[value + old % BLOCK * LANES]
