"""Paged attention under exact-1: chains of float32 fused multiply-adds, in the order of `exact/attention.py`.

A weight needs the highest score of the whole context, so there are two passes. The first leaves the scores in the
program's own scratch memory, and the second takes them to the values. A context that the scratch cannot hold is cut
into stretches. The first pass takes them backwards, and the second scores each again, but for the first.

No tile's shape can change a chain. A position that a query cannot see has weight 0, and no stored value is NaN
(`kv.py`), so it does not matter which other queries share a task.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.arithmetic import SHORTEST_CHAIN, add_lanes, chain_matmul, exact_exp
from reprise_kernels.gpu.attention import Tiling, find_slots, locate_visit, plan_visits
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.plan import NEVER
from reprise_kernels.gpu.storage import Buffer, Pages, plane_strides, power_of_two, round_up
from reprise_kernels.gpu.transfer import Division
from reprise_kernels.interface import Heads, Limits

SCORES = 2**17  # the most that a program keeps
KEYS = 128  # that the first pass scores at a time
_KEYS = tl.constexpr(KEYS)


@triton.jit
def _score(
    memory: tl.tuple,
    task: tl.tuple,
    lanes: tl.tuple,
    stretch: tl.tuple,
    window: tl.tensor,
    highest: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Store a stretch's unscaled scores as [position, lane], and return each lane's highest so far."""
    tables, keys, _, queries, scores = memory
    position, route, routes = lanes
    start, stop = stretch
    lane, element = tl.arange(0, LANES)[None, :], tl.arange(0, 16)
    first_tile, forked_tile, visits = plan_visits(tl.maximum(start, task[0]), stop, task[3], routes, _KEYS)
    for visit in tl.range(visits, num_stages=1):
        tile, path = locate_visit(visit, first_tile, forked_tile, routes)
        at = tile * _KEYS + tl.arange(0, _KEYS)
        cells = keys + (find_slots(tables, task, at, path) * SLOT_STRIDE)[:, None] + element[None, :]
        sums = tl.zeros((_KEYS, LANES), tl.float32)
        for first in tl.range(0, SIZE, 16, num_stages=3):
            if SIZE % 16:
                key = tl.load(cells + first, mask=(first + element < SIZE)[None, :], other=0.0)
            else:
                key = tl.load(cells + first)
            sums = chain_matmul(key.to(tl.float32), tl.load(queries + (first + element)[:, None] * LANES + lane), sums)
        on_path = ((tile < forked_tile) | (route == path))[None, :]
        # As unsigned numbers, the distances to later positions are beyond any window.
        visible = (position[None, :] - at[:, None]).to(tl.uint32) < window.to(tl.uint32)
        sums = tl.where(visible & on_path, sums, float("-inf"))
        tl.store(scores + (at - start)[:, None] * LANES + lane, sums, mask=on_path)
        highest = tl.maximum(highest, tl.max(sums, axis=0))
    return highest


