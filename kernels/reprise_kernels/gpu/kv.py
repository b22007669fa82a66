"""The kernels that write the KV cache."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.exact.attention import LARGEST_HALF
from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.arithmetic import inverse_rms
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.storage import Buffer, Cache, Pages, plane_strides, power_of_two
from reprise_kernels.interface import QkvOptions

_LARGEST_HALF = tl.constexpr(LARGEST_HALF)


@triton.jit
def _gains(norms: tl.tuple, is_key: tl.tensor, element: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(is_key, tl.load(norms[1] + element, mask=inside), tl.load(norms[0] + element, mask=inside))


@triton.jit
def _saturated(x: tl.tensor) -> tl.tensor:
    """Within float16's range, or NaN if it is not finite."""
    return tl.where(tl.abs(x) < float("inf"), tl.minimum(tl.maximum(x, -_LARGEST_HALF), _LARGEST_HALF), float("nan"))


@triton.jit
def _put(
    x: tl.tensor,
    pointers: tl.tuple,
    scales: tl.tuple,
    is_key: tl.tensor,
    element: tl.tensor,
    cells: tl.tensor,
    SATURATES: tl.constexpr,
) -> None:
    """Write part of each head: a query in place, or a key and its value into the cache."""
    source, value_source, keys, values = pointers
    query_scale, value_scale = scales
    tl.store(source + element, x * query_scale, mask=cells & ~is_key)
    value = tl.load(value_source + element, mask=cells & is_key, other=0.0).to(tl.float32) * value_scale
    if SATURATES:
        x, value = _saturated(x), _saturated(value)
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
    query_scales: tl.tensor,
    eps: tl.tensor,
    plane_stride: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    QUERY: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    TO_VALUE: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    PAIRS: tl.constexpr,
    ROTATED: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
    REST_SPAN: tl.constexpr,
    SATURATES: tl.constexpr,
) -> None:
    """A program takes HEIGHT of the step's query and key heads. Each is a low half, a high half and a rest.

    The halves have PAIRS elements, of which the first ROTATED turn. With a KV of 0 nothing is stored.
    """
    index = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    row, head = index // (QUERY + KV), index % (QUERY + KV)
    live, is_key = row < r.header(step, r.TOKENS), head >= QUERY
    record = step + r.HEADER + row * r.TOKEN_WORDS
    source = qkv + row.to(tl.int64) * STRIDE + head * SIZE
    slot = tl.load(record + r.SLOT, mask=live, other=0).to(tl.int64)
    target = (head - QUERY).to(tl.int64) * plane_stride * SIZE + slot * SLOT_STRIDE
    pointers = (source, source + TO_VALUE, keys + target, values + target)

    pair, extra = tl.arange(0, SPAN)[None, :], 2 * PAIRS + tl.arange(0, REST_SPAN)[None, :]
    paired, unpaired = live & (pair < PAIRS), live & (extra < SIZE)
    low = tl.load(source + pair, mask=paired, other=0.0).to(tl.float32)
    high = tl.load(source + PAIRS + pair, mask=paired, other=0.0).to(tl.float32)
    if 2 * PAIRS < SIZE:
        rest = tl.load(source + extra, mask=unpaired, other=0.0).to(tl.float32)
    if query_norm is not None:
        norms = (query_norm, key_norm)
        scale = inverse_rms(source, live, eps, SIZE)
        low = low * scale * _gains(norms, is_key, pair, pair < PAIRS)
        high = high * scale * _gains(norms, is_key, PAIRS + pair, pair < PAIRS)
        if 2 * PAIRS < SIZE:
            rest = rest * scale * _gains(norms, is_key, extra, extra < SIZE)
    position = tl.load(record + r.POSITION, mask=live, other=0).to(tl.int64)
    if rotary is not None:
        angles, turns = rotary + position * (2 * ROTATED) + pair, live & (pair < ROTATED)
        cos, sin = tl.load(angles, mask=turns, other=1.0), tl.load(angles + ROTATED, mask=turns, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    query_scale, value_scale = 1.0, 1.0
    if query_scales is not None:
        query_scale = tl.load(query_scales + position, mask=live)
    if NORMS_VALUES:
        value_scale = inverse_rms(source + TO_VALUE, live & is_key, eps, SIZE)
    scales = (query_scale, value_scale)
    # In a small tile several threads load each cell, and all must have done so before one overwrites it.
    tl.debug_barrier()
    _put(low, pointers, scales, is_key, pair, paired, SATURATES)
    _put(high, pointers, scales, is_key, PAIRS + pair, paired, SATURATES)
    if 2 * PAIRS < SIZE:
        _put(rest, pointers, scales, is_key, extra, unpaired, SATURATES)


@triton.jit
def copy_slots_kernel(
    step: tl.tensor,
    cache: tl.tensor,
    plane_stride: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A program takes one plane of the cache through the groups of copies, in order."""
    plane = cache + tl.program_id(0).to(tl.int64) * plane_stride * SIZE + tl.arange(0, SPAN)[None, :]
    for group in range(r.header(step, r.COPY_GROUPS)):
        pairs = step + r.header(step, r.COPIES_AT) + 2 * (tl.arange(0, r.COPY_GROUP) + group * r.COPY_GROUP)[:, None]
        source, target = tl.load(pairs).to(tl.int64), tl.load(pairs + 1).to(tl.int64)
        cells = (source >= 0) & (tl.arange(0, SPAN) < SIZE)[None, :]
        moved = tl.load(plane + source * SLOT_STRIDE, mask=cells)
        tl.debug_barrier()
        tl.store(plane + target * SLOT_STRIDE, moved, mask=cells)
        tl.debug_barrier()


def rotate_store(
    gpu: Gpu,
    step: Tensor,
    rows: int,
    qkv: Buffer,
    pages: Pages,
    rotary: Tensor | None,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    options: QkvOptions,
    *,
    exact: bool,
) -> None:
    heads, (plane_stride, slot_stride) = pages.heads, plane_strides(pages.values)
    stored = 0 if options.parts == "q" else heads.kv
    rotated = 0 if rotary is None else rotary.shape[2]
    pairs = heads.size // 2 if rotary is None or options.pairs_halves else rotated
    height = min(2048 // power_of_two(heads.size), 128)
    gpu.launch(
        rotate_store_kernel,
        (-(-rows * (heads.query + stored) // height),),
        *(step, qkv.values, *pages.values, rotary, *(norms or (None, None))),
        *(options.query_scales, float(eps), plane_stride),
        STRIDE=qkv.stride,
        SLOT_STRIDE=slot_stride,
        QUERY=heads.query,
        KV=stored,
        SIZE=heads.size,
        TO_VALUE=heads.kv * heads.size if options.parts == "qkv" else 0,
        NORMS_VALUES=options.norms_values,
        PAIRS=pairs,
        ROTATED=rotated,
        HEIGHT=height,
        SPAN=power_of_two(pairs),
        REST_SPAN=power_of_two(heads.size - 2 * pairs),
        SATURATES=exact,
        num_warps=4,
    )


def copy_slots(gpu: Gpu, step: Tensor, cache: Cache) -> None:
    planes, _, size = cache.planes.shape
    arguments = (step, cache.planes, *plane_strides(cache.planes), size, power_of_two(size))
    gpu.launch(copy_slots_kernel, (planes,), *arguments, num_warps=4, num_stages=1)
