"""Rotary, the KV cache's rounding and attention, for one whole sequence. Row t is the token at position t."""

from __future__ import annotations

import numpy as np

from reprise_kernels.exact.arithmetic import chain_matmul, exp, lane_sum
from reprise_kernels.exact.rowwise import rms_norm
from reprise_kernels.interface import PLAIN_QKV, Floats, QkvOptions

LARGEST_HALF = 65504.0


def stored(x: Floats) -> Floats:
    """What the KV cache gives back: the nearest finite float16, or NaN for what is not finite."""
    halves = np.clip(x, -LARGEST_HALF, LARGEST_HALF).astype(np.float16)
    return np.where(np.isfinite(x), halves, np.nan).astype(np.float32)


def rotate(x: Floats, rotary: Floats, *, pairs_halves: bool = False) -> Floats:
    """Heads [T, H, size] by a rotary table. Both products are rounded before they are added."""
    cos, sin, pairs = rotary[: len(x), None, 0], rotary[: len(x), None, 1], rotary.shape[2]
    low = np.arange(pairs)
    high = low + (x.shape[2] // 2 if pairs_halves else pairs)
    turned = x.copy()
    turned[..., low] = x[..., low] * cos - x[..., high] * sin
    turned[..., high] = x[..., high] * cos + x[..., low] * sin
    return turned


def rotate_store(
    queries: Floats,
    keys: Floats,
    values: Floats,
    rotary: Floats | None,
    norms: tuple[Floats, Floats] | None,
    eps: float,
    options: QkvOptions = PLAIN_QKV,
) -> tuple[Floats, Floats, Floats]:
    """The queries [T, H, size], and the keys and values [T, KV, size], as `attend` takes them."""
    if norms is not None:
        queries, keys = rms_norm(queries, norms[0], eps), rms_norm(keys, norms[1], eps)
    if rotary is not None:
        queries, keys = (rotate(x, rotary, pairs_halves=options.pairs_halves) for x in (queries, keys))
    if options.query_scales is not None:
        queries = queries * options.query_scales[: len(queries), None, None]
    if options.norms_values:
        values = rms_norm(values, None, eps)
    return queries, stored(keys), stored(values)


def attend(
    queries: Floats, keys: Floats, values: Floats, scale: float, window: int, sinks: Floats | None = None
) -> Floats:
    """Gives [T, H, size]. A head's output has a NaN exactly if what it attends to, or its query, makes one."""
    group = queries.shape[1] // keys.shape[1]
    queries = queries.transpose(1, 0, 2)
    keys, values = (x.repeat(group, axis=1).transpose(1, 0, 2) for x in (keys, values))
    age = np.arange(queries.shape[1])[:, None] - np.arange(keys.shape[1])
    visible = (age >= 0) & (age < (window or len(age)))

    scores = np.where(visible, chain_matmul(queries, keys.transpose(0, 2, 1)) * scale, -np.inf)
    highest = scores.max(axis=2, keepdims=True)
    weights = exp(scores - highest)
    total = lane_sum(weights)  # position t is in lane t % 16, wherever the window starts
    if sinks is not None:
        total = total + exp(sinks[:, None, None] - highest)
    # A weight of zero leaves a chain as it is, unless it meets a NaN.
    spoilt = visible @ np.isnan(values)
    weighted: Floats = np.where(spoilt, np.nan, chain_matmul(weights, np.nan_to_num(values)))
    return (weighted / total).transpose(1, 0, 2)
