"""Paged grouped-query attention, the same for prefill, decoding, paths and trees.

For one query head of one token, over its visible logical positions t:

- score[t] is the chain of fused multiply-adds of q[d] * key[t, d] over ascending d, times the scale;
- p[t] = exp(score[t] - max score), and lane t % 16 adds p[t] over ascending t, before `total` adds the lanes;
- a sink's exp(sink - max score) is added to that sum last;
- out[d] is the chain of p[t] * value[t, d] over ascending t, divided by that sum.

A task is one KV head for a chunk of tokens, so a page is read once for all the heads and tokens that share it. The
tokens are of one sequence, or of several that begin with the same blocks, as a prompt's children do. All rows then
take those blocks together, and each sequence's rows go on with its own, so every chain keeps its order.

Queries and scores are in strips, as `tile.py` reads them. While some pages are read, the next ones are prefetched.
Slots that a token does not see are selected away or never read; they are not multiplied by zero.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from reprise_kernels.compiling import called, inlined
from reprise_kernels.cpu.arithmetic import exp, maximum
from reprise_kernels.cpu.attention_task import (
    KEYS,
    VALUES,
    Attention,
    Reader,
    Tokens,
    begin_task,
    blocks_up_to,
    list_branch,
    part_of,
    plan_prefetch,
    score_offset,
    shared_blocks,
)
from reprise_kernels.cpu.kv import BLOCK
from reprise_kernels.cpu.program import kernel
from reprise_kernels.cpu.simd import (
    F32,
    I32,
    LANES,
    at,
    floats,
    greatest,
    lanes,
    load,
    store,
    total,
    where,
)
from reprise_kernels.cpu.tile import HEIGHT, PAIRED_HEIGHT, STREAMS, add_paged, multiply_keys

_NO_PREFETCH = -(1 << 20)
_SPAN = 128  # positions whose values stay in the first-level cache while every row takes them in


@inlined
def _update_maxima(reader: Reader, index: int) -> None:
    strip = at(reader.scores, index * reader.strip)
    for i in range(0, reader.rows * LANES, LANES):
        store(reader.maxima, i, maximum(load(strip, i), load(reader.maxima, i)))


@inlined
def _score(reader: Reader, index: int, stop: int) -> int:
    """Score the block `index`, and perhaps the next one before `stop` with it. Returns how many."""
    keys, strips = at(reader.pages, reader.blocks[index] * reader.block_stride), reader.padded // LANES
    step, group = reader.strip, at(reader.next_pages, index - index % STREAMS)
    out, quarter = at(reader.scores, index * step), index % STREAMS * strips
    if reader.rows <= PAIRED_HEIGHT and index % 2 == 0 and index + 1 < stop:
        next_keys = at(reader.pages, reader.blocks[index + 1] * reader.block_stride)
        multiply_keys(2, reader.rows, out, reader.queries, step, strips, keys, next_keys, group, quarter)
        return 2
    for top in range(0, reader.rows, HEIGHT):
        height, x = min(HEIGHT, reader.rows - top), at(reader.queries, top * LANES)
        multiply_keys(1, height, at(out, top * BLOCK), x, step, strips, keys, keys, group, quarter)
        quarter = _NO_PREFETCH
    return 1


@called
def _score_blocks(reader: Reader, first: int, stop: int, first_whole: int, stop_whole: int) -> None:
    """Every row sees all of the blocks [first_whole, stop_whole), so their scores join the maxima at once."""
    scored = first
    for index in range(first, stop):
        if index == scored:
            scored += _score(reader, index, stop)
        if first_whole <= index < stop_whole:
            _update_maxima(reader, index)


@inlined
def _mask(reader: Reader, row: int, index: int, first: int, stop: int) -> None:
    """Select away a block's scores outside the positions [first, stop)."""
    offset, t = score_offset(reader, row, index * BLOCK), index * BLOCK
    is_seen = (lanes() >= first - t) & (lanes() < stop - t)
    store(reader.scores, offset, where(is_seen, load(reader.scores, offset), -np.inf))