@triton.jit
def _add_values(
    memory: tl.tuple,
    task: tl.tuple,
    lanes: tl.tuple,
    stretch: tl.tuple,
    softmax: tl.tuple,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple:
    """Continue the 16 sums of each lane's weights, and the chains of its weighted values, over a stretch."""
    tables, _, values, _, scores = memory
    _, route, routes = lanes
    start, stop = stretch
    scale, highest, totals, weighted = softmax
    lane, element = tl.arange(0, LANES)[:, None], tl.arange(0, SPAN)[None, :]
    first_tile, forked_tile, visits = plan_visits(tl.maximum(start, task[0]), stop, task[3], routes, 16)
    for visit in tl.range(visits, num_stages=5):
        tile, path = locate_visit(visit, first_tile, forked_tile, routes)
        at = tile * 16 + tl.arange(0, 16)
        cells = values + (find_slots(tables, task, at, path) * SLOT_STRIDE)[:, None] + element
        value = tl.load(cells) if SIZE == SPAN else tl.load(cells, mask=element < SIZE, other=0.0)
        score = tl.load(scores + (at - start)[None, :] * LANES + lane)
        weights = exact_exp(score * scale - highest[:, None])
        weights = tl.where(((tile < forked_tile) | (route == path))[:, None], weights, 0.0)
        totals += weights
        weighted = chain_matmul(weights, value.to(tl.float32), weighted)
    return totals, weighted


@triton.jit
def _attend(
    memory: tl.tuple,
    task: tl.tuple,
    lanes: tl.tuple,
    scale: tl.tensor,
    window: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    STRETCH: tl.constexpr,
) -> tuple:
    """Each lane's highest scaled score, the sum of its weights, and its weighted values."""
    highest = tl.full((LANES,), float("-inf"), tl.float32)
    totals, weighted = tl.zeros((LANES, 16), tl.float32), tl.zeros((LANES, SPAN), tl.float32)
    origin, end = task[0] // _KEYS * _KEYS, task[1]
    last = (end - 1 - origin) // STRETCH
    for turn in range(-last, last + 1):
        start = origin + tl.abs(turn) * STRETCH
        stretch = (start, tl.minimum(start + STRETCH, end))
        tl.debug_barrier()  # each cell of the scratch is written by one thread and read by others
        highest = _score(memory, task, lanes, stretch, window, highest, SLOT_STRIDE, SIZE, LANES)
        tl.debug_barrier()
        if turn >= 0:
            softmax = (scale, highest * scale, totals, weighted)  # the scale is positive, so keeps the order
            totals, weighted = _add_values(memory, task, lanes, stretch, softmax, SLOT_STRIDE, SIZE, SPAN, LANES)
    return highest * scale, add_lanes(totals), weighted


@triton.jit(do_not_specialize=["window"])
def exact_attend_kernel(
    step: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    plane_stride: tl.tensor,
    qkv_stride: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    STRETCH: tl.constexpr,
    FEWEST: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """A program takes a task and a KV head at a time, if the task has from FEWEST to MOST rows.

    Its lanes are some of the task's rows times the head's queries.
    """
    ROWS: tl.constexpr = LANES // GROUP
    tasks, tables = step + r.header(step, r.TASKS_AT), step + r.header(step, r.TABLES_AT)
    queries = scratch + tl.program_id(0).to(tl.int64) * ((SPAN + STRETCH) * LANES)
    lane, element = tl.arange(0, LANES), tl.arange(0, SPAN)[None, :]
    for job in range(tl.program_id(0), r.header(step, r.TASKS) * KV, tl.num_programs(0)):
        record = tasks + job // KV * r.TASK_WORDS
        first, count = tl.load(record + r.FIRST), tl.load(record + r.COUNT)
        stop = first + tl.where((count >= FEWEST) & (count <= MOST), count, 0)
        for top in range(first, stop, ROWS):
            begin, end = tl.maximum(tl.load(record + r.LOWEST) - window + 1, 0), tl.load(record + r.END)
            table, fork = tl.load(record + r.TABLE), tl.load(record + r.FORK)
            task = (begin, end, table, fork, tl.load(record + r.PATHS), tl.load(record + r.PATH_SIZE))
            plane = (job % KV + tl.zeros((), tl.int64)) * plane_stride * SIZE
            memory = (tables, keys + plane, values + plane, queries, queries + SPAN * LANES)

            row, head = top + lane // GROUP, job % KV * GROUP + lane % GROUP
            live, token = row < tl.minimum(top + ROWS, stop), step + r.HEADER + row * r.TOKEN_WORDS
            position = tl.load(token + r.POSITION, mask=live, other=-1)
            lanes = (position, tl.load(token + r.ROUTE, mask=live, other=0), tl.load(record + r.ROUTES))
            cells, column = live[:, None] & (element < SIZE), head[:, None] * SIZE + element
            query = tl.load(qkv + row.to(tl.int64)[:, None] * qkv_stride + column, mask=cells, other=0.0)
            # Transposed, so that a warp reads neighbouring banks of shared memory.
            tl.store(queries + element * LANES + lane[:, None], query)

            highest, total, weighted = _attend(
                memory, task, lanes, scale, window, SLOT_STRIDE, SIZE, SPAN, LANES, STRETCH
            )
            if sinks is not None:
                total += exact_exp(tl.load(sinks + head) - highest)[:, None]
            result = tl.div_rn(weighted, tl.broadcast_to(total, (LANES, SPAN)))
            tl.store(out + row.to(tl.int64)[:, None] * OUT_STRIDE + column, result, mask=cells)


class ExactAttention:
    """The tiles for one shape of heads, and the scratch memory of each program that the GPU runs at once."""

    def __init__(self, gpu: Gpu, heads: Heads, limits: Limits) -> None:
        self._gpu, self.heads, self._limits = gpu, heads, limits
        self._group, self._span = heads.query // heads.kv, max(power_of_two(heads.size), SHORTEST_CHAIN)

        def tiling(lanes: int, warps: int, per_processor: int) -> Tiling:
            lanes, resident = max(lanes, power_of_two(self._group)), per_processor * gpu.chip.processors
            return Tiling(lanes, warps, resident, Division(lanes // self._group, resident, partials=0))

        self.tall, self.short = tiling(min(8192 // self._span, 64), 8, 1), tiling(4, 4, 4)
        floats = max(one.resident * (self._span + self._stretch(one)) * one.lanes for one in (self.tall, self.short))
        with gpu.allocating("attention's scores", 4 * floats, "Lower engine.kv_cache_gb."):
            self._scratch = gpu.empty((floats,), torch.float32)

    def _stretch(self, tiling: Tiling) -> int:
        """The positions whose scores a program keeps."""
        return round_up(min(SCORES // tiling.lanes, self._limits.context), KEYS)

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
    ) -> None:
        """The step must be planned for the tiling's division.

        An empty lane costs as much as a live one, so in a prefill's step the short tile takes the decoding rows.
        """
        heads, (plane_stride, slot_stride) = self.heads, plane_strides(pages.values)
        few = max(self.tall.division.task_rows // 4, self.short.division.task_rows)
        for own, fewest, most in ((self.tall, few + 1, tiling.division.task_rows), (self.short, 1, few)):
            if fewest > most:
                continue
            self._gpu.launch(
                exact_attend_kernel,
                (min(rows * heads.kv, own.resident),),
                *(step, qkv.values, *pages.values, sinks, out.values, self._scratch),
                *(float(scale), min(window or NEVER, NEVER), plane_stride, qkv.stride),
                SLOT_STRIDE=slot_stride,
                OUT_STRIDE=out.stride,
                KV=heads.kv,
                GROUP=self._group,
                SIZE=heads.size,
                SPAN=self._span,
                LANES=own.lanes,
                STRETCH=self._stretch(own),
                FEWEST=fewest,
                MOST=most,
                num_warps=own.warps,
                num_stages=1,
            )
