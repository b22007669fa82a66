"""What treats each row alone: norms, activations, gates and the soft cap."""

from __future__ import annotations

import numpy as np

from reprise_kernels.exact.arithmetic import exp, lane_dot
from reprise_kernels.exact.fused import fma
from reprise_kernels.interface import Activation, ClampedGate, Floats, GateFunction


def rms_norm(x: Floats, weight: Floats | None, eps: float) -> Floats:
    normed = x * (1 / np.sqrt(lane_dot(x, x) / x.shape[-1] + eps))
    return normed if weight is None else normed * weight


def add_norm(
    residual: Floats,
    delta: Floats | None,
    delta_weight: Floats | None,
    weight: Floats | None,
    eps: float,
    scale: float = 1.0,
) -> tuple[Floats, Floats]:
    """The new residual and the output."""
    if delta is not None:
        residual = (residual + (delta if delta_weight is None else rms_norm(delta, delta_weight, eps))) * scale
    return residual, residual if weight is None else rms_norm(residual, weight, eps)


def _divisor(gate: Floats, function: GateFunction) -> Floats:
    """GELU's tanh form is x * sigmoid(2u), where u is the argument of its tanh."""
    return exp(gate * fma(gate * gate, -0.07135481627, -1.5957691216) if function == "gelu_tanh" else -gate) + 1


def sigmoid(x: Floats) -> Floats:
    return np.float32(1) / _divisor(x, "sigmoid")


def silu(x: Floats) -> Floats:
    return x / _divisor(x, "silu")


def activate(gate: Floats, up: Floats, activation: Activation | ClampedGate) -> Floats:
    """What a gated MLP makes of its two products."""
    if isinstance(activation, ClampedGate):
        gate, up = np.minimum(gate, activation.limit), np.clip(up, -activation.limit, activation.limit)
        return gate / (exp(gate * -activation.alpha) + 1) * (up + 1)
    return gate / _divisor(gate, activation) * up


def apply_gate(gate: Floats, function: GateFunction, x: Floats) -> Floats:
    """Unlike `activate`, this divides last."""
    return (x if function == "sigmoid" else x * gate) / _divisor(gate, function)


def soft_cap(x: Floats, cap: float) -> Floats:
    power = exp(x * (2 / cap))
    return np.where(np.isfinite(x), (power - 1) / (power + 1) * cap, np.nan)
