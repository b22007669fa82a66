"""Paged, grouped-query attention: one kernel for prefill, decoding and the verification of paths and trees.

A query's order of summation is set by logical positions alone. Keys come in tiles that start at multiples of KEYS.
The tiles of a segment, which starts at a multiple of SEGMENT, go through an online softmax from an empty state, and
the segments are folded from left to right. A tile or segment that a query cannot see leaves its state unchanged,
bit for bit, so it does not matter which other queries share the task. Whether one program folds all the segments,
or many write theirs out for `merge_kernel`, the arithmetic is the same. A sink's weight joins the sum last.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.plan import NEVER, SEGMENT
from reprise_kernels.gpu.storage import BLOCK_SIZE, Buffer, Pages, plane_strides, power_of_two
from reprise_kernels.gpu.transfer import Division
from reprise_kernels.interface import Heads, Limits

PARTIALS = 4096  # rows of scratch for the sums of single segments
SHORT_LANES = 16  # the fewest rows of a tensor core's instruction
_SEGMENT, _BLOCK_SIZE = tl.constexpr(SEGMENT), tl.constexpr(BLOCK_SIZE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_EMPTY = tl.constexpr(-1e30)  # the maximum of no scores: finite, so that the difference of two is 0 and not NaN


@triton.jit
def _empty(LANES: tl.constexpr, SPAN: tl.constexpr) -> tuple:
    """A softmax state: the highest score, and the sums of the weights and the weighted values relative to it."""
    return tl.full((LANES,), _EMPTY, tl.float32), tl.zeros((LANES,), tl.float32), tl.zeros((LANES, SPAN), tl.float32)


@triton.jit
def _fold(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, new_max: tl.tensor, new_sum: tl.tensor, new_acc: tl.tensor
) -> tuple:
    highest = tl.maximum(row_max, new_max)
    old, new = tl.exp2(row_max - highest), tl.exp2(new_max - highest)
    return highest, row_sum * old + new_sum * new, acc * old[:, None] + new_acc * new[:, None]


@triton.jit
def _normalise(row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, sink: tl.tensor) -> tl.tensor:
    row_sum += tl.exp2(sink * _LOG2_E - row_max)
    return acc * tl.div_rn(tl.full(row_sum.shape, 1.0, tl.float32), row_sum)[:, None]


@triton.jit
def _sum_by_pairs(x: tl.tensor, LANES: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Each lane's sum in one tree under any layout: neighbours first, and then half onto half.

    The tree of `tl.sum` follows the layout, which differs between tiles. This one adds first what a thread holds.
    """
    tl.static_assert(KEYS <= 64)
    x = tl.sum(tl.reshape(x, (LANES, KEYS // 2, 2)), axis=2)
    for _ in tl.static_range(5):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (LANES, 2, x.shape[1] // 2)), axis=1)
    return tl.reshape(x, (LANES,))


@triton.jit
def find_slots(tables: tl.tensor, task: tl.tuple, at: tl.tensor, path: tl.tensor) -> tl.tensor:
    """The slots of these positions on one of a task's paths.

    Positions out of the task's range borrow a written slot, as a stale one may hold NaN.
    """
    begin, end, table, fork, paths, path_size = task
    near = tl.minimum(tl.maximum(at, begin), end - 1)
    trunk = near < fork
    entry = tl.load(tables + tl.where(trunk, table + near // _BLOCK_SIZE, paths + path * path_size + near - fork))
    return tl.where(trunk, entry * _BLOCK_SIZE + near % _BLOCK_SIZE, entry).to(tl.int64)


@triton.jit
def plan_visits(begin: tl.tensor, end: tl.tensor, fork: tl.tensor, routes: tl.tensor, KEYS: tl.constexpr) -> tuple:
    """The first tile, the first from the fork on, and the number of visits. Those tiles have one for each path."""
    first_tile, end_tile = begin // KEYS, tl.cdiv(end, KEYS)
    forked_tile = tl.minimum(tl.maximum(fork // KEYS, first_tile), end_tile)
    visits = tl.where(begin < end, forked_tile - first_tile + (end_tile - forked_tile) * routes, 0)
    return first_tile, forked_tile, visits


@triton.jit
def locate_visit(visit: tl.tensor, first_tile: tl.tensor, forked_tile: tl.tensor, routes: tl.tensor) -> tuple:
    """Its tile and its path."""
    past = tl.maximum(first_tile + visit - forked_tile, 0)
    return first_tile + visit - past + past // routes, past % routes


@triton.jit(do_not_specialize=["window"])  # so that all layers run the code which start-up has proven
def attend_kernel(
    step: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partial_totals: tl.tensor,
    partial_scales: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    plane_stride: tl.tensor,
    qkv_stride: tl.tensor,  # not a constant: it is less in a layer that has no keys or values of its own
    SLOT_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    BY_PAIRS: tl.constexpr,
) -> None:
    """A program takes a task and a KV head at a time. Its lanes are the task's rows times the head's queries.

    A tile from the fork of a tree on is visited once for each path, with that path's keys in logical order.
    """
    tasks, tables = step + r.header(step, r.TASKS_AT), step + r.header(step, r.TABLES_AT)
    for job in range(tl.program_id(0), r.header(step, r.TASKS) * KV, tl.num_programs(0)):
        task = tasks + job // KV * r.TASK_WORDS
        first, count, end = tl.load(task + r.FIRST), tl.load(task + r.COUNT), tl.load(task + r.END)
        begin = tl.maximum(tl.load(task + r.BEGIN), tl.load(task + r.LOWEST) - window + 1)
        table, fork, routes = tl.load(task + r.TABLE), tl.load(task + r.FORK), tl.load(task + r.ROUTES)
        paths, path_size = tl.load(task + r.PATHS), tl.load(task + r.PATH_SIZE)
        first_tile, forked_tile, visits = plan_visits(begin, end, fork, routes, KEYS)

        lane, element = tl.arange(0, LANES), tl.arange(0, SPAN)[None, :]
        row, head = lane // GROUP, job % KV * GROUP + lane % GROUP
        live, inside = row < count, element < SIZE
        record = step + r.HEADER + (first + row) * r.TOKEN_WORDS
        position, route = tl.load(record + r.POSITION, mask=live, other=-1), tl.load(record + r.ROUTE, mask=live)
        offsets = ((first + row).to(tl.int64) * qkv_stride + head * SIZE)[:, None] + element
        query = tl.load(qkv + offsets, mask=live[:, None] & inside, other=0.0).to(keys.dtype.element_ty)
        plane = (job % KV + tl.zeros((), tl.int64)) * plane_stride * SIZE

        folded_max, folded_sum, folded_acc = _empty(LANES, SPAN)
        row_max, row_sum, acc = _empty(LANES, SPAN)
        for visit in range(visits):
            tile, path = locate_visit(visit, first_tile, forked_tile, routes)
            at = tile * KEYS + tl.arange(0, KEYS)
            slot = find_slots(tables, (begin, end, table, fork, paths, path_size), at, path)
            cells = (slot * SLOT_STRIDE)[:, None] + element
            if SIZE == SPAN:
                key, value = tl.load(keys + plane + cells), tl.load(values + plane + cells)
            else:
                key = tl.load(keys + plane + cells, mask=inside, other=0.0)
                value = tl.load(values + plane + cells, mask=inside, other=0.0)

            # As unsigned numbers, the distances to later positions are beyond any window.
            reach = tl.where((tile < forked_tile) | (route == path), window, 0).to(tl.uint32)
            visible = (position[:, None] - at[None, :]).to(tl.uint32) < reach[:, None]
            scores = tl.where(visible, tl.dot(query, tl.trans(key)) * scale, float("-inf"))
            if (visit > 0) & (path == 0) & (tile % (_SEGMENT // KEYS) == 0):
                folded_max, folded_sum, folded_acc = _fold(folded_max, folded_sum, folded_acc, row_max, row_sum, acc)
                row_max, row_sum, acc = _empty(LANES, SPAN)
            highest = tl.maximum(row_max, tl.max(scores, axis=1))
            weights, rescale = tl.exp2(scores - highest[:, None]), tl.exp2(row_max - highest)
            row_sum = row_sum * rescale + (_sum_by_pairs(weights, LANES, KEYS) if BY_PAIRS else tl.sum(weights, axis=1))
            acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None])
            row_max = highest
        row_max, row_sum, acc = _fold(folded_max, folded_sum, folded_acc, row_max, row_sum, acc)

        partial = tl.load(task + r.PARTIAL)
        if partial < 0:
            offsets = ((first + row).to(tl.int64) * OUT_STRIDE + head * SIZE)[:, None] + element
            tl.store(
                out + offsets, _normalise(row_max, row_sum, acc, tl.load(sinks + head)), mask=live[:, None] & inside
            )
        else:
            part = (partial + row).to(tl.int64) * (KV * GROUP) + head
            tl.store(partial_totals + part[:, None] * SIZE + element, acc, mask=live[:, None] & inside)
            tl.store(partial_scales + 2 * part, row_max, mask=live)
            tl.store(partial_scales + 2 * part + 1, row_sum, mask=live)


@triton.jit
def merge_kernel(
    step: tl.tensor,
    partial_totals: tl.tensor,
    partial_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    QUERY: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fold the segments of the rows whose tasks were split. A lane is one query head of one row."""
    lanes, element = r.header(step, r.MERGES) * QUERY, tl.arange(0, SPAN)[None, :]
    for start in range(tl.program_id(0) * LANES, lanes, tl.num_programs(0) * LANES):
        lane = start + tl.arange(0, LANES)
        live, head = lane < lanes, lane % QUERY
        merge = step + r.header(step, r.MERGES_AT) + lane // QUERY * r.MERGE_WORDS
        first, stride = tl.load(merge + r.FIRST_PART, mask=live), tl.load(merge + r.PART_STRIDE, mask=live)
        parts = tl.load(merge + r.PARTS, mask=live, other=0)
        row_max, row_sum, acc = _empty(LANES, SPAN)
        for batch in range(0, tl.max(parts), 8):
            # Unrolled, so that eight segments' loads are in flight together.
            for offset in tl.static_range(8):
                there = batch + offset < parts
                part = (first + (batch + offset) * stride).to(tl.int64) * QUERY + head
                cells = there[:, None] & (element < SIZE)
                new_acc = tl.load(partial_totals + part[:, None] * SIZE + element, mask=cells, other=0.0)
                new_max = tl.load(partial_scales + 2 * part, mask=there, other=_EMPTY)
                new_sum = tl.load(partial_scales + 2 * part + 1, mask=there, other=0.0)
                row_max, row_sum, acc = _fold(row_max, row_sum, acc, new_max, new_sum, new_acc)
        offsets = tl.load(merge + r.MERGED_ROW, mask=live).to(tl.int64) * OUT_STRIDE + head * SIZE
        result = _normalise(row_max, row_sum, acc, tl.load(sinks + head))
        tl.store(out + offsets[:, None] + element, result, mask=live[:, None] & (element < SIZE))


class Tiling(NamedTuple):
    lanes: int
    warps: int
    resident: int  # the programs that the GPU runs at once
    division: Division


class Attention:
    """The tiles for one shape of heads, and the scratch memory for split tasks."""

    def __init__(self, gpu: Gpu, heads: Heads, limits: Limits) -> None:
        self._gpu, self.heads, self._sequences = gpu, heads, limits.sequences
        self._group, self._span = heads.query // heads.kv, max(power_of_two(heads.size), 16)
        # Two programs should fit on a processor, each with two states in registers and its tiles in shared memory.
        self._keys = min(max(8192 // self._span, 16), 64)
        warps = 4 if self._span <= 256 else 8
        if gpu.chip.architecture == 90 and self._span <= 128:
            lanes = 64
        else:
            lanes = min(max(4096 // self._span, 16), 32 if gpu.chip.tall_instructions else 64)
        partials = min(PARTIALS, limits.tokens * -(-limits.context // SEGMENT))

        def tiling(lanes: int, warps: int, per_processor: int) -> Tiling:
            resident = per_processor * gpu.chip.processors
            division = Division(lanes // self._group, max(resident // heads.kv, 1), partials)
            return Tiling(lanes, warps, resident, division)

        # Either is right for any step. The start-up proof, which compares them, needs two rows of partial sums.
        self.tall = self.short = tiling(max(lanes, power_of_two(self._group)), warps, 2)
        if gpu.variants.short_attention and self._group <= SHORT_LANES < lanes and partials > 1:
            three_fit = gpu.chip.shared_bytes >= 220_000
            self.short = tiling(SHORT_LANES, 2, 3) if three_fit else tiling(SHORT_LANES, warps, 2)
        size = 4 * partials * heads.query * (heads.size + 2)
        with gpu.allocating("attention's partial sums", size, "Lower engine.kv_cache_gb."):
            self.partial_totals = gpu.empty((partials, heads.query, heads.size), torch.float32)
            self.partial_scales = gpu.empty((partials, heads.query, 2), torch.float32)
        # These weigh nothing. Layers with sinks and without thus run the same code, which start-up has proven.
        self._no_sinks = gpu.empty((heads.query,), torch.float32).fill_(-math.inf)

    def __call__(
        self,
        step: Tensor,
        rows: int,
        qkv: Buffer,
        pages: Pages,
        scale: float,
        window: int,
        out: Buffer,
        sinks: Tensor | None,
        tiling: Tiling,
        *,
        merging: bool = True,
    ) -> None:
        """The step must be planned for the tiling's division. Without `merging`, it must have no split task."""
        heads, scratch = self.heads, (self.partial_totals, self.partial_scales)
        sinks = self._no_sinks if sinks is None else sinks
        plane_stride, slot_stride = plane_strides(pages.values)
        whole_tasks = min(rows, self._sequences + rows // tiling.division.task_rows)
        self._gpu.launch(
            attend_kernel,
            (max(whole_tasks * heads.kv, tiling.resident),),
            *(step, qkv.values, *pages.values, sinks, out.values, *scratch),
            *(scale * math.log2(math.e), min(window or NEVER, NEVER), plane_stride, qkv.stride),
            SLOT_STRIDE=slot_stride,
            OUT_STRIDE=out.stride,
            KV=heads.kv,
            GROUP=self._group,
            SIZE=heads.size,
            SPAN=self._span,
            LANES=tiling.lanes,
            KEYS=self._keys,
            BY_PAIRS=self._gpu.variants.short_attention,
            num_warps=tiling.warps,
            num_stages=5,  # the table's entries load two visits ahead of the keys, and those two ahead of their use
        )
        if not merging:
            return
        lanes = max(512 // self._span, 1)
        self._gpu.launch(
            merge_kernel,
            (min(-(-rows * heads.query // lanes), 2 * self.tall.resident),),
            *(step, *scratch, sinks, out.values),
            OUT_STRIDE=out.stride,
            QUERY=heads.query,
            SIZE=heads.size,
            SPAN=self._span,
            LANES=lanes,
            num_warps=4,
        )
