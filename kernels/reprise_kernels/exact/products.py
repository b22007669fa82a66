"""Products of integers. A group's sum is below 2**24, so it is exact on any hardware and has no order."""

from __future__ import annotations

import numpy as np
import torch

from reprise_kernels.exact.fused import fma
from reprise_kernels.interface import Floats, Ints
from reprise_kernels.quantized import LARGEST_ACTIVATION, Weight, as_integers, round_groups


def linear(x: Floats, weight: Weight, bias: Floats | None = None) -> Floats:
    """Rows [T, K] times one part of a matrix. The activations are rounded in the weight's own order and groups."""
    weight = as_integers(weight)
    inputs = torch.from_numpy(x if weight.order is None else x[:, weight.order.numpy()])
    x_integers, x_scales = (one.numpy() for one in round_groups(inputs, weight.group, LARGEST_ACTIVATION))
    integers, scales = weight.values().numpy(), weight.whole_scales().numpy()
    total = np.zeros((len(x), len(weight)), np.float32)
    for index in range(scales.shape[1]):
        columns = slice(index * weight.group, (index + 1) * weight.group)
        sums = x_integers[:, columns].astype(np.int64) @ integers[:, columns].astype(np.int64).T
        total = fma(sums, x_scales[:, index, None] * scales[:, index], total)
    return total if bias is None else total + bias


def embed(tokens: Ints, weight: Weight, scale: float) -> Floats:
    return as_integers(weight)[torch.from_numpy(tokens).long()].dequantized().numpy() * np.float32(scale)
