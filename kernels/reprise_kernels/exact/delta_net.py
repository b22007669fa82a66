"""Gated DeltaNet for one whole sequence, token by token."""

from __future__ import annotations

import numpy as np

from reprise_kernels.exact.arithmetic import chain_matmul, exp, lane_dot, log, log_of_parts
from reprise_kernels.exact.fused import fma
from reprise_kernels.exact.rowwise import rms_norm, sigmoid, silu
from reprise_kernels.interface import L2_EPS, DeltaHeads, DeltaWeights, Floats


def softplus(x: Floats) -> Floats:
    """max(x, 0) + log(1 + e), where e = exp(-|x|). A small e would lose its digits in 1 + e."""
    e = exp(-np.abs(x))
    return np.where(x > 0, x, 0) + np.where(e > 0.4, log(e + 1), log_of_parts(e, np.zeros_like(e)))


def convolve(channels: Floats, taps: Floats) -> Floats:
    """One chain, from the oldest input to the token's own."""
    padded, total = np.pad(channels, [(len(taps) - 1, 0), (0, 0)]), np.zeros_like(channels)
    for index, tap in enumerate(taps):
        total = fma(padded[index : index + len(channels)], tap, total)
    return total


def _unit(x: Floats, divisor: int) -> Floats:
    """Scaled to length 1 / sqrt(divisor)."""
    scale: Floats = np.reciprocal(np.sqrt((lane_dot(x, x) + L2_EPS) * divisor))
    return x * scale


def delta_net(x: Floats, heads: DeltaHeads, weights: DeltaWeights, eps: float) -> Floats:
    """Rows [T, inputs + gates], from the empty state."""
    taps, log_rates, step_biases, norm = (one.numpy() for one in weights)
    channels, b, a, z = np.split(x, [heads.channels, heads.channels + heads.value, heads.inputs], axis=1)
    key_width = heads.key * heads.key_size
    q, k, v = np.split(silu(convolve(channels, taps)), [key_width, 2 * key_width], axis=1)
    # Each is [T, value heads, 1, size], so that a head is a row vector.
    q, k = (one.reshape(len(x), heads.key, 1, -1).repeat(heads.value // heads.key, axis=1) for one in (q, k))
    v, z = (one.reshape(len(x), heads.value, 1, -1) for one in (v, z))
    q, k = _unit(q, heads.key_size), _unit(k, 1)
    beta = sigmoid(b)[..., None, None]
    decay = exp(-exp(log_rates) * softplus(a + step_biases))[..., None, None]

    state, read = np.zeros((heads.value, heads.key_size, heads.value_size), np.float32), np.empty_like(v)
    for t in range(len(x)):
        update = (v[t] - chain_matmul(k[t], state) * decay[t]) * beta[t]
        read[t] = fma(update, lane_dot(q[t], k[t]), chain_matmul(q[t], state) * decay[t])
        state = fma(state, decay[t], k[t].transpose(0, 2, 1) * update)
    return (rms_norm(read, norm, eps) * silu(z)).reshape(len(x), -1)
