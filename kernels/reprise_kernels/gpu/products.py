"""All that a GPU does with weight matrices: packing them, their products, and the lookup of their rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from reprise_kernels.gpu import invariance, matmul, rowwise, storage
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.experts import Experts, Workspace, mix_experts, new_workspace, pack_experts
from reprise_kernels.gpu.storage import Buffer, Matrix
from reprise_kernels.interface import Activation, ExpertWeights, Limits, Mixture, Rows
from reprise_kernels.quantized import Weight


class Products:
    """In a launch, `count` points at the number of live rows, which is at most the bucket's `rows`.

    Each kind of product is proven at its first call. A pass runs once before it is recorded, so that is in no graph.
    """

    def __init__(
        self, gpu: Gpu, dtype: torch.dtype, limits: Limits, bucket_sizes: dict[Rows, set[int]], *, exact: bool
    ) -> None:
        self._gpu, self._dtype, self._limits, self._bucket_sizes, self._exact = gpu, dtype, limits, bucket_sizes, exact
        self._scratch = matmul.new_scratch(gpu)
        self._proven: set[Hashable] = set()
        self._workspaces: dict[Mixture, Workspace] = {}

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None) -> Matrix:
        return storage.pack_matrix(self._gpu, self._dtype, parts, bias)

    def gated_matrix(self, gate: Weight, up: Weight) -> Matrix:
        return storage.pack_matrix(self._gpu, self._dtype, [gate, up], alternate=True)

    def experts(self, mixture: Mixture, weights: Iterable[ExpertWeights], scales: Tensor) -> Experts:
        if mixture not in self._workspaces:
            self._workspaces[mixture] = new_workspace(self._gpu, self._dtype, mixture, self._limits)
        gate_up, down = pack_experts(self._gpu, self._dtype, mixture, weights)
        return Experts(mixture, gate_up, down, scales, self._workspaces[mixture])

    def embed(self, step: Tensor, rows: int, matrix: Matrix, scale: float, out: Buffer) -> None:
        rowwise.embed(self._gpu, step, rows, matrix, scale, out)

    def multiply(
        self, count: Tensor, rows: int, x: Buffer, matrix: Matrix, activation: Activation | None, out: Buffer
    ) -> None:
        if (x.width, out.width * (2 if activation else 1)) != (matrix.inputs, matrix.outputs):
            raise ValueError(
                f"A matrix [{matrix.outputs}, {matrix.inputs}] cannot take {x.width} columns to {out.width}."
            )
        kind = (x.values.dtype, x.width, matrix.bias is None, activation, out.values.dtype, out.width, out.rows)
        if kind not in self._proven:
            invariance.prove_matmul(self._gpu, self._bucket_sizes[out.rows], x, matrix, activation, self._scratch, out)
            self._proven.add(kind)
        if rows:
            matmul.multiply(self._gpu, count, rows, x, matrix, activation, self._scratch, out)

    def mix_experts(
        self, count: Tensor, rows: int, x: Buffer, logits: Buffer, experts: Experts, shared: Buffer | None, out: Buffer
    ) -> None:
        kind = (experts.mixture, experts.down.bias is None, out.rows)
        if kind not in self._proven:
            invariance.prove_experts(self._gpu, self._bucket_sizes[out.rows], experts)
            self._proven.add(kind)
        if rows:
            mix_experts(self._gpu, count, rows, x, logits, experts, shared, out)
