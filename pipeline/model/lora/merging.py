"""Merges an adapter into each weight as it is read, to the same bits on every machine.

The one sum that a library orders is B @ A, so it is made exact. Each row of B and each column of A is rounded to
whole multiples of a power of two, with so few bits that no partial sum of their products needs more than the 53 of
a float64: 24 bits below the largest element at rank 32, and 22 at rank 512. An exact sum has no order.

The rest is PEFT's merge, one IEEE operation at a time: round the product to float32, multiply by the scale, add the
weight, and round to the weight's own dtype.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.layers.parameters import Shape
from pipeline.model.lora.changes import Change, PieceChange
from pipeline.model.tensor_files import StoredTensor
from pipeline.model.weights import Weights

_FLOAT64_BITS = 53
_ELEMENTS_AT_ONCE = 1 << 18  # so that the wider copies stay in the processor's cache


def merged(base: Weights, pieces: Mapping[str, PieceChange]) -> Weights:
    def read(name: str, shape: Shape) -> Any:
        if name not in pieces:
            return base(name, shape)
        weight = base(pieces[name].source, shape)
        assert isinstance(weight, Tensor)
        return _changed(weight, pieces[name])

    return read


def _changed(weight: Tensor, piece: PieceChange) -> Tensor:
    change, dtype = piece.change, weight.dtype
    if change.values:
        weight = _finite(change.values.read()[piece.where], change.values).to(dtype)
    if change.token_rows:
        weight = weight.index_copy(0, torch.tensor(change.tokens), _read(change.token_rows).to(dtype))
    if change.added_bias:
        weight = (weight.float() + _read(change.added_bias) * change.scale).to(dtype)
    if change.a and change.b:
        left, right = _factors(change.a, change.b, piece)
        result = torch.empty_like(weight)
        if weight.dim() == 2:
            _add_product(weight, left, right, change, result)
        else:
            for expert in range(len(weight)):
                _add_product(weight[expert], left[expert], right[expert], change, result[expert])
        return result
    return weight


def _read(tensor: StoredTensor) -> Tensor:
    return _finite(tensor.read(), tensor).float()


def _finite(values: Tensor, of: StoredTensor) -> Tensor:
    if not values.isfinite().all():
        raise UsageError(f"{of.name} in {of.file} has NaN or infinity. Use a checkpoint from before training diverged.")
    return values


def _factors(a: StoredTensor, b: StoredTensor, piece: PieceChange) -> tuple[Tensor, Tensor]:
    """Two matrices, or stacks of them, whose product lies as the piece does."""
    left, right = b.read(), a.read()
    if len(piece.entry.shape) == 3:
        experts = piece.entry.shape[0]
        left, right = left.unflatten(1, (-1, experts)).permute(2, 0, 1), right.unflatten(0, (experts, -1))
    if piece.entry.inputs_first or piece.change.kind == "embedding":
        left, right = right.mT, left.mT
    return _finite(left[piece.where], b), _finite(right[piece.where[:1]], a)  # an index is an expert and some rows


def _add_product(weight: Tensor, left: Tensor, right: Tensor, change: Change, result: Tensor) -> None:
    left, right = exact_factors(left, right)
    magnitudes = _read(change.magnitudes) if change.magnitudes else None
    height = max(_ELEMENTS_AT_ONCE // weight.shape[1], 1)
    for first in range(0, len(weight), height):
        rows = slice(first, first + height)
        delta = (left[rows] @ right).float().mul_(change.scale)
        if change.kind != "linear":  # PEFT rounds these before it adds them
            delta = delta.to(weight.dtype).float()
        total = delta.add_(weight[rows])
        if magnitudes is not None:
            total *= (magnitudes[rows] / _lengths(total))[:, None]
        result[rows] = total


def exact_factors(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """In float64, rounded so that their product is exact in any order."""
    rank = left.shape[1]
    bits = (_FLOAT64_BITS - (rank - 1).bit_length()) // 2
    return _rounded(left, 1, bits), _rounded(right, 0, bits)


def _rounded(factor: Tensor, axis: int, bits: int) -> Tensor:
    """Along the axis, as whole numbers within ±2**bits times one power of two."""
    values = factor.double().numpy()
    _, exponents = np.frexp(np.abs(values).max(axis, keepdims=True))
    unit = np.ldexp(1.0, exponents - bits)
    return torch.from_numpy(np.rint(values / unit) * unit)


def _lengths(rows: Tensor) -> Tensor:
    """The squares are added from left to right in float64, since `sum` and `norm` choose their own order."""
    totals = np.square(rows.numpy(), dtype=np.float64).cumsum(1)[:, -1]
    return torch.from_numpy(np.sqrt(totals).astype(np.float32))
