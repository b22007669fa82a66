"""What each kernel computes, in plain float64 torch, for one sequence with no paging. An oracle for checks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reprise_kernels import noise
from reprise_kernels.interface import (
    L2_EPS,
    NOT_FINITE,
    NOTHING_ALLOWED,
    Activation,
    ClampedGate,
    DeltaHeads,
    DeltaWeights,
    ExpertWeights,
    Mixture,
    SamplingMetadata,
)
from reprise_kernels.quantized import Quantized, Weight


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Quantized):
        weight = weight.dequantized()
    return functional.linear(x.double(), weight.double(), None if bias is None else bias.double())


def _activate(gate: Tensor, up: Tensor, activation: Activation | ClampedGate) -> Tensor:
    if isinstance(activation, ClampedGate):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
    return up * (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh"))


def gated(x: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return _activate(linear(x, gate), linear(x, up), activation)


def mix_experts(
    x: Tensor,
    logits: Tensor,
    mixture: Mixture,
    experts: Sequence[ExpertWeights],
    scales: Tensor | None = None,
    shared: Tensor | None = None,
) -> Tensor:
    """Every row goes through every expert, and those that were not chosen weigh nothing."""
    routing = logits[:, : mixture.experts].double()
    passed_over = routing.argsort(dim=1, descending=True, stable=True)[:, mixture.top_k :]
    if mixture.normalise:
        routing = routing.scatter(1, passed_over, -torch.inf)
    weights = routing.softmax(1).scatter(1, passed_over, 0) * (1 if scales is None else scales)
    out = torch.zeros_like(x).double()
    for expert, weight in zip(experts, weights.T, strict=True):
        gate_bias, up_bias, down_bias = expert.biases or (None, None, None)
        inner = _activate(linear(x, expert.gate, gate_bias), linear(x, expert.up, up_bias), mixture.activation)
        out += weight[:, None] * linear(inner, expert.down, down_bias)
    return out if shared is None else out + logits[:, mixture.experts :].double().sigmoid() * shared


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate heads [T, H, size] by their rows [T, 2, pairs] of a rotary table."""
    pairs = angles.shape[-1]
    cos, sin = angles.double()[:, None].unbind(2)
    first, second, rest = x.double().split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int, sinks: Tensor | None = None
) -> Tensor:
    """Causal attention of queries [T, H, size] over keys and values [T, KV, size]."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group, 1) for x in (keys, values))
    scores = torch.einsum("thd,shd->hts", queries.double(), keys) * scale
    age = torch.arange(len(queries))[:, None] - torch.arange(len(keys))
    scores = scores.masked_fill((age < 0) | (age >= (window or len(keys))), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.double()[:, None, None])
    return torch.einsum("hts,shd->thd", (scores - total).exp(), values)


def delta_net(x: Tensor, heads: DeltaHeads, weights: DeltaWeights, eps: float) -> Tensor:
    """Gated DeltaNet over rows [T, inputs + gates], from the empty state."""
    channels, b, a, z = x.double().split([heads.channels, heads.value, heads.value, heads.value * heads.value_size], 1)
    windows = functional.pad(channels, (0, 0, heads.taps - 1, 0)).unfold(0, heads.taps, 1)
    mixed = functional.silu((windows * weights.convolution.T).sum(-1))
    q, k, v = mixed.tensor_split([heads.key * heads.key_size, 2 * heads.key * heads.key_size], 1)
    q, k = (one.unflatten(1, (heads.key, -1)).repeat_interleave(heads.value // heads.key, 1) for one in (q, k))
    q, k = (one * torch.rsqrt(one.square().sum(-1, keepdim=True) + L2_EPS) for one in (q, k))
    v, z = (one.unflatten(1, (heads.value, -1)) for one in (v, z))
    decay = torch.exp(-weights.log_rates.double().exp() * functional.softplus(a + weights.step_biases))
    state, read = v.new_zeros(heads.value, heads.key_size, heads.value_size), torch.empty_like(v)
    for t in range(len(x)):
        state = state * decay[t, :, None, None]
        update = (v[t] - torch.einsum("hk,hkv->hv", k[t], state)) * b[t, :, None].sigmoid()
        state = state + torch.einsum("hk,hv->hkv", k[t], update)
        read[t] = torch.einsum("hk,hkv->hv", q[t], state) * heads.key_size**-0.5
    return (rms_norm(read, weights.norm, eps) * functional.silu(z)).flatten(1)


def philox(counter: list[np.ndarray], key: int) -> list[np.ndarray]:
    """Philox4x32 on four uint64 arrays of 32-bit words."""
    low = 0xFFFFFFFF
    a, b, c, d = counter
    for turn in range(noise.PHILOX_ROUNDS):
        first = (key + turn * noise.PHILOX_KEY_STEPS[0]) & low
        second = ((key >> 32) + turn * noise.PHILOX_KEY_STEPS[1]) & low
        left, right = a * noise.PHILOX_MULTIPLIERS[0], c * noise.PHILOX_MULTIPLIERS[1]
        a, b, c, d = (right >> 32) ^ b ^ first, right & low, (left >> 32) ^ d ^ second, left & low
    return [a, b, c, d]


def gumbel(seed: int, index: int, size: int) -> Tensor:
    token = np.arange(size, dtype=np.uint64)
    words = np.stack(philox([token // 64 * 16 + token % 16, token * 0 + index, token * 0, token * 0], seed))
    uniform = (words[token // 16 % 4, token].astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-32)
    return -torch.log(-torch.log1p(-torch.from_numpy(uniform).double().clamp(max=noise.BELOW_ONE)))


def edited(logits: Tensor, sampling: SamplingMetadata, row: int) -> Tensor:
    """One row of logits after its edits and its mask."""
    x = logits.double().clone()
    for edit in range(sampling.edit_starts[row], sampling.edit_starts[row + 1]):
        token, (bias, repetition, penalty) = sampling.edit_tokens[edit], sampling.edit_values[edit].tolist()
        value = x[token] + bias
        x[token] = (value / repetition if value > 0 else value * repetition) - penalty
    if sampling.mask_rows[row] >= 0:
        allowed = np.unpackbits(sampling.masks[sampling.mask_rows[row]].view(np.uint8), bitorder="little")
        x[torch.from_numpy(allowed[: len(x)] == 0)] = -torch.inf
    return x


def filtered(x: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Logits over the temperature, less their maximum, with -inf for the tokens that a filter removes."""
    ranked, order = x.double().sort(descending=True, stable=True)
    ranked = (ranked - ranked[0]) / temperature
    ranked[ranked.exp() < min_p] = -torch.inf
    if top_k:
        ranked[top_k:] = -torch.inf
    if top_p < 1:
        mass = ranked.softmax(0)
        ranked[mass.cumsum(0) - mass >= top_p] = -torch.inf
    return torch.empty_like(ranked).scatter(0, order, ranked)


def pick(logits: Tensor, sampling: SamplingMetadata, row: int) -> int:
    if not logits.isfinite().all():
        return NOT_FINITE
    x = edited(logits, sampling, row)
    if x.max() == -torch.inf:
        return NOTHING_ALLOWED
    if sampling.temperature[row] > 0:
        top_k, top_p, min_p = int(sampling.top_k[row]), float(sampling.top_p[row]), float(sampling.min_p[row])
        x = filtered(x, float(sampling.temperature[row]), top_k, top_p, min_p)
        x += gumbel(int(sampling.seeds[row]), int(sampling.indices[row]), len(x))
    return int(x.argmax())
