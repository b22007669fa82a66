"""The kernels that write the KV cache."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.rowwise import inverse_rms
from reprise_kernels.gpu.storage import Buffer, Cache, power_of_two


@triton.jit
def _gains(norms: tl.tuple, is_key: tl.tensor, element: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(is_key, tl.load(norms[1] + element, mask=inside), tl.load(norms[0] + element, mask=inside))


@triton.jit
def _put(
    x: tl.tensor, pointers: tl.tuple, is_key: tl.tensor, element: tl.tensor, cells: tl.tensor, TO_VALUE: tl.constexpr
) -> None:
    """Write part of each head: a query in place, or a key and its value into the cache."""
    source, keys, values = pointers
    tl.store(source + element, x, mask=cells & ~is_key)
    value = tl.load(source + TO_VALUE + element, mask=cells & is_key, other=0.0)
    value = value.to(values.dtype.element_ty).to(tl.float32)
    # Attention weighs a later token's value by zero, which would not hide a NaN from earlier tokens. A key's is
    # selected away, so the key carries it: to exactly the tokens that attend to this one.
    finite = tl.abs(value) < float("inf")
    tl.store(keys + element, tl.where(finite, x, value - value), mask=cells & is_key)
    tl.store(values + element, tl.where(finite, value, 0.0), mask=cells & is_key)


@triton.jit
def rotate_store_kernel(
    step: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotary: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    slots: tl.tensor,
    STRIDE: tl.constexpr,
    QUERY: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
    REST_SPAN: tl.constexpr,
) -> None:
    """A program takes HEIGHT of the step's query and key heads. Each is a low half, a high half and a rest."""
    index = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    row, head = index // (QUERY + KV), index % (QUERY + KV)
    live, is_key = row < r.header(step, r.TOKENS), head >= QUERY
    record = step + r.HEADER + row * r.TOKEN_WORDS
    source = qkv + row.to(tl.int64) * STRIDE + head * SIZE
    target = ((head - QUERY).to(tl.int64) * slots + tl.load(record + r.SLOT, mask=live, other=0)) * SIZE
    pointers = (source, keys + target, values + target)

    pair, extra = tl.arange(0, SPAN)[None, :], 2 * PAIRS + tl.arange(0, REST_SPAN)[None, :]
    paired, unpaired = live & (pair < PAIRS), live & (extra < SIZE)
    low = tl.load(source + pair, mask=paired, other=0.0).to(tl.float32)
    high = tl.load(source + PAIRS + pair, mask=paired, other=0.0).to(tl.float32)
    if 2 * PAIRS < SIZE:
        rest = tl.load(source + extra, mask=unpaired, other=0.0).to(tl.float32)
    if query_norm is not None:
        norms = (query_norm, key_norm)
        squares = low * low + high * high
        if 2 * PAIRS < SIZE:
            squares += tl.where(pair == 0, tl.sum(rest * rest, axis=1)[:, None], 0.0)
        scale = inverse_rms(squares, eps, SIZE)
        low = low * scale * _gains(norms, is_key, pair, pair < PAIRS)
        high = high * scale * _gains(norms, is_key, PAIRS + pair, pair < PAIRS)
        if 2 * PAIRS < SIZE:
            rest = rest * scale * _gains(norms, is_key, extra, extra < SIZE)
    if rotary is not None:
        angles = rotary + tl.load(record + r.POSITION, mask=live, other=0).to(tl.int64) * (2 * PAIRS) + pair
        cos, sin = tl.load(angles, mask=paired), tl.load(angles + PAIRS, mask=paired)
        low, high = low * cos - high * sin, high * cos + low * sin
    # In a small tile several threads load each cell, and all must have done so before one overwrites it.
    tl.debug_barrier()
    _put(low, pointers, is_key, pair, paired, KV * SIZE)
    _put(high, pointers, is_key, PAIRS + pair, paired, KV * SIZE)
    if 2 * PAIRS < SIZE:
        _put(rest, pointers, is_key, extra, unpaired, KV * SIZE)


@triton.jit
def copy_slots_kernel(
    step: tl.tensor, cache: tl.tensor, slots: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """A program takes the keys or the values of one head in one layer through the groups of copies, in order."""
    plane = cache + tl.program_id(0).to(tl.int64) * slots * SIZE + tl.arange(0, SPAN)[None, :]
    for group in range(r.header(step, r.COPY_GROUPS)):
        pairs = step + r.header(step, r.COPIES_AT) + 2 * (tl.arange(0, r.COPY_GROUP) + group * r.COPY_GROUP)[:, None]
        source, target = tl.load(pairs).to(tl.int64), tl.load(pairs + 1).to(tl.int64)
        cells = (source >= 0) & (tl.arange(0, SPAN) < SIZE)[None, :]
        moved = tl.load(plane + source * SIZE, mask=cells)
        tl.debug_barrier()
        tl.store(plane + target * SIZE, moved, mask=cells)
        tl.debug_barrier()


def rotate_store(
    gpu: Gpu,
    step: Tensor,
    rows: int,
    qkv: Buffer,
    cache: Cache,
    layer: int,
    rotary: Tensor | None,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
) -> None:
    heads = cache.heads
    pairs = heads.size // 2 if rotary is None else rotary.shape[2]
    height = min(2048 // power_of_two(heads.size), 128)
    gpu.launch(
        rotate_store_kernel,
        (-(-rows * (heads.query + heads.kv) // height),),
        *(step, qkv.values, *cache.values[layer], rotary, *(norms or (None, None)), float(eps), cache.slots),
        STRIDE=qkv.stride,
        QUERY=heads.query,
        KV=heads.kv,
        SIZE=heads.size,
        PAIRS=pairs,
        HEIGHT=height,
        SPAN=power_of_two(pairs),
        REST_SPAN=power_of_two(heads.size - 2 * pairs),
        num_warps=4,
    )


def copy_slots(gpu: Gpu, step: Tensor, cache: Cache) -> None:
    size, planes = cache.heads.size, cache.values.shape[:3].numel()
    span = power_of_two(size)
    gpu.launch(copy_slots_kernel, (planes,), step, cache.values, cache.slots, size, span, num_warps=4, num_stages=1)
