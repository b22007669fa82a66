"""Gated DeltaNet, token by token, so that no chunking can change a sum. All of it is float32.

A task is one walk (`walks.py`) for one key head and its group of value heads. Their part of a state slot is the
convolution's last inputs, [taps - 1, channels], and then each value head's matrix S as strips [key size, 32 values].
A strip stays in the first-level cache while a run of tokens passes over it, and goes to memory once.

Order of summation, for each token:
- A convolution is one chain of fused multiply-adds, from the oldest input to the token's own.
- `q . q`, `k . k` and `q . k` are each 16 chains, added by `total`, as in `rms_norm`.
- Each element of `k S` and `q S` is one chain over the key's elements, with the S from before the token. Then
  `u = (v - decay * k S) * beta`, the output is `fma(u, q . k, decay * q S)`, and S becomes `fma(S, decay, k * u)`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu.arithmetic import exp, log, log_of_parts
from reprise_kernels.cpu.program import Count, Program, kernel
from reprise_kernels.cpu.rowwise import rms_norm
from reprise_kernels.cpu.simd import F32, I32, LANES, Vec, at, floats, fma, lanes, load, prefetch, store, total, where
from reprise_kernels.cpu.storage import Activations, round_up, table, zeros
from reprise_kernels.interface import L2_EPS, DeltaHeads, DeltaWeights, Limits
from reprise_kernels.walks import CONTINUE, KEEP, READ, ROW, VISIT_WORDS, WRITE

_STRIP = 2 * LANES
_RUN = LANES  # the most visits that are prepared at once: a vector holds their decays


class _Layout(NamedTuple):
    """Of what a task works on. Its channels are a query, a key and the group's values, each padded with zeros."""

    group: int
    key_span: int
    value_span: int
    channels: int
    part: int  # floats in its part of a slot

    @staticmethod
    def of(heads: DeltaHeads) -> _Layout:
        group = heads.value // heads.key
        key_span, value_span = round_up(heads.key_size, LANES), round_up(heads.value_size, _STRIP)
        channels = 2 * key_span + group * value_span
        part = (heads.taps - 1) * channels + group * value_span * heads.key_size
        return _Layout(group, key_span, value_span, channels, part)


class Weights(NamedTuple):
    convolution: np.ndarray  # [key heads, taps, a task's channels]
    log_rates: np.ndarray
    step_biases: np.ndarray
    norm: np.ndarray


class States(NamedTuple):
    slots: np.ndarray  # [1 + slots, key heads, part]; the first stays zero, and is slot -1
    kept: np.ndarray  # [kept rows, inputs]
    heads: DeltaHeads


class _Call(NamedTuple):
    x: F32
    x_stride: int
    replaying: int
    slots: F32  # at slot 0
    kept: F32
    kept_stride: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    group: int  # from here to `part`, a `_Layout`
    key_span: int
    value_span: int
    channels: int
    part: int
    convolution: F32  # from here to `norm`, a `Weights`
    log_rates: F32
    step_biases: F32
    norm: F32
    eps: float
    out: F32
    out_stride: int


@inlined
def _copy(source: F32, target: F32, count: int) -> None:
    """Element by element, since what follows the target may be another task's."""
    for i in range(count):
        target[i] = source[i]


@inlined
def _silu(x: Vec) -> Vec:
    return x / (exp(x * -1.0) + 1.0)


@inlined
def _softplus(x: Vec) -> Vec:
    """max(x, 0) + log(1 + e), where e = exp(-|x|). A small e would lose its digits in 1 + e."""
    e = exp(where(x > 0.0, x * -1.0, x))
    return where(x > 0.0, x, 0.0) + where(e > 0.4, log(e + 1.0), log_of_parts(e, floats(0)))


@inlined
def _dot(a: F32, b: F32, span: int) -> float:
    sums = floats(0)
    for i in range(0, span, LANES):
        sums = fma(load(a, i), load(b, i), sums)
    return total(sums)


@inlined
def _gates_at(op: Any) -> int:
    """The column of `x` at which the channels end."""
    return op.key_heads * (2 * op.key_size + op.group * op.value_size)


@inlined
def _gather(op: Any, visit: I32, key_head: int, channels: F32) -> None:
    """Copy a task's channels out of a row, and keep them if the row is drafted."""
    x, kept = at(op.x, visit[ROW] * op.x_stride), at(op.kept, visit[KEEP] * op.kept_stride)
    for index in range(2 + op.group):
        if index < 2:
            column, size, span = (index * op.key_heads + key_head) * op.key_size, op.key_size, op.key_span
        else:
            column = 2 * op.key_heads * op.key_size + (key_head * op.group + index - 2) * op.value_size
            size, span = op.value_size, op.value_span
        for i in range(0, span, LANES):
            store(channels, i, where(lanes() < size - i, load(x, column + i), 0.0))
        if visit[KEEP] >= 0:
            _copy(channels, at(kept, column), size)
        channels = at(channels, span)


