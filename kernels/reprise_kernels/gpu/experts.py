"""Routed experts: their weights, and their matmuls over the pairs that `routing.py` has sorted by expert.

The sorting only decides which rows share a tile. A grid has room for the worst routing of its bucket, and each program
finds its expert from the counts on the device.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu import routing, storage
from reprise_kernels.gpu.device import Chip, Gpu
from reprise_kernels.gpu.matmul import finish_tile, place_tile, quantized_arguments, store_tile, tile_product
from reprise_kernels.gpu.packing import Packer
from reprise_kernels.gpu.quantized_product import quantized_product
from reprise_kernels.gpu.rounding import Rounded, Rounder
from reprise_kernels.gpu.storage import DEPTH, PANEL, Buffer, Matrix, power_of_two, round_up
from reprise_kernels.gpu.tiling import Tile, quantized_tiles, stages_for, takes_integers
from reprise_kernels.interface import Activation, ClampedGate, ExpertWeights, Limits, Mixture, Rows

_WIDEST_TILE = 128
_TILES = [Tile(16, 64, 4), Tile(64, 64, 4), Tile(64, 128, 4), Tile(128, 128, 8)]  # smallest first
_GROUP_CHUNK = 4096  # pairs that the sort reads at a time


class Workspace(NamedTuple):
    """What the kernels pass on. Layers run in turn, so those of one shape share it."""

    chosen: Tensor  # [pairs] the expert
    weights: Tensor  # [pairs]
    order: Tensor  # [pairs] the pairs, sorted by expert
    firsts: Tensor  # [experts] where each one's pairs begin in `order`
    sizes: Tensor  # [experts] and how many they are
    inner: Buffer  # a row for each pair
    terms: Buffer  # likewise
    row_rounder: Rounder
    pair_rounder: Rounder


class Experts(NamedTuple):
    """A matrix's `outputs` are one expert's. Its panels and its bias are those of all experts, one after another."""

    mixture: Mixture
    gate_up: Matrix
    down: Matrix
    scales: Tensor
    workspace: Workspace

    @property
    def exact(self) -> bool:
        return takes_integers(self.down)


def new_workspace(gpu: Gpu, dtype: torch.dtype, mixture: Mixture, limits: Limits, rounder: Rounder) -> Workspace:
    pairs = limits.tokens * mixture.top_k
    for_pairs = limits._replace(tokens=pairs)
    return Workspace(
        chosen=gpu.empty((pairs,), torch.int32),
        weights=gpu.empty((pairs,), torch.float32),
        order=gpu.empty((pairs,), torch.int32),
        firsts=gpu.empty((mixture.experts,), torch.int32),
        sizes=gpu.empty((mixture.experts,), torch.int32),
        inner=storage.new_buffer(gpu, dtype, for_pairs, Rows.TOKENS, mixture.inner),
        terms=storage.new_buffer(gpu, dtype, for_pairs, Rows.TOKENS, mixture.width),
        row_rounder=rounder,
        pair_rounder=Rounder(gpu, pairs),
    )


def pack_experts(packer: Packer, mixture: Mixture, weights: Iterable[ExpertWeights]) -> tuple[Matrix, Matrix]:
    gpu, count, width, inner = packer.gpu, mixture.experts, mixture.width, mixture.inner
    gate_up_height, down_height = round_up(2 * inner, _WIDEST_TILE), round_up(width, _WIDEST_TILE)
    others = iter(weights)
    first = next(others)
    gate_up = packer.empty(packer.stored(first.gate), 2 * inner, count * gate_up_height)
    down = packer.empty(packer.stored(first.down), width, count * down_height)
    if first.biases:
        gate_up = gate_up._replace(bias=storage.pad_bias(gpu, torch.zeros(count, 2 * inner), gate_up_height))
        down = down._replace(bias=storage.pad_bias(gpu, torch.zeros(count, width), down_height))
    fill_experts(packer, mixture, gate_up, down, chain([first], others))
    return gate_up, down


def fill_experts(
    packer: Packer, mixture: Mixture, gate_up: Matrix, down: Matrix, weights: Iterable[ExpertWeights]
) -> None:
    def rows_of(index: int, matrix: Matrix) -> slice:
        height = len(matrix.panels) // mixture.experts
        return slice(index * height, (index + 1) * height)

    for index, expert in zip(range(mixture.experts), weights, strict=True):
        packer.overwrite(gate_up, rows_of(index, gate_up), [expert.gate, expert.up], alternate=True)
        packer.overwrite(down, rows_of(index, down), [expert.down])
        if expert.biases and gate_up.bias is not None and down.bias is not None:
            gate_bias, up_bias, down_bias = expert.biases
            gate_up.bias[index, : gate_up.outputs].copy_(torch.stack([gate_bias, up_bias], 1).flatten())
            down.bias[index, : down.outputs].copy_(down_bias)


@triton.jit
def expert_matmul_kernel(
    order: tl.tensor,
    firsts: tl.tensor,
    sizes: tl.tensor,
    x: tl.tensor,
    panels: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    depth: tl.tensor,
    padded_outputs: tl.tensor,
    out_width: tl.tensor,
    out_stride: tl.tensor,
    x_scales: tl.tensor,
    x_height: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    SPAN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out[pair] = x[pair // PAIRS_PER_ROW] times the transpose of its expert's panels, summed as any matmul is."""
    COLUMNS: tl.constexpr = WIDTH if ACTIVATION is None else WIDTH // 2
    program, across, each = tl.program_id(0), tl.cdiv(out_width, COLUMNS), tl.arange(0, SPAN)
    programs = tl.cdiv(tl.load(sizes + each, mask=each < EXPERTS, other=0), HEIGHT) * across
    earlier = tl.cumsum(programs, 0) <= program
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    size = tl.load(sizes + expert)
    top, left = place_tile(program - tl.sum(tl.where(earlier, programs, 0)), tl.cdiv(size, HEIGHT), across, HEIGHT)
    place = top + tl.arange(0, HEIGHT)
    live = place < size
    pair = tl.load(order + tl.load(firsts + expert) + place, mask=live, other=0)
    row, tile = (pair // PAIRS_PER_ROW).to(tl.int64), expert * (padded_outputs // WIDTH) + left
    if KIND is None:
        total = tile_product(x, row, live, panels, tile, depth, 0, depth // DEPTH, DEPTH, PANEL, HEIGHT, WIDTH)
    else:
        total = quantized_product(
            x, x_scales, row, live, panels, scales, zeros, row_scales, tile, depth,
            x_height, KIND, BITS, GROUP, SCALE, OPERAND, DEPTH, PANEL, HEIGHT, WIDTH, STAGES, UNROLL,
        )  # fmt: skip
    result = finish_tile(total, bias, tile, ACTIVATION, ALPHA, LIMIT, x_scales is not None, HEIGHT, WIDTH)
    store_tile(out, pair.to(tl.int64), live, left, result, out_width, out_stride, out_stride, COLUMNS)


def _programs(tile: Tile, rows: int, mixture: Mixture, matrix: Matrix) -> int:
    """The most that any routing needs: each expert that has pairs may end with a tile of one."""
    pairs = rows * mixture.top_k
    down = (pairs + min(pairs, mixture.experts) * (tile.height - 1)) // tile.height
    return down * -(-matrix.outputs // tile.width)


def _choose_tile(chip: Chip, rows: int, mixture: Mixture, matrix: Matrix) -> Tile:
    """The largest tile that an expert's fair share of the pairs fills by half. All use one kind of instruction."""
    plain = [tile for tile in _TILES if tile.height >= 64 or not chip.tall_instructions]
    chosen, *larger = quantized_tiles(matrix.quantization) if matrix.quantization else plain
    share = rows * mixture.top_k / mixture.experts
    for tile in larger:
        if tile.height <= 2 * share and _programs(tile, rows, mixture, matrix) >= chip.processors:
            chosen = tile
    return chosen._replace(stages=stages_for(chip, chosen, _programs(chosen, rows, mixture, matrix), 2, matrix))


def choose_tiles(chip: Chip, rows: int, experts: Experts) -> tuple[Tile, Tile]:
    mixture = experts.mixture
    return _choose_tile(chip, rows, mixture, experts.gate_up), _choose_tile(chip, rows, mixture, experts.down)


def _multiply(
    gpu: Gpu,
    rows: int,
    experts: Experts,
    x: Buffer,
    rounded: Rounded | None,
    matrix: Matrix,
    activation: Activation | ClampedGate | None,
    out: Buffer,
) -> None:
    mixture, work = experts.mixture, experts.workspace
    tile = _choose_tile(gpu.chip, rows, mixture, matrix)
    clamp = activation if isinstance(activation, ClampedGate) else None
    gpu.launch(
        expert_matmul_kernel,
        (_programs(tile, rows, mixture, matrix),),
        *(
            work.order,
            work.firsts,
            work.sizes,
            rounded.integers if rounded else x.values,
            matrix.panels,
            matrix.bias,
            out.values,
        ),
        *(x.stride, len(matrix.panels) // mixture.experts, out.width, out.stride),
        **quantized_arguments(matrix, rounded, tile),
        PAIRS_PER_ROW=1 if x is work.inner else mixture.top_k,
        EXPERTS=mixture.experts,
        SPAN=power_of_two(mixture.experts),
        ACTIVATION="clamped" if clamp else activation,
        ALPHA=clamp and float(clamp.alpha),
        LIMIT=clamp and float(clamp.limit),
        DEPTH=DEPTH,
        PANEL=PANEL,
        HEIGHT=tile.height,
        WIDTH=tile.width,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _route(gpu: Gpu, count: Tensor, rows: int, logits: Buffer, experts: Experts) -> None:
    """The tile and the warps follow from the number of experts alone."""
    mixture, work = experts.mixture, experts.workspace
    span = power_of_two(mixture.experts)
    height = min(max(512 // span, 4), 16)
    gpu.launch(
        routing.route_kernel,
        (-(-rows // height),),
        *(count, logits.values, experts.scales, work.chosen, work.weights),
        EXPERTS=mixture.experts,
        TOP_K=mixture.top_k,
        NORMALISE=mixture.normalise,
        EXACT=experts.exact,
        STRIDE=logits.stride,
        HEIGHT=height,
        SPAN=span,
        num_warps=4,
    )
    gpu.launch(
        routing.group_kernel,
        (mixture.experts,),
        *(count, work.chosen, work.order, work.firsts, work.sizes),
        TOP_K=mixture.top_k,
        CHUNK=min(power_of_two(len(work.chosen)), _GROUP_CHUNK),
        num_warps=8,
    )


def _combine(
    gpu: Gpu, count: Tensor, rows: int, logits: Buffer, experts: Experts, shared: Buffer | None, out: Buffer
) -> None:
    mixture, work = experts.mixture, experts.workspace
    span = min(power_of_two(out.width), 1024)
    height = min(1024 // span, 16)
    gpu.launch(
        routing.combine_kernel,
        (-(-rows // height) * -(-out.width // span),),
        *(count, work.terms.values, work.weights, logits.values, shared and shared.values, out.values),
        EXPERTS=mixture.experts,
        TOP_K=mixture.top_k,
        LOGITS_STRIDE=logits.stride,
        WIDTH=out.width,
        STRIDE=out.stride,
        HEIGHT=height,
        SPAN=span,
        num_warps=4,
    )


def mix_experts(
    gpu: Gpu, count: Tensor, rows: int, x: Buffer, logits: Buffer, experts: Experts, shared: Buffer | None, out: Buffer
) -> None:
    """`count` points at the number of live rows, which is at most `rows`."""
    mixture, work = experts.mixture, experts.workspace
    _route(gpu, count, rows, logits, experts)
    rounded = work.row_rounder(count, rows, x, experts.gate_up) if experts.exact else None
    _multiply(gpu, rows, experts, x, rounded, experts.gate_up, mixture.activation, work.inner)
    rounded = work.pair_rounder(count, rows, work.inner, experts.down, mixture.top_k) if experts.exact else None
    _multiply(gpu, rows, experts, work.inner, rounded, experts.down, None, work.terms)
    _combine(gpu, count, rows, logits, experts, shared, out)
