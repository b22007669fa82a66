"""Gated DeltaNet, token by token, so that no chunking can change a sum. All of it is float32.

Three kernels follow the walks of `walks.py`: the convolution, the recurrence and the gated norm. Each is compiled
once for a model, and serves prefill, decoding, drafts and replays alike.

The order of summation is that of `exact/delta_net.py`. The 16-bit numerics differ only in the products with the state:
- Each element of `k S` and `q S` is summed by halves: the second half of the products is added to the first, until one
  is left.
- The output is `q S` with the new S.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels import walks
from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.arithmetic import (
    SHORTEST_CHAIN,
    chain_matmul,
    exact_exp,
    exact_log,
    inverse_rms,
    inverse_sqrt,
    lane_dot,
    log_of_parts,
    sigmoid,
    silu,
)
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.storage import Buffer, new_buffer, power_of_two
from reprise_kernels.interface import L2_EPS, DeltaHeads, DeltaWeights, Limits, Rows

_ROW, _PARENT, _READ = tl.constexpr(walks.ROW), tl.constexpr(walks.PARENT), tl.constexpr(walks.READ)
_WRITE, _KEEP, _VISIT_WORDS = tl.constexpr(walks.WRITE), tl.constexpr(walks.KEEP), tl.constexpr(walks.VISIT_WORDS)
_CONTINUE, _L2_EPS = tl.constexpr(walks.CONTINUE), tl.constexpr(L2_EPS)

_STRIP_FLOATS = 2048  # of a matrix, which one warp holds in its registers
_REPLAY_PROGRAMS = 16  # for each processor. A step's bucket says nothing of its replays, so each program takes several.


class States(NamedTuple):
    """The first slot of both kinds stays zero, and is slot -1."""

    matrices: Tensor  # [1 + slots, value head, strip, key size, a strip's values]
    histories: Tensor  # [1 + slots, taps - 1, channels] the convolution's last inputs, the latest first
    kept: Buffer  # drafted rows' inputs
    heads: DeltaHeads
    exact: bool  # whether they advance under exact-1


class Scratch(NamedTuple):
    """What passes between the three kernels. All layers share it."""

    prepared: Buffer  # q, k, v, beta and decay, each where its input lies in `x`
    read: Buffer  # q S


@triton.jit
def _walks(step: tl.tensor, replaying: tl.tensor) -> tuple:
    """The number of walks, where each starts, and the visits."""
    replays = r.header(step, r.REPLAYS)
    count = tl.where(replaying != 0, replays, r.header(step, r.WALKS))
    starts = step + r.header(step, r.WALKS_AT) + tl.where(replaying != 0, 0, replays)
    return count, starts, step + r.header(step, r.VISITS_AT)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log(1 + e), where e = exp(-|x|). A small e would lose its digits in 1 + e."""
    e = exact_exp(-tl.abs(x))
    return tl.where(x > 0.0, x, 0.0) + tl.where(e > 0.4, exact_log(e + 1.0), log_of_parts(e, tl.zeros_like(e)))


@triton.jit
def _sum_by_halves(x: tl.tensor, HALVINGS: tl.constexpr) -> tl.tensor:
    """Over the rows, in an order that no layout changes.

    `tl.sum` follows its operand's layout, and the compiler may carry a state through a loop in two layouts at once.
    The copy that it stores would then differ from the one that the outputs come from.
    """
    for _ in tl.static_range(HALVINGS):
        x = tl.sum(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), axis=0)
    return x


@triton.jit
def _read_in_chains(query: tl.tensor, TO_KEY: tl.constexpr, state: tl.tensor, KEY_SIZE: tl.constexpr) -> tuple:
    """k S, q S and q . k, given a pointer to q."""
    element = tl.arange(0, state.shape[0])[None, :]
    both = tl.load(query + tl.arange(0, 2)[:, None] * TO_KEY + element, mask=element < KEY_SIZE, other=0.0)
    recalled, known = tl.split(tl.trans(chain_matmul(both, state, tl.zeros((2, state.shape[1]), tl.float32))))
    query += tl.zeros((1, 1), tl.int32)
    return known[None, :], recalled[None, :], lane_dot(query, query + TO_KEY, tl.full((1, 1), 1, tl.int1), KEY_SIZE)