@inlined
def _convolve(op: Any, key_head: int, window: F32, out: F32) -> float:
    """Make a token's q, k and v from the inputs that start at `window`. Returns q . k."""
    weights = at(op.convolution, key_head * op.taps * op.channels)
    for i in range(0, op.channels, LANES):
        sums = floats(0)
        for tap in range(op.taps):
            sums = fma(load(window, tap * op.channels + i), load(weights, tap * op.channels + i), sums)
        store(out, i, sums)
    for i in range(0, op.channels, LANES):
        store(out, i, _silu(load(out, i)))
    query, key, one, eps = out, at(out, op.key_span), np.float32(1), np.float32(L2_EPS)
    query_scale = one / np.sqrt((_dot(query, query, op.key_span) + eps) * np.float32(op.key_size))
    key_scale = one / np.sqrt(_dot(key, key, op.key_span) + eps)
    for i in range(0, op.key_span, LANES):
        store(query, i, load(query, i) * query_scale)
        store(key, i, load(key, i) * key_scale)
    return _dot(query, key, op.key_span)


@inlined
def _open_gates(op: Any, visits: I32, count: int, head: int, betas: F32, decays: F32) -> None:
    """Each visit's beta and decay for one value head."""
    beta_at = _gates_at(op) + head
    step_at = beta_at + op.key_heads * op.group
    store(betas, 0, floats(0))
    store(decays, 0, floats(0))
    for index in range(count):
        visit = at(visits, index * VISIT_WORDS)
        x, kept = at(op.x, visit[ROW] * op.x_stride), at(op.kept, visit[KEEP] * op.kept_stride)
        betas[index], decays[index] = x[beta_at], x[step_at]
        if visit[KEEP] >= 0:
            kept[beta_at], kept[step_at] = x[beta_at], x[step_at]
    store(betas, 0, 1.0 / (exp(load(betas, 0) * -1.0) + 1.0))
    rate = exp(floats(op.log_rates[head])) * -1.0
    store(decays, 0, exp(rate * _softplus(load(decays, 0) + op.step_biases[head])))


@inlined
def _advance(
    old: F32, new: F32, size: int, query: F32, key: F32, value: F32, gates: tuple[float, float, float], out: F32
) -> None:
    """Take a strip past one token. Each of the two loops prefetches half of the next strip."""
    beta, decay, overlap = gates
    following = at(old, size * _STRIP)
    known_low = known_high = read_low = read_high = floats(0)
    for i in range(size):
        prefetch(following, i * LANES)
        low, high = load(old, i * _STRIP), load(old, i * _STRIP + LANES)
        known_low, known_high = fma(low, key[i], known_low), fma(high, key[i], known_high)
        read_low, read_high = fma(low, query[i], read_low), fma(high, query[i], read_high)
    update_low = (load(value, 0) - known_low * decay) * beta
    update_high = (load(value, LANES) - known_high * decay) * beta
    store(out, 0, fma(update_low, overlap, read_low * decay))
    store(out, LANES, fma(update_high, overlap, read_high * decay))
    for i in range(size):
        prefetch(following, (size + i) * LANES)
        low, high, element = load(old, i * _STRIP), load(old, i * _STRIP + LANES), key[i]
        store(new, i * _STRIP, fma(low, decay, update_low * element))
        store(new, i * _STRIP + LANES, fma(high, decay, update_high * element))


@inlined
def _gated_norm(op: Any, row: int, head: int, read: F32) -> None:
    gate = at(op.x, row * op.x_stride + _gates_at(op) + 2 * op.key_heads * op.group + head * op.value_size)
    rms_norm(read, op.value_size, op.norm, op.eps, read)
    for i in range(0, op.value_size, LANES):
        store(read, i, load(read, i) * _silu(load(gate, i)))
    _copy(read, at(op.out, row * op.out_stride + head * op.value_size), op.value_size)


