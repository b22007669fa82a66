"""All that a GPU does with weight matrices: packing them, their products, and the lookup of their rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from reprise_kernels.gpu import embedding, invariance, matmul
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.experts import Experts, Workspace, fill_experts, mix_experts, new_workspace, pack_experts
from reprise_kernels.gpu.packing import Packer
from reprise_kernels.gpu.storage import Buffer, Matrix
from reprise_kernels.interface import Activation, ExpertWeights, Limits, Mixture, Rows
from reprise_kernels.overwriting import parts_by_run
from reprise_kernels.quantized import Weight, runs

Runs = list[Matrix]  # a matrix, cut where the storage of its parts changes


def _variant(matrix: Matrix) -> Hashable:
    """What the kernels of its product are compiled for."""
    stored = matrix.quantization or ()
    fields = (field.dtype if isinstance(field, Tensor) else field for field in stored)
    return matrix.outputs, matrix.inputs, matrix.bias is None, *fields


class Products:
    """In a launch, `count` points at the number of live rows, which is at most the bucket's `rows`.

    Each kind of product is proven at its first call. A pass runs once before it is recorded, so that is in no graph.
    """

    def __init__(
        self, gpu: Gpu, dtype: torch.dtype, limits: Limits, bucket_sizes: dict[Rows, set[int]], *, exact: bool
    ) -> None:
        if exact:
            invariance.require_unfused_pairs(gpu)
        self._gpu, self._limits, self._bucket_sizes, self._exact = gpu, limits, bucket_sizes, exact
        self._activations = torch.float32 if exact else dtype
        self._packer = Packer(gpu, dtype, exact)
        self._scratch = matmul.new_scratch(gpu, max(limits.tokens, limits.outputs))
        self._proven: set[Hashable] = set()
        self._workspaces: dict[Mixture, Workspace] = {}

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None) -> Runs:
        alike = runs([self._packer.stored(part) for part in parts])
        heights = [sum(len(part) for part in run) for run in alike]
        biases = [None] * len(alike) if bias is None else bias.split(heights)
        return [self._pack(run, own_bias) for run, own_bias in zip(alike, biases, strict=True)]

    def gated_matrix(self, gate: Weight, up: Weight) -> Runs:
        return [self._pack([self._packer.stored(gate), self._packer.stored(up)], None, alternate=True)]

    def _pack(self, parts: Sequence[Weight], bias: Tensor | None, *, alternate: bool = False) -> Matrix:
        matrix = self._packer.matrix(parts, bias, alternate=alternate)
        if self._exact:
            self._scratch.rounder.reserve(matrix)
        return matrix

    def experts(self, mixture: Mixture, weights: Iterable[ExpertWeights], scales: Tensor) -> Experts:
        if mixture not in self._workspaces:
            rounder = self._scratch.rounder
            self._workspaces[mixture] = new_workspace(self._gpu, self._activations, mixture, self._limits, rounder)
        work = self._workspaces[mixture]
        gate_up, down = pack_experts(self._packer, mixture, weights)
        if self._exact:
            work.row_rounder.reserve(gate_up)
            work.pair_rounder.reserve(down)
        return Experts(mixture, gate_up, down, scales, work)

    def overwrite_matrix(self, matrix: Runs, parts: Sequence[Weight], bias: Tensor | None) -> None:
        firsts = list(accumulate((run.outputs for run in matrix[:-1]), initial=0))
        for run, first, own in zip(matrix, firsts, parts_by_run(parts, firsts), strict=True):
            self._packer.overwrite(run, slice(0, len(run.panels)), own)
            if run.bias is not None and bias is not None:
                run.bias[: run.outputs].copy_(bias[first : first + run.outputs])

    def overwrite_gated_matrix(self, matrix: Runs, gate: Weight, up: Weight) -> None:
        [run] = matrix
        self._packer.overwrite(run, slice(0, len(run.panels)), [gate, up], alternate=True)

    def overwrite_experts(self, experts: Experts, mixture: Mixture, weights: Iterable[ExpertWeights]) -> None:
        fill_experts(self._packer, mixture, experts.gate_up, experts.down, weights)

    def embed(self, step: Tensor, rows: int, matrix: Runs, scale: float, out: Buffer) -> None:
        [run] = matrix
        embedding.embed(self._gpu, step, rows, run, scale, out)

    def multiply(
        self, count: Tensor, rows: int, x: Buffer, matrix: Runs, activation: Activation | None, out: Buffer
    ) -> None:
        outputs, inputs, pairing = sum(run.outputs for run in matrix), matrix[0].inputs, 2 if activation else 1
        if (x.width, out.width * pairing) != (inputs, outputs):
            raise ValueError(f"A matrix [{outputs}, {inputs}] cannot take {x.width} columns to {out.width}.")
        first, sizes = 0, self._bucket_sizes[out.rows]
        for run in matrix:
            kind = (x.values.dtype, _variant(run), activation, out.values.dtype, out.width, first, out.rows)
            if kind not in self._proven:
                invariance.prove_matmul(self._gpu, sizes, x, run, activation, self._scratch, out, first)
                self._proven.add(kind)
            if rows:
                columns = out.columns(first, run.outputs // pairing)
                matmul.multiply(self._gpu, count, rows, x, run, activation, self._scratch, columns)
            first += run.outputs

    def mix_experts(
        self, count: Tensor, rows: int, x: Buffer, logits: Buffer, experts: Experts, shared: Buffer | None, out: Buffer
    ) -> None:
        kind = (experts.mixture, _variant(experts.gate_up), _variant(experts.down), out.rows)
        if kind not in self._proven:
            invariance.prove_experts(self._gpu, self._bucket_sizes[out.rows], experts)
            self._proven.add(kind)
        if rows:
            mix_experts(self._gpu, count, rows, x, logits, experts, shared, out)