@triton.jit(do_not_specialize=["replaying"])
def convolve_kernel(
    step: tl.tensor,
    replaying: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    kept: tl.tensor,
    histories: tl.tensor,
    convolution: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    prepared: tl.tensor,
    STRIDE: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A task is one walk for one query, key or value head, HEIGHT visits at a time."""
    HEADS: tl.constexpr = 2 * KEY + VALUE
    CHANNELS: tl.constexpr = 2 * KEY * KEY_SIZE + VALUE * VALUE_SIZE
    count, starts, visits = _walks(step, replaying)
    for task in range(tl.program_id(0), count * HEADS, tl.num_programs(0)):
        first, stop, head = tl.load(starts + task // HEADS), tl.load(starts + task // HEADS + 1), task % HEADS
        value_head, element = head - 2 * KEY, tl.arange(0, SPAN)[None, :]
        is_value = value_head >= 0
        channel = tl.where(is_value, 2 * KEY * KEY_SIZE + value_head * VALUE_SIZE, head * KEY_SIZE) + element
        inside = element < tl.where(is_value, VALUE_SIZE, KEY_SIZE)
        history = histories + (TAPS - 1) * CHANNELS + channel  # of slot 0
        read = tl.load(visits + first * _VISIT_WORDS + _READ).to(tl.int64)
        past = ()  # type: tuple
        for age in tl.static_range(TAPS - 1):
            past += (tl.load(history + (read * (TAPS - 1) + age) * CHANNELS, mask=inside, other=0.0),)
        tl.debug_barrier()  # the walk may overwrite the history that it has just read

        for top in range(first, stop, HEIGHT):
            visit = top + tl.arange(0, HEIGHT)[:, None]
            live, record = visit < stop, visits + visit * _VISIT_WORDS
            row = tl.load(record + _ROW, mask=live, other=0).to(tl.int64)
            write = tl.load(record + _WRITE, mask=live, other=-1).to(tl.int64)
            keep = tl.load(record + _KEEP, mask=live, other=-1).to(tl.int64)
            window = ()  # type: tuple
            ancestor = visit  # a visit, or -1 - age for an input of the history
            for back in tl.static_range(TAPS):
                in_step = live & (ancestor >= 0)
                source = tl.load(visits + ancestor * _VISIT_WORDS + _ROW, mask=in_step, other=0).to(tl.int64)
                inputs = tl.load(x + source * x_stride + channel, mask=in_step & inside, other=0.0).to(tl.float32)
                for age in tl.static_range(back):
                    inputs = tl.where(ancestor == -1 - age, past[age], inputs)
                window += (inputs,)
                if back == 0:
                    tl.store(kept + keep * STRIDE + channel, inputs, mask=(keep >= 0) & inside)
                if back < TAPS - 1:
                    tl.store(history + (write * (TAPS - 1) + back) * CHANNELS, inputs, mask=(write >= 0) & inside)
                    parent = tl.load(visits + ancestor * _VISIT_WORDS + _PARENT, mask=in_step, other=-1)
                    ancestor = tl.where(in_step, parent, ancestor - 1)
            sums = tl.zeros((HEIGHT, SPAN), tl.float32)
            for tap in tl.static_range(TAPS):
                weights = tl.load(convolution + tap * CHANNELS + channel, mask=inside, other=0.0)
                sums = tl.fma(window[TAPS - 1 - tap], tl.broadcast_to(weights, (HEIGHT, SPAN)), sums)
            mixed, target = silu(sums), prepared + row * STRIDE
            tl.store(target + channel, mixed, mask=live & inside)

            if is_value:
                beta_at, step_at = CHANNELS + value_head, CHANNELS + VALUE + value_head
                beta_input = tl.load(x + row * x_stride + beta_at, mask=live, other=0.0)
                step_input = tl.load(x + row * x_stride + step_at, mask=live, other=0.0)
                tl.store(kept + keep * STRIDE + beta_at, beta_input, mask=keep >= 0)
                tl.store(kept + keep * STRIDE + step_at, step_input, mask=keep >= 0)
                time_step = _softplus(step_input.to(tl.float32) + tl.load(step_biases + value_head))
                decay = exact_exp(-exact_exp(tl.load(log_rates + value_head)) * time_step)
                tl.store(target + beta_at, sigmoid(beta_input.to(tl.float32)), mask=live)
                tl.store(target + step_at, decay, mask=live)
            else:
                tl.debug_barrier()  # the squares are summed from memory, and then overwritten
                squares = lane_dot(target + head * KEY_SIZE, None, live, KEY_SIZE)
                scale = inverse_sqrt((squares + _L2_EPS) * tl.where(head < KEY, KEY_SIZE, 1))
                tl.debug_barrier()
                tl.store(target + channel, mixed * scale, mask=live & inside)


@triton.jit(do_not_specialize=["replaying"])
def recur_kernel(
    step: tl.tensor,
    replaying: tl.tensor,
    prepared: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BITS: tl.constexpr,
    STRIP: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """A task is one walk for a strip of one value head's matrix, which it holds in registers."""
    KEY_SPAN: tl.constexpr = 2**KEY_BITS
    STRIPS: tl.constexpr = (VALUE_SIZE + STRIP - 1) // STRIP
    SLOT: tl.constexpr = VALUE * STRIPS * KEY_SIZE * STRIP
    CHANNELS: tl.constexpr = 2 * KEY * KEY_SIZE + VALUE * VALUE_SIZE
    count, starts, visits = _walks(step, replaying)
    element, lane = tl.arange(0, KEY_SPAN)[:, None], tl.arange(0, STRIP)[None, :]
    in_key = tl.broadcast_to(element < KEY_SIZE, (KEY_SPAN, STRIP))
    for task in range(tl.program_id(0), count * VALUE * STRIPS, tl.num_programs(0)):
        walk, strip = task // (VALUE * STRIPS), task % (VALUE * STRIPS)
        head, column = strip // STRIPS, strip % STRIPS * STRIP + lane
        query_at, value_at = head // (VALUE // KEY) * KEY_SIZE + element, head * VALUE_SIZE + column
        cells = SLOT + (strip * KEY_SIZE + element) * STRIP + lane  # of slot 0
        state = tl.zeros((KEY_SPAN, STRIP), tl.float32)
        for visit in range(tl.load(starts + walk), tl.load(starts + walk + 1)):
            record = visits + visit * _VISIT_WORDS
            row, read, write = tl.load(record + _ROW).to(tl.int64), tl.load(record + _READ), tl.load(record + _WRITE)
            token = prepared + row * STRIDE
            query = tl.load(token + query_at, mask=element < KEY_SIZE, other=0.0)
            key = tl.load(token + KEY * KEY_SIZE + query_at, mask=element < KEY_SIZE, other=0.0)
            value = tl.load(token + 2 * KEY * KEY_SIZE + value_at, mask=column < VALUE_SIZE, other=0.0)
            beta, decay = tl.load(token + CHANNELS + head), tl.load(token + CHANNELS + VALUE + head)
            if EXACT:  # given a branch, the compiler carries the state in the dot's layout too, and spills
                stored = tl.load(
                    matrices + read.to(tl.int64) * SLOT + cells, mask=in_key & (read != _CONTINUE), other=0.0
                )
                state = tl.where(read != _CONTINUE, stored, state)
            elif read != _CONTINUE:
                state = tl.load(matrices + read.to(tl.int64) * SLOT + cells, mask=in_key, other=0.0)
            decays = tl.full((KEY_SPAN, STRIP), decay, tl.float32)
            if EXACT:
                own_query = token + head // (VALUE // KEY) * KEY_SIZE
                known, recalled, overlap = _read_in_chains(own_query, KEY * KEY_SIZE, state, KEY_SIZE)
                update = (value - decay * known) * beta
                result = tl.fma(update, tl.broadcast_to(overlap, (1, STRIP)), decay * recalled)
                state = tl.fma(state, decays, key * update)
            else:
                update = (value - decay * _sum_by_halves(state * key, KEY_BITS)) * beta
                state = tl.fma(state, decays, key * update)
                result = _sum_by_halves(state * query, KEY_BITS)
            # As the first row of a whole tile, so that the store asks for the state's own layout.
            tile = tl.broadcast_to(out + row * OUT_STRIDE + value_at, (KEY_SPAN, STRIP))
            tl.store(tile, result, mask=(element == 0) & (column < VALUE_SIZE))
            if write >= 0:
                tl.store(matrices + write.to(tl.int64) * SLOT + cells, state, mask=in_key)
                tl.debug_barrier()  # a draft's branch reads it again


@triton.jit
def gated_norm_kernel(
    step: tl.tensor,
    read: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    X_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    GATE_AT: tl.constexpr,
    VALUE: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A program takes HEIGHT of the step's value heads."""
    index, element = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT))[:, None], tl.arange(0, SPAN)[None, :]
    row, start = (index // VALUE).to(tl.int64), index % VALUE * SIZE
    live = row < r.header(step, r.TOKENS)
    cells, source = live & (element < SIZE), read + row * STRIDE + start
    values = tl.load(source + element, mask=cells, other=0.0)
    gate = tl.load(x + row * X_STRIDE + GATE_AT + start + element, mask=cells, other=0.0).to(tl.float32)
    normed = values * inverse_rms(source, live, eps, SIZE) * tl.load(weight + element, mask=element < SIZE)
    tl.store(out + row * STRIDE + start + element, normed * silu(gate), mask=cells)


def new_scratch(gpu: Gpu, heads: DeltaHeads, limits: Limits) -> Scratch:
    widths = heads.inputs, heads.value * heads.value_size
    return Scratch(*(new_buffer(gpu, torch.float32, limits, Rows.TOKENS, width) for width in widths))


def new_states(gpu: Gpu, dtype: torch.dtype, slots: int, heads: DeltaHeads, limits: Limits, *, exact: bool) -> States:
    strip = min(max(_STRIP_FLOATS // power_of_two(heads.key_size), 4), power_of_two(heads.value_size))
    strips = -(-heads.value_size // strip)
    with gpu.allocating("recurrent states", slots * heads.slot_bytes, "Lower engine.kv_cache_gb, or leave it unset."):
        matrices = gpu.empty((1 + slots, heads.value, strips, heads.key_size, strip), torch.float32)
        histories = gpu.empty((1 + slots, heads.taps - 1, heads.channels), torch.float32)
    matrices[0], histories[0] = 0, 0
    kept = new_buffer(gpu, dtype, limits._replace(outputs=limits.kept_rows), Rows.OUTPUTS, heads.inputs)
    return States(matrices, histories, kept, heads, exact)


def _advance(
    gpu: Gpu, step: Tensor, sequences: int | None, x: Buffer, weights: DeltaWeights, states: States, scratch: Scratch
) -> None:
    """Take the walks of at most so many sequences, or with None the replays."""
    heads, (strips, _, strip) = states.heads, states.matrices.shape[2:]
    shape = {"KEY": heads.key, "VALUE": heads.value, "KEY_SIZE": heads.key_size, "VALUE_SIZE": heads.value_size}

    def grid(tasks_in_a_walk: int) -> tuple[int]:
        return (_REPLAY_PROGRAMS * gpu.chip.processors if sequences is None else sequences * tasks_in_a_walk,)

    replaying = int(sequences is None)
    gpu.launch(
        convolve_kernel,
        grid(2 * heads.key + heads.value),
        *(step, replaying, x.values, x.stride, states.kept.values, states.histories),
        *(weights.convolution, weights.log_rates, weights.step_biases, scratch.prepared.values),
        STRIDE=scratch.prepared.stride,
        **shape,
        TAPS=heads.taps,
        HEIGHT=4,
        SPAN=power_of_two(max(heads.key_size, heads.value_size)),
        num_warps=1,
        num_stages=1,
    )
    gpu.launch(
        recur_kernel,
        grid(heads.value * strips),
        *(step, replaying, scratch.prepared.values, states.matrices, scratch.read.values),
        STRIDE=scratch.prepared.stride,
        OUT_STRIDE=scratch.read.stride,
        **shape,
        KEY_BITS=(max(heads.key_size, SHORTEST_CHAIN) - 1).bit_length(),
        STRIP=strip,
        EXACT=states.exact,
        num_warps=1,
        num_stages=1,
    )


def delta_net(
    gpu: Gpu,
    step: Tensor,
    bucket: tuple[int, int],
    x: Buffer,
    weights: DeltaWeights,
    states: States,
    scratch: Scratch,
    eps: float,
    out: Buffer,
) -> None:
    """`bucket` is the most rows and sequences that the step can have."""
    (rows, sequences), heads = bucket, states.heads
    _advance(gpu, step, None, states.kept, weights, states, scratch)
    _advance(gpu, step, sequences, x, weights, states, scratch)
    span = power_of_two(heads.value_size)
    height = min(max(2048 // span, 1), 128)
    gpu.launch(
        gated_norm_kernel,
        (-(-rows * heads.value // height),),
        *(step, scratch.read.values, x.values, weights.norm, out.values, float(eps)),
        X_STRIDE=x.stride,
        STRIDE=out.stride,
        GATE_AT=heads.inputs,
        VALUE=heads.value,
        SIZE=heads.value_size,
        HEIGHT=height,
        SPAN=span,
        num_warps=4,
    )
