"""Routed experts: each row chooses its own, rows are grouped by expert for the products, and each adds up its terms.

A row and one of its experts are a pair, numbered `row * top_k + rank`. Sorting the pairs by expert only decides which
rows share a tile: an output of a product is the same sum wherever its row lies.

A pair's weight is `exp(logit - largest) / total * scale`. The total adds the chosen experts by rank, or all of them by
number. An output is the chain `fma(weight, term, ...)` by rank from 0, and then the shared expert's term.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu.arithmetic import exp
from reprise_kernels.cpu.matrices import Packer, Run
from reprise_kernels.cpu.program import ALL, Program, kernel
from reprise_kernels.cpu.simd import F32, I32, LANES, at, floats, fma, load, store
from reprise_kernels.cpu.storage import Activations, new_activations, round_up
from reprise_kernels.cpu.units import UNIT_COLUMNS
from reprise_kernels.interface import ExpertWeights, Mixture, Rows

_GRAIN = 4  # rows in a task of the light kernels
_TASKS_PER_THREAD = 128  # of a product: enough that the threads end together


class Route(NamedTuple):
    logits: F32
    stride: int
    rows: int  # a `Count`
    experts: int
    top_k: int
    normalise: int
    scales: F32
    chosen: I32
    weights: F32


@inlined
def _rank(logits: F32, experts: int, top_k: int, chosen: I32, best: F32) -> None:
    """An insertion sort that keeps the `top_k` largest. An expert passes an earlier one only with a larger logit."""
    for expert in range(experts):
        logit = np.float32(np.inf) if np.isnan(logits[expert]) else logits[expert]
        rank = min(expert, top_k)
        while rank > 0 and logit > best[rank - 1]:
            if rank < top_k:
                best[rank], chosen[rank] = best[rank - 1], chosen[rank - 1]
            rank -= 1
        if rank < top_k:
            best[rank], chosen[rank] = logit, expert


@kernel(Route)
def route(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op = arguments[0]
    for row in range(task * _GRAIN, min((task + 1) * _GRAIN, view[0].counts[op.rows])):
        logits, chosen = at(op.logits, row * op.stride), at(op.chosen, row * op.top_k)
        _rank(logits, op.experts, op.top_k, chosen, scratch)
        largest, total = logits[chosen[0]], np.float32(0)
        for i in range(0, op.experts, LANES):
            store(scratch, i, exp(load(logits, i) - largest))
        for i in range(op.top_k if op.normalise else op.experts):
            total += scratch[chosen[i] if op.normalise else i]
        for rank in range(op.top_k):
            op.weights[row * op.top_k + rank] = scratch[chosen[rank]] / total * op.scales[chosen[rank]]


class Group(NamedTuple):
    rows: int  # a `Count`
    experts: int
    top_k: int
    grain: int  # the most pairs in a block
    chosen: I32
    cursors: I32
    places: I32
    sources: I32
    blocks: I32


@kernel(Group)
def group(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    """A counting sort of the pairs by expert, which also cuts each expert's pairs into blocks of even size."""
    op = arguments[0]
    pairs = view[0].counts[op.rows] * op.top_k
    for expert in range(op.experts):
        op.cursors[expert] = 0
    for pair in range(pairs):
        op.cursors[op.chosen[pair]] += 1
    start = blocks = 0
    for expert in range(op.experts):
        size = op.cursors[expert]
        parts = (size + op.grain - 1) // op.grain
        for part in range(parts):
            first, stop = size * part // parts, size * (part + 1) // parts
            block = at(op.blocks, 3 * blocks + 1)
            block[0], block[1], block[2] = start + first, stop - first, expert
            blocks += 1
        op.cursors[expert] = start
        start += size
    op.blocks[0] = blocks
    for pair in range(pairs):
        place = op.cursors[op.chosen[pair]]
        op.cursors[op.chosen[pair]] = place + 1
        op.places[pair], op.sources[place] = place, pair // op.top_k


class Combine(NamedTuple):
    rows: int  # a `Count`
    top_k: int
    width: int
    places: I32
    weights: F32
    terms: F32
    terms_stride: int
    has_shared: int
    shared: F32
    shared_logit: F32  # of the first row
    logits_stride: int
    out: F32
    stride: int  # of `shared` and `out`


