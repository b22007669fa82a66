"""The sampler: one program for each row, which passes over its logits only as often as its settings need.

Tokens are compared by rank: an integer that orders them by logit and then by lowest id. Every filter keeps the tokens
from some rank up, so nothing is sorted. Sums run down each of SPAN lanes, and then across the lanes in one tree.
Under exact-1 they have the 16 lanes of `exact/arithmetic.py`.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.arithmetic import add_lanes, chain_matmul, exact_exp, exact_log
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.gumbel import gumbel
from reprise_kernels.gpu.storage import Buffer, power_of_two
from reprise_kernels.interface import MAX_ALTERNATIVES, NOT_FINITE, NOTHING_ALLOWED

_ALTERNATIVES, _NOT_FINITE, _NOTHING_ALLOWED = map(tl.constexpr, (MAX_ALTERNATIVES, NOT_FINITE, NOTHING_ALLOWED))
_ID_BITS = tl.constexpr(24)
_LAST_ID = tl.constexpr(2**24 - 1)
_INFINITE = tl.constexpr(0x7F800000 << 24)  # the lowest rank of an infinite logit
_ALLOWED = tl.constexpr(-0x7F7FFFFF << 24)  # the lowest rank of a finite logit
_BOTTOM = tl.constexpr(-(2**56))  # under every rank


@triton.jit
def _rank(x: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << _ID_BITS) + (token ^ _LAST_ID)


@triton.jit
def _token(rank: tl.tensor) -> tl.tensor:
    return ((rank & _LAST_ID) ^ _LAST_ID).to(tl.int32)


@triton.jit
def _read(row: tl.tensor, token: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A row is padded to a multiple of 64, so the loads are whole vectors at any size."""
    return tl.where(token < SIZE, tl.load(row + token, mask=token < (SIZE + 63) // 64 * 64), float("-inf"))


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32, bitcast=True)


@triton.jit
def _survey(row: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tuple:
    """The best rank in each lane, and whether every logit is finite."""
    lanes, faults = tl.full((SPAN,), _BOTTOM, tl.int64), tl.zeros((SPAN,), tl.int1)
    for start in tl.range(0, SIZE, SPAN, num_stages=3):
        token = start + tl.arange(0, SPAN)
        x = _read(row, token, SIZE)
        lanes = tl.maximum(lanes, _rank(x, token))
        faults |= (token < SIZE) & ~(tl.abs(x) < float("inf"))
    return lanes, tl.max(faults.to(tl.int32)) == 0


@triton.jit
def _count(row: tl.tensor, floor: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((SPAN,), tl.int32)
    for start in tl.range(0, SIZE, SPAN, num_stages=3):
        token = start + tl.arange(0, SPAN)
        counts += (_rank(_read(row, token, SIZE), token) >= floor).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _scaled(row: tl.tensor, token: tl.tensor, floor: tl.tensor, curve: tl.tuple, SIZE: tl.constexpr) -> tuple:
    """z, and which tokens pass the floor. A curve is the top logit, the inverse temperature and `min_p`."""
    x = _read(row, token, SIZE)
    return (x - curve[0]) * curve[1], _rank(x, token) >= floor


@triton.jit
def _mass(
    row: tl.tensor, floor: tl.tensor, curve: tl.tuple, SIZE: tl.constexpr, SPAN: tl.constexpr, EXACT: tl.constexpr
) -> tl.tensor:
    masses = tl.zeros((1, 16) if EXACT else (SPAN,), tl.float32)
    for start in tl.range(0, SIZE, SPAN, num_stages=3):
        z, kept = _scaled(row, start + tl.arange(0, SPAN), floor, curve, SIZE)
        weight = exact_exp(z)
        weight = tl.where(kept & (weight >= curve[2]), weight, 0.0)
        if EXACT:
            ones = tl.full((1, SPAN // 16), 1.0, tl.float32)
            masses = chain_matmul(ones, tl.reshape(weight, (SPAN // 16, 16)), masses)
        else:
            masses += weight
    return tl.sum(add_lanes(masses) if EXACT else masses)


@triton.jit
def _race(
    row: tl.tensor, params: tl.tensor, floor: tl.tensor, curve: tl.tuple, SIZE: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """The kept token with the highest z + G."""
    low, high, index = tl.load(params + r.SEED_LOW), tl.load(params + r.SEED_HIGH), tl.load(params + r.INDEX)
    best, winners = tl.full((SPAN,), float("-inf"), tl.float32), tl.zeros((SPAN,), tl.int32)
    for start in tl.range(0, SIZE, SPAN, num_stages=2):
        token = start + tl.arange(0, SPAN)
        z, kept = _scaled(row, token, floor, curve, SIZE)
        if curve[2] > 0.0:
            kept &= exact_exp(z) >= curve[2]
        score = z + gumbel(low, high, index, start, SPAN)
        ahead = kept & (score > best)
        best, winners = tl.where(ahead, score, best), tl.where(ahead, token, winners)
    return _token(tl.max(_rank(best, winners)))


@triton.jit
def _lane_floor(lanes: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A rank that exactly k lanes reach, by bisection."""
    low, high = tl.min(lanes), tl.max(lanes)
    while low < high:
        middle = (low + high + 1) >> 1
        count = tl.sum((lanes >= middle).to(tl.int32))
        low, high = tl.where(count >= k, middle, low), tl.where(count > k, high, middle - (count < k).to(tl.int64))
    return low


@triton.jit
def _top_k_floor(row: tl.tensor, lanes: tl.tensor, k: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """The rank that keeps k allowed tokens, or all of them if there are fewer.

    The k best lanes are k tokens, and few other tokens rank among them. That bounds the floor closely on both sides
    without touching memory, and often is the floor.
    """
    low, high = tl.full((), _ALLOWED, tl.int64), tl.max(lanes)
    if k <= SPAN:
        low = tl.maximum(low, _lane_floor(lanes, k))
    excess = _count(row, low, SIZE, SPAN) - k
    if excess > 0:
        if (k <= SPAN) & (excess < k):
            high = _lane_floor(lanes, k - excess)
        while low < high:
            middle = (low + high + 1) >> 1
            count = _count(row, middle, SIZE, SPAN)
            low, high = tl.where(count >= k, middle, low), tl.where(count > k, high, middle - (count < k).to(tl.int64))
    return low


@triton.jit
def _draw(
    row: tl.tensor, params: tl.tensor, lanes: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr, EXACT: tl.constexpr
) -> tl.tensor:
    """Pick at a temperature above 0.

    `top_p` needs no threshold. The winner of a race among more tokens, if it is kept, is the winner among those
    kept. If it is not, neither is anything ranked after it, and the race is run again among the tokens before it.
    """
    top_k, top_p = tl.load(params + r.TOP_K), _float(tl.load(params + r.TOP_P))
    top = tl.load(row + _token(tl.max(lanes)))
    inverse_temperature = tl.div_rn(tl.full((), 1.0, tl.float32), _float(tl.load(params + r.TEMPERATURE)))
    curve = (top, inverse_temperature, _float(tl.load(params + r.MIN_P)))
    floor = tl.full((), _ALLOWED, tl.int64)
    if (top_k > 0) & (top_k < SIZE):
        floor = _top_k_floor(row, lanes, top_k, SIZE, SPAN)
    share = 0.0
    if top_p < 1.0:
        share = top_p * _mass(row, floor, curve, SIZE, SPAN, EXACT)
    pick = -1
    while pick < 0:
        pick = _race(row, params, floor, curve, SIZE, SPAN)
        if top_p < 1.0:
            floor = _rank(tl.load(row + pick), pick) + 1
            before = _mass(row, floor, curve, SIZE, SPAN, EXACT)
            pick = tl.where((before > 0.0) & (before >= share), -1, pick)
    return pick


@triton.jit
def _list_alternatives(
    row: tl.tensor,
    lanes: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    log_mass: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANE_SIZE: tl.constexpr,
) -> None:
    """Take the best lane's token, and put that lane's next best in its place."""
    for nth in range(tl.minimum(wanted, SIZE)):
        best = tl.max(lanes)
        token = _token(best)
        tl.store(out + nth, token)
        tl.store(out + _ALTERNATIVES + nth, (tl.load(row + token) - top - log_mass).to(tl.int32, bitcast=True))
        peers = token % SPAN + SPAN * tl.arange(0, LANE_SIZE)
        ranks = _rank(_read(row, peers, SIZE), peers)
        lanes = tl.where(lanes == best, tl.max(tl.where(ranks < best, ranks, _BOTTOM)), lanes)


@triton.jit
def _edit(row: tl.tensor, edits: tl.tuple, EDIT_SPAN: tl.constexpr) -> None:
    """Apply the edits, and keep each unedited logit in the place of its bias."""
    tokens, values, count = edits
    for start in range(0, count, EDIT_SPAN):
        index = start + tl.arange(0, EDIT_SPAN)
        edit, live = values + index * r.EDIT_WORDS, index < count
        cell = row + tl.load(tokens + index, mask=live, other=0)
        old = tl.load(cell, mask=live)
        x = old + _float(tl.load(edit + r.BIAS, mask=live))
        repetition = _float(tl.load(edit + r.REPETITION, mask=live))
        x = tl.where(x > 0.0, tl.div_rn(x, repetition), x * repetition) - _float(tl.load(edit + r.PENALTY, mask=live))
        tl.debug_barrier()
        tl.store(cell, x, mask=live)
        tl.store(edit + r.BIAS, old.to(tl.int32, bitcast=True), mask=live)


@triton.jit
def _unedited(row: tl.tensor, edits: tl.tuple, pick: tl.tensor, EDIT_SPAN: tl.constexpr) -> tl.tensor:
    tokens, values, count = edits
    x = tl.load(row + pick)
    for start in range(0, count, EDIT_SPAN):
        index = start + tl.arange(0, EDIT_SPAN)
        edited = tl.load(tokens + index, mask=index < count, other=-1)
        found = tl.max(tl.where(edited == pick, index, -1))
        if found >= 0:
            x = _float(tl.load(values + found * r.EDIT_WORDS + r.BIAS))
    return x


@triton.jit
def _mask(row: tl.tensor, words: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> None:
    for start in range(0, SIZE, SPAN):
        token = start + tl.arange(0, SPAN)
        allowed = (tl.load(words + token // 32, mask=token < SIZE, other=-1) >> (token % 32)) & 1
        tl.store(row + token, float("-inf"), mask=allowed == 0)


@triton.jit
def sample_kernel(
    step: tl.tensor,
    logits: tl.tensor,
    sampler_output: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANE_SIZE: tl.constexpr,
    EDIT_SPAN: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    output = tl.program_id(0)
    if output >= r.header(step, r.OUTPUTS):
        return
    row, out = logits + output.to(tl.int64) * STRIDE, sampler_output + output * (r.ALTERNATIVES + 2 * _ALTERNATIVES)
    params = step + r.header(step, r.SAMPLING_AT) + output * r.SAMPLING_WORDS
    lanes, finite = _survey(row, SIZE, SPAN)
    if finite == 0:
        tl.store(out + r.SAMPLED, _NOT_FINITE)
        return

    wanted, top, log_mass = tl.load(params + r.LOGPROBS), tl.load(row + _token(tl.max(lanes))), 0.0
    if wanted >= 0:
        plain = (top, tl.full((), 1.0, tl.float32), tl.zeros((), tl.float32))
        log_mass = exact_log(_mass(row, tl.full((), _ALLOWED, tl.int64), plain, SIZE, SPAN, EXACT))
        _list_alternatives(row, lanes, wanted, top, log_mass, out + r.ALTERNATIVES, SIZE, SPAN, LANE_SIZE)

    edit_count, mask_at = tl.load(params + r.EDITS), tl.load(params + r.MASK_AT)
    edits = (step + tl.load(params + r.EDITED_AT), step + tl.load(params + r.EDITS_AT), edit_count)
    if (edit_count > 0) | (mask_at > 0):
        # A cell is written by one thread and read by another, so the program's threads meet between the phases.
        tl.debug_barrier()
        _edit(row, edits, EDIT_SPAN)
        tl.debug_barrier()
        if mask_at > 0:
            _mask(row, step + mask_at, SIZE, SPAN)
        tl.debug_barrier()
        lanes, finite = _survey(row, SIZE, SPAN)

    best = tl.max(lanes)
    if (best < _ALLOWED) | (best >= _INFINITE):  # an edit may overflow
        tl.store(out + r.SAMPLED, tl.where(best < _ALLOWED, _NOTHING_ALLOWED, _NOT_FINITE))
        return
    pick = _token(best)
    if _float(tl.load(params + r.TEMPERATURE)) > 0.0:
        pick = _draw(row, params, lanes, SIZE, SPAN, EXACT)
    tl.store(out + r.SAMPLED, pick)
    if wanted >= 0:
        logprob = _unedited(row, edits, pick, EDIT_SPAN) - top - log_mass
        tl.store(out + r.SAMPLED_LOGPROB, logprob.to(tl.int32, bitcast=True))


def sample(gpu: Gpu, step: Tensor, rows: int, logits: Buffer, sampler_output: Tensor, *, exact: bool) -> None:
    if logits.width > _LAST_ID.value:
        raise ValueError(f"A vocabulary of {logits.width:,} tokens is more than a rank can hold.")
    span = min(max(power_of_two(logits.width), 256), 2048 if exact else 4096)
    # Every warp repeats the chains of an exact mass, so there is one for each of a processor's four schedulers.
    warps = min(span // 256, 4) if exact else span // 256
    gpu.launch(
        sample_kernel,
        (rows,),
        *(step, logits.values, sampler_output),
        STRIDE=logits.stride,
        SIZE=logits.width,
        SPAN=span,
        LANE_SIZE=power_of_two(-(-logits.width // span)),
        EDIT_SPAN=32 * warps,
        EXACT=exact,
        num_warps=warps,
    )