@inlined
def _score_sequence(op: Any, step: Any, reader: Reader, tokens: Tokens) -> None:
    """Leave each row's scores by logical position, and take them into its maxima."""
    scores, branch = reader.scores, reader.branch
    first_whole = max((tokens.seen_first + BLOCK - 1) // BLOCK, tokens.first_block)
    stop_whole = max(tokens.seen_stop // BLOCK, first_whole)
    _score_blocks(reader, tokens.first_block, tokens.stop_block, first_whole, stop_whole)
    for token in range(tokens.size):
        position = step.positions[tokens.first_row + token]
        length = list_branch(step, tokens.first_row + token, tokens.shift, branch)
        for row in range(token * op.group, (token + 1) * op.group):
            for back in range(min(length, op.window) - 1, -1, -1):
                scores[score_offset(reader, row, position - back)] = scores[score_offset(reader, row, branch[back])]
    for begin, end in ((tokens.first_block, first_whole), (stop_whole, tokens.stop_block)):
        for index in range(begin, end):
            for row in range(reader.rows):
                position = step.positions[tokens.first_row + row // op.group]
                _mask(reader, row, index, max(position + 1 - op.window, 0), position + 1)
            _update_maxima(reader, index)


@inlined
def _exponentiate(reader: Reader, first: int, stop: int, scale: float) -> None:
    """Turn these blocks' scores into softmax weights."""
    for index in range(first, stop):
        strip = at(reader.scores, index * reader.strip)
        for i in range(0, reader.rows * LANES, LANES):
            weights = exp(load(strip, i) * scale - load(reader.maxima, i))
            store(strip, i, weights)
            store(reader.sums, i, load(reader.sums, i) + weights)


@called
def _add_values(reader: Reader, row: int, rows: int, first: int, stop: int, moved: int) -> None:
    """Add the weighted values at the KV indices [first, stop). Their weights lie `moved` floats further on."""
    padded, blocks, stride, step, begin = reader.padded, reader.blocks, reader.block_stride, reader.strip, first
    paired, ahead = rows <= PAIRED_HEIGHT and padded % (2 * LANES) == 0, reader.next_pages
    while begin < stop:
        end = min(begin // BLOCK * BLOCK + _SPAN, stop)
        for i in range(0, padded, 2 * LANES if paired else LANES):
            values = at(reader.pages, (padded + i) * BLOCK)
            for top in range(row, row + rows, HEIGHT):
                out, x = at(reader.weighted, top * padded + i), at(reader.scores, top * BLOCK + moved)
                height = min(HEIGHT, row + rows - top)
                quarter = _NO_PREFETCH if top else (padded + i) // LANES * STREAMS
                if paired:
                    add_paged(2, height, out, padded, x, step, values, blocks, stride, begin, end, ahead, quarter)
                else:
                    add_paged(1, height, out, padded, x, step, values, blocks, stride, begin, end, ahead, quarter)
        begin = end


@inlined
def _add_sequence_values(op: Any, step: Any, reader: Reader, tokens: Tokens) -> None:
    """What only some tokens see of a window's start, then what all see, and then each token's last positions."""
    zero = np.int64(0)  # a literal would compile `_add_values` again
    start = tokens.first_block * BLOCK
    for token in range(tokens.size):
        first = max(step.positions[tokens.first_row + token] + 1 - op.window, start)
        _add_values(reader, token * op.group, op.group, first, tokens.seen_first, zero)
    _add_values(reader, zero, reader.rows, tokens.seen_first, tokens.seen_stop, zero)
    for token in range(tokens.size):
        position, top = step.positions[tokens.first_row + token], token * op.group
        length = list_branch(step, tokens.first_row + token, tokens.shift, reader.branch)
        first = max(position + 1 - op.window, tokens.seen_stop)
        _add_values(reader, top, op.group, first, position + 1 - length, zero)
        for back in range(min(length, op.window) - 1, -1, -1):
            kv_index = np.int64(reader.branch[back])
            moved = score_offset(reader, zero, position - back) - score_offset(reader, zero, kv_index)
            _add_values(reader, top, op.group, kv_index, kv_index + 1, moved)


@inlined
def _write_outputs(op: Any, chunk: I32, head: int, whole: Reader) -> None:
    for token in range(chunk[2]):
        for member in range(op.group):
            target = at(op.out, (chunk[1] + token) * op.out_stride + (head * op.group + member) * op.size)
            row = token * op.group + member
            divisor = floats(total(load(whole.sums, row * LANES)))
            if op.has_sinks:
                sink = floats(op.sinks[head * op.group + member])
                divisor = divisor + exp(sink - load(whole.maxima, row * LANES))
            for i in range(0, op.size, LANES):
                quotients = load(whole.weighted, row * op.padded + i) / divisor
                if i + LANES <= op.size:
                    store(target, i, quotients)
                else:  # what follows is another task's
                    store(whole.queries, 0, quotients)
                    for lane in range(op.size - i):
                        target[i + lane] = whole.queries[lane]


@kernel(Attention)
def attend(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op, step, zero = arguments[0], view[0], np.int64(0)
    chunk, head = at(step.chunks, 3 * (task // op.kv_heads)), task % op.kv_heads
    first_sequence = stop_sequence = np.int64(chunk[0])
    most_blocks = 0
    while step.starts[stop_sequence] < chunk[1] + chunk[2]:
        most_blocks = max(most_blocks, blocks_up_to(step, stop_sequence, chunk[1] + chunk[2]))
        stop_sequence += 1
    keys, values = np.int64(KEYS), np.int64(VALUES)  # literals would compile `plan_prefetch` twice
    whole = begin_task(op, step, chunk, head, most_blocks, scratch)
    shared = shared_blocks(op, step, first_sequence, stop_sequence)

    if shared:
        plan_prefetch(op, step, task, whole, zero, shared, keys, first_sequence, shared)
        _score_blocks(whole, zero, shared, zero, shared)
    for sequence in range(first_sequence, stop_sequence):
        reader, tokens = part_of(op, step, whole, chunk, sequence, shared)
        plan_prefetch(op, step, task, reader, tokens.first_block, tokens.stop_block, keys, sequence + 1, shared)
        _score_sequence(op, step, reader, tokens)

    # The scale is positive, so it can be applied to the maximum.
    for i in range(0, whole.rows * LANES, LANES):
        store(whole.maxima, i, floats(greatest(load(whole.maxima, i))) * op.scale)

    if shared:
        plan_prefetch(op, step, task, whole, zero, shared, values, first_sequence, shared)
        _exponentiate(whole, 0, shared, op.scale)
        _add_values(whole, zero, whole.rows, zero, shared * BLOCK, zero)
    for sequence in range(first_sequence, stop_sequence):
        reader, tokens = part_of(op, step, whole, chunk, sequence, shared)
        plan_prefetch(op, step, task, reader, tokens.first_block, tokens.stop_block, values, sequence + 1, shared)
        _exponentiate(reader, tokens.first_block, tokens.stop_block, op.scale)
        _add_sequence_values(op, step, reader, tokens)
    _write_outputs(op, chunk, head, whole)