@inlined
def _run(op: Any, visits: I32, count: int, key_head: int, old: F32, new: F32, scratch: F32) -> None:
    """Take a part of a state from `old` to `new`, which may be the same, over visits that follow one another."""
    betas, decays, overlaps, reads = scratch, at(scratch, _RUN), at(scratch, 2 * _RUN), at(scratch, 3 * _RUN)
    tokens = at(reads, _RUN * op.value_span)
    window, history = at(tokens, _RUN * op.channels), (op.taps - 1) * op.channels
    _copy(old, window, history)
    for index in range(count):
        _gather(op, at(visits, index * VISIT_WORDS), key_head, at(window, history + index * op.channels))
    for index in range(count):
        overlaps[index] = _convolve(op, key_head, at(window, index * op.channels), at(tokens, index * op.channels))
    _copy(at(window, count * op.channels), new, history)

    for member in range(op.group):
        head = key_head * op.group + member
        _open_gates(op, visits, count, head, betas, decays)
        for column in range(0, op.value_span, _STRIP):
            first_value = member * op.value_span + column
            source, target = at(old, history + first_value * op.key_size), at(new, history + first_value * op.key_size)
            for index in range(count):
                query, out = at(tokens, index * op.channels), at(reads, index * op.value_span + column)
                key, value = at(query, op.key_span), at(query, 2 * op.key_span + first_value)
                gates = betas[index], decays[index], overlaps[index]
                _advance(source, target, op.key_size, query, key, value, gates, out)
                source = target
        for index in range(0 if op.replaying else count):
            _gated_norm(op, visits[index * VISIT_WORDS + ROW], head, at(reads, index * op.value_span))


@kernel(_Call)
def delta_net(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op, step = arguments[0], view[0]
    walk, key_head = task // op.key_heads, task % op.key_heads
    if not op.replaying:
        walk += step.counts[Count.REPLAYS.value]
    parts, slot_size = at(op.slots, key_head * op.part), op.key_heads * op.part
    state = unstored = at(scratch, LANES)
    first, stop = step.walk_starts[walk], step.walk_starts[walk + 1]
    while first < stop:
        # A run ends at a visit that writes, and before one that reads.
        visits, count = at(step.visits, first * VISIT_WORDS), 1
        last = visits
        while count < min(_RUN, stop - first) and last[WRITE] < 0 and last[VISIT_WORDS + READ] == CONTINUE:
            last, count = at(last, VISIT_WORDS), count + 1
        old = state if visits[READ] == CONTINUE else at(parts, visits[READ] * slot_size)
        state = unstored if last[WRITE] < 0 else at(parts, last[WRITE] * slot_size)
        _run(op, visits, count, key_head, old, state, at(unstored, op.part))
        first += count


def pack_weights(heads: DeltaHeads, weights: DeltaWeights) -> Weights:
    layout, taps = _Layout.of(heads), weights.convolution.numpy()
    queries, keys, values = np.split(taps, [heads.key * heads.key_size, 2 * heads.key * heads.key_size], axis=1)

    def padded(part: np.ndarray, size: int, span: int) -> np.ndarray:
        each_head = np.pad(part.reshape(heads.taps, -1, size), [(0, 0), (0, 0), (0, span - size)])
        return each_head.reshape(heads.taps, heads.key, -1).transpose(1, 0, 2)

    parts = [padded(part, heads.key_size, layout.key_span) for part in (queries, keys)]
    convolution = np.concatenate([*parts, padded(values, heads.value_size, layout.value_span)], axis=2)
    return Weights(*map(table, (convolution, *(vector.numpy() for vector in weights[1:]))))


def new_states(slots: int, heads: DeltaHeads, limits: Limits) -> States:
    states = zeros((1 + slots, heads.key, _Layout.of(heads).part), np.float32)
    return States(states, zeros((limits.kept_rows, heads.inputs), np.float32), heads)


def record(program: Program, x: Activations, weights: Weights, states: States, eps: float, out: Activations) -> None:
    heads, layout = states.heads, _Layout.of(states.heads)
    rows = _Call(
        x=x.data,
        x_stride=x.stride,
        replaying=False,
        slots=states.slots[1:],
        kept=states.kept,
        kept_stride=heads.inputs,
        key_heads=heads.key,
        key_size=heads.key_size,
        value_size=heads.value_size,
        taps=heads.taps,
        **layout._asdict(),
        **weights._asdict(),
        eps=float(eps),
        out=out.data,
        out_stride=out.stride,
    )
    replays = rows._replace(x=states.kept, x_stride=heads.inputs, replaying=True)
    scratch = LANES + layout.part + _RUN * (3 + layout.value_span) + (2 * _RUN + heads.taps) * layout.channels
    program.add(delta_net, replays, Count.REPLAYS, 1, heads.key, scratch)
    program.add(delta_net, rows, Count.WALKS, 1, heads.key, scratch)