@kernel(Combine)
def combine(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op = arguments[0]
    for row in range(task * _GRAIN, min((task + 1) * _GRAIN, view[0].counts[op.rows])):
        gate = 1.0 / (exp(floats(-op.shared_logit[row * op.logits_stride])) + 1.0)
        for i in range(0, op.width, LANES):
            mixed = floats(0)
            for pair in range(row * op.top_k, (row + 1) * op.top_k):
                mixed = fma(op.weights[pair], load(op.terms, op.places[pair] * op.terms_stride + i), mixed)
            if op.has_shared:
                mixed = fma(gate, load(op.shared, row * op.stride + i), mixed)
            store(op.out, row * op.stride + i, mixed)


class Workspace(NamedTuple):
    """What the kernels pass on. Layers run in turn, so those of one shape share it."""

    chosen: np.ndarray  # [pairs] the expert
    weights: np.ndarray  # [pairs]
    places: np.ndarray  # [pairs] where the pair lies once they are sorted
    cursors: np.ndarray  # [experts] for the sort
    blocks: np.ndarray  # as in `units.Product`
    # These three are in the sorted order.
    sources: np.ndarray  # [pairs] the row
    inner: Activations
    terms: Activations


def new_workspace(mixture: Mixture, rows: int) -> Workspace:
    pairs = rows * mixture.top_k

    return Workspace(
        chosen=np.zeros(pairs, np.int32),
        weights=np.zeros(pairs, np.float32),
        places=np.zeros(pairs, np.int32),
        cursors=np.zeros(mixture.experts, np.int32),
        blocks=np.zeros(3 * pairs + 1, np.int32),
        sources=np.zeros(pairs, np.int32),
        inner=new_activations(pairs, Rows.TOKENS, mixture.inner),
        terms=new_activations(pairs, Rows.TOKENS, mixture.width),
    )


def pack_experts(packer: Packer, mixture: Mixture, weights: Iterable[ExpertWeights]) -> tuple[Run, Run]:
    """All the experts' gates and ups as one gated matrix, and their downs as another."""
    count, (inner, width) = mixture.experts, _padded_outputs(mixture)
    others = iter(weights)
    first = next(others)
    gate_up = Run(packer.allocate(packer.stored(first.gate), count * 2 * inner))
    down = Run(packer.allocate(packer.stored(first.down), count * width))
    if first.biases:
        gate_up = gate_up._replace(bias=np.zeros((count, inner // LANES, 2, LANES), np.float32))
        down = down._replace(bias=np.zeros((count, width // LANES, LANES), np.float32))
    fill_experts(packer, mixture, gate_up, down, chain([first], others))
    return gate_up, down


def fill_experts(packer: Packer, mixture: Mixture, gate_up: Run, down: Run, weights: Iterable[ExpertWeights]) -> None:
    inner, width = _padded_outputs(mixture)
    for index, expert in zip(range(mixture.experts), weights, strict=True):
        packer.fill_gated(gate_up.packed, expert.gate, expert.up, index * 2 * inner // LANES)
        packer.fill(down.packed, expert.down, slice(index * width // LANES, None))
        if expert.biases and gate_up.bias is not None and down.bias is not None:
            gate_bias, up_bias, down_bias = expert.biases
            gate_up.bias[index] = np.stack([_by_panel(gate_bias, inner), _by_panel(up_bias, inner)], 1)
            down.bias[index] = _by_panel(down_bias, width)


def _padded_outputs(mixture: Mixture) -> tuple[int, int]:
    """Of one expert's gate, and of its down."""
    return round_up(mixture.inner, LANES), round_up(mixture.width, UNIT_COLUMNS)


def _by_panel(bias: Tensor, padded: int) -> np.ndarray:
    return np.pad(bias.numpy(), (0, padded - len(bias))).reshape(-1, LANES)


class Experts(NamedTuple):
    mixture: Mixture
    gate_up: Run
    down: Run
    scales: np.ndarray
    workspace: Workspace

    def record(
        self,
        program: Program,
        threads: int,
        x: Activations,
        logits: Activations,
        shared: Activations | None,
        out: Activations,
    ) -> None:
        """Add the calls of `Kernels.mix_experts` to a program."""
        mixture, work, rows = self.mixture, self.workspace, x.rows
        count, top_k = mixture.experts, mixture.top_k
        gate_up = self.gate_up.product(x, mixture.activation, work.inner)._replace(gathers=True, sources=work.sources)
        down = self.down.product(work.inner, None, work.terms)
        grain, tasks = min(gate_up.grain, down.grain), _TASKS_PER_THREAD * threads

        routing = Route(
            logits.data, logits.stride, rows, count, top_k, mixture.normalise, self.scales, work.chosen, work.weights
        )
        program.add(route, routing, rows, _GRAIN, scratch=round_up(count, LANES))
        grouping = Group(rows, count, top_k, grain, work.chosen, work.cursors, work.places, work.sources, work.blocks)
        program.add(group, grouping, rows, ALL)

        for packed, op in ((self.gate_up.packed, gate_up), (self.down.packed, down)):
            op = op._replace(across=op.across // count, grain=grain, expert_tasks=tasks, blocks=work.blocks)
            program.add(packed.kernel, op, rows, ALL, tasks, packed.scratch_floats(op))

        combining = Combine(
            rows=rows,
            top_k=top_k,
            width=out.width,
            places=work.places,
            weights=work.weights,
            terms=work.terms.data,
            terms_stride=work.terms.stride,
            has_shared=shared is not None,
            shared=0 if shared is None else shared.data,
            shared_logit=logits.data[:, count],
            logits_stride=logits.stride,
            out=out.data,
            stride=out.stride,
        )
        program.add(combine, combining, rows, _GRAIN)
