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

from typing import Any, NamedTuple

import numpy as np

from reprise_kernels.compiling import called, inlined
from reprise_kernels.cpu.arithmetic import exp, maximum
from reprise_kernels.cpu.kv import BLOCK
from reprise_kernels.cpu.program import ALL, Count, kernel
from reprise_kernels.cpu.simd import (
    F32,
    I32,
    I64,
    LANES,
    U16,
    address_of,
    at,
    floats,
    greatest,
    lanes,
    load,
    retyped,
    store,
    total,
    where,
)
from reprise_kernels.cpu.tile import HEIGHT, PAIRED_HEIGHT, STREAMS, add_paged, multiply_keys

CHUNK = 16  # the most tokens in a task
_NO_PREFETCH = -(1 << 20)
_SPAN = 128  # positions whose values stay in the first-level cache while every row takes them in


class Attention(NamedTuple):
    qkv: F32
    stride: int
    layer: U16
    block_stride: int
    kv_group: int  # of the layer
    kv_groups: int  # of the cache
    group: int  # query heads for each KV head
    kv_heads: int
    size: int
    padded: int
    scale: float
    window: int  # ALL if there is none
    has_sinks: int
    sinks: F32
    out: F32
    out_stride: int


class _Reader(NamedTuple):
    """One KV head's pages in a block table, and the rows that read them: the head's query heads, for each token."""

    pages: U16
    blocks: I32
    block_stride: int
    padded: int
    rows: int
    strip: int  # floats from one strip to the next. A strip has 16 for each row of the whole task.
    queries: F32  # a strip for each 16 of the head
    scores: F32  # a strip for each block
    maxima: F32  # [rows, 16] the greatest scores so far, by lane
    sums: F32  # [rows, 16] of the softmax weights, by lane
    weighted: F32  # [rows, padded]
    next_pages: I64  # for each block, the address of a page to prefetch
    branch: I32  # room for `_list_branch`


class _Tokens(NamedTuple):
    """A chunk's tokens of one sequence."""

    first_row: int
    count: int
    shift: int  # from a row to its KV index
    first_block: int  # that any of them sees, after those that the chunk's sequences share
    stop_block: int
    # Every one of them sees the KV indices [seen_first, seen_stop), and has them in logical order.
    seen_first: int
    seen_stop: int


def scratch_floats(group: int, padded: int, kv_indices: int, step_tokens: int) -> int:
    return (
        CHUNK * group * (2 * padded + 2 * LANES + kv_indices + BLOCK)
        + 2 * (kv_indices // BLOCK + 2 * STREAMS)
        + step_tokens
    )


@inlined
def _offset(reader: _Reader, row: int, kv_index: int) -> int:
    return kv_index // BLOCK * reader.strip + row * BLOCK + kv_index % BLOCK


@inlined
def _block_table(op: Any, step: Any, sequence: int) -> I32:
    return at(step.blocks, (sequence * op.kv_groups + op.kv_group) * step.blocks_stride)


@inlined
def _head_pages(op: Any, head: int) -> U16:
    return at(op.layer, head * 2 * op.padded * BLOCK)


@inlined
def _blocks_up_to(step: Any, sequence: int, stop_row: int) -> int:
    """How many blocks the sequence has, with its rows before `stop_row`."""
    rows = min(stop_row, step.starts[sequence + 1]) - step.starts[sequence]
    return (step.cached[sequence] + rows + BLOCK - 1) // BLOCK


@inlined
def _shared_blocks(op: Any, step: Any, first: int, stop: int) -> int:
    """How many full blocks the sequences [first, stop) begin with alike. Behind a window a table holds nothing."""
    if stop - first == 1 or op.window != ALL:
        return 0
    leaders, count = _block_table(op, step, first), step.cached[first] // BLOCK
    for sequence in range(first + 1, stop):
        own, most, count = _block_table(op, step, sequence), min(count, step.cached[sequence] // BLOCK), 0
        while count < most and own[count] == leaders[count]:
            count += 1
    return count


@inlined
def _list_branch(step: Any, row: int, shift: int, kv_indices: I32) -> int:
    """List the KV indices of the row and its ancestors, nearest first, while those are not their positions."""
    length = 0
    while step.positions[row] != row + shift:
        kv_indices[length] = row + shift
        length += 1
        row = step.parents[row]
    return length


@inlined
def _part_of(op: Any, step: Any, whole: _Reader, chunk: I32, sequence: int, shared: int) -> tuple[_Reader, _Tokens]:
    """One sequence's rows of a task, and its tokens."""
    first_row, stop_row = max(chunk[1], step.starts[sequence]), min(chunk[1] + chunk[2], step.starts[sequence + 1])
    shift = step.cached[sequence] - step.starts[sequence]
    earliest, seen_first, seen_stop = stop_row + shift, 0, stop_row + shift
    for row in range(first_row, stop_row):
        first = max(step.positions[row] + 1 - op.window, shared * BLOCK)
        earliest, seen_first = min(earliest, first), max(seen_first, first)
        seen_stop = min(seen_stop, step.positions[row] + 1 - _list_branch(step, row, shift, whole.branch))
    if seen_first >= seen_stop:
        seen_first = seen_stop = shared * BLOCK
    top, count = (first_row - chunk[1]) * op.group, stop_row - first_row
    reader = _Reader(
        pages=whole.pages,
        blocks=_block_table(op, step, sequence),
        block_stride=whole.block_stride,
        padded=whole.padded,
        rows=count * op.group,
        strip=whole.strip,
        queries=at(whole.queries, top * LANES),
        scores=at(whole.scores, top * BLOCK),
        maxima=at(whole.maxima, top * LANES),
        sums=at(whole.sums, top * LANES),
        weighted=at(whole.weighted, top * whole.padded),
        next_pages=whole.next_pages,
        branch=whole.branch,
    )
    stop_block = _blocks_up_to(step, sequence, stop_row)
    return reader, _Tokens(np.int64(first_row), count, shift, earliest // BLOCK, stop_block, seen_first, seen_stop)


@inlined
def _plan_prefetch(reader: _Reader, first: int, stop: int, pages: U16, blocks: I32, length: int) -> None:
    """Have the reader's blocks [first, stop) prefetch the last of so many others: the first may well be cached."""
    for index in range(first // STREAMS * STREAMS, stop + STREAMS):
        block = blocks[min(max(index + length - stop, 0), length - 1)]
        reader.next_pages[index] = address_of(at(pages, block * reader.block_stride))


@inlined
def _next_chunk(op: Any, step: Any, task: int) -> I32:
    return at(step.chunks, 3 * min((task + 1) // op.kv_heads, step.counts[Count.CHUNKS.value] - 1))


@inlined
def _prefetch_next_shared(op: Any, step: Any, task: int, whole: _Reader, shared: int) -> None:
    """The next task has the same prefix for another head, or for more sequences."""
    chunk, pages = _next_chunk(op, step, task), _head_pages(op, (task + 1) % op.kv_heads)
    length = min(shared, _blocks_up_to(step, chunk[0], chunk[1] + chunk[2]))
    _plan_prefetch(whole, 0, shared, pages, _block_table(op, step, chunk[0]), length)


@inlined
def _prefetch_next_sequence(op: Any, step: Any, task: int, sequence: int, reader: _Reader, tokens: _Tokens) -> None:
    """That is the chunk's next one, or else the first of the next task."""
    chunk, pages, following = at(step.chunks, 3 * (task // op.kv_heads)), reader.pages, sequence + 1
    if step.starts[following] >= chunk[1] + chunk[2]:
        chunk, pages = _next_chunk(op, step, task), _head_pages(op, (task + 1) % op.kv_heads)
        following = chunk[0]
    blocks, length = _block_table(op, step, following), _blocks_up_to(step, following, chunk[1] + chunk[2])
    _plan_prefetch(reader, tokens.first_block, tokens.stop_block, pages, blocks, length)


@inlined
def _update_maxima(reader: _Reader, index: int) -> None:
    strip = at(reader.scores, index * reader.strip)
    for i in range(0, reader.rows * LANES, LANES):
        store(reader.maxima, i, maximum(load(strip, i), load(reader.maxima, i)))


@inlined
def _score(reader: _Reader, index: int, stop: int) -> int:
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
def _score_blocks(reader: _Reader, first: int, stop: int, first_whole: int, stop_whole: int) -> None:
    """Every row sees all of the blocks [first_whole, stop_whole), so their scores join the maxima at once."""
    scored = first
    for index in range(first, stop):
        if index == scored:
            scored += _score(reader, index, stop)
        if first_whole <= index < stop_whole:
            _update_maxima(reader, index)


@inlined
def _mask(reader: _Reader, row: int, index: int, first: int, stop: int) -> None:
    """Select away a block's scores outside the positions [first, stop)."""
    offset, t = _offset(reader, row, index * BLOCK), index * BLOCK
    is_seen = (lanes() >= first - t) & (lanes() < stop - t)
    store(reader.scores, offset, where(is_seen, load(reader.scores, offset), -np.inf))


@inlined
def _score_sequence(op: Any, step: Any, reader: _Reader, tokens: _Tokens) -> None:
    """Leave each row's scores by logical position, and take them into its maxima."""
    scores, branch = reader.scores, reader.branch
    first_whole = max((tokens.seen_first + BLOCK - 1) // BLOCK, tokens.first_block)
    stop_whole = max(tokens.seen_stop // BLOCK, first_whole)
    _score_blocks(reader, tokens.first_block, tokens.stop_block, first_whole, stop_whole)
    for token in range(tokens.count):
        position = step.positions[tokens.first_row + token]
        length = _list_branch(step, tokens.first_row + token, tokens.shift, branch)
        for row in range(token * op.group, (token + 1) * op.group):
            for back in range(min(length, op.window) - 1, -1, -1):
                scores[_offset(reader, row, position - back)] = scores[_offset(reader, row, branch[back])]
    for begin, end in ((tokens.first_block, first_whole), (stop_whole, tokens.stop_block)):
        for index in range(begin, end):
            for row in range(reader.rows):
                position = step.positions[tokens.first_row + row // op.group]
                _mask(reader, row, index, max(position + 1 - op.window, 0), position + 1)
            _update_maxima(reader, index)


@inlined
def _exponentiate(reader: _Reader, first: int, stop: int, scale: float) -> None:
    """Turn these blocks' scores into softmax weights."""
    for index in range(first, stop):
        strip = at(reader.scores, index * reader.strip)
        for i in range(0, reader.rows * LANES, LANES):
            weights = exp(load(strip, i) * scale - load(reader.maxima, i))
            store(strip, i, weights)
            store(reader.sums, i, load(reader.sums, i) + weights)


@called
def _add_values(reader: _Reader, row: int, rows: int, first: int, stop: int, moved: int) -> None:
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
def _add_sequence_values(op: Any, step: Any, reader: _Reader, tokens: _Tokens) -> None:
    """What only some tokens see of a window's start, then what all see, and then each token's last positions."""
    zero = np.int64(0)  # a literal would compile `_add_values` again
    start = tokens.first_block * BLOCK
    for token in range(tokens.count):
        first = max(step.positions[tokens.first_row + token] + 1 - op.window, start)
        _add_values(reader, token * op.group, op.group, first, tokens.seen_first, zero)
    _add_values(reader, zero, reader.rows, tokens.seen_first, tokens.seen_stop, zero)
    for token in range(tokens.count):
        position, top = step.positions[tokens.first_row + token], token * op.group
        length = _list_branch(step, tokens.first_row + token, tokens.shift, reader.branch)
        first = max(position + 1 - op.window, tokens.seen_stop)
        _add_values(reader, top, op.group, first, position + 1 - length, zero)
        for back in range(min(length, op.window) - 1, -1, -1):
            kv_index = np.int64(reader.branch[back])
            moved = _offset(reader, zero, position - back) - _offset(reader, zero, kv_index)
            _add_values(reader, top, op.group, kv_index, kv_index + 1, moved)


@inlined
def _begin_task(op: Any, step: Any, chunk: I32, head: int, blocks: int, scratch: F32) -> _Reader:
    """Lay out the scratch for so many blocks, and copy the queries into it."""
    rows = chunk[2] * op.group
    maxima = at(scratch, 2 * rows * op.padded)
    scores = at(maxima, 2 * rows * LANES)
    next_pages = retyped(at(scores, rows * blocks * BLOCK), np.int64)
    whole = _Reader(
        pages=_head_pages(op, head),
        blocks=_block_table(op, step, chunk[0]),
        block_stride=op.block_stride,
        padded=op.padded,
        rows=rows,
        strip=rows * LANES,
        queries=scratch,
        scores=scores,
        maxima=maxima,
        sums=at(maxima, rows * LANES),
        weighted=at(scratch, rows * op.padded),
        next_pages=next_pages,
        branch=retyped(at(next_pages, blocks + STREAMS), np.int32),
    )
    for token in range(chunk[2]):
        for member in range(op.group):
            query = at(op.qkv, (chunk[1] + token) * op.stride + (head * op.group + member) * op.size)
            row = token * op.group + member
            store(maxima, row * LANES, floats(-np.inf))
            store(whole.sums, row * LANES, floats(0))
            for i in range(0, op.padded, LANES):
                store(whole.queries, i * rows + row * LANES, where(lanes() < op.size - i, load(query, i), 0.0))
                store(whole.weighted, row * op.padded + i, floats(0))
    return whole


@inlined
def _write_outputs(op: Any, chunk: I32, head: int, whole: _Reader) -> None:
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
        most_blocks = max(most_blocks, _blocks_up_to(step, stop_sequence, chunk[1] + chunk[2]))
        stop_sequence += 1
    whole = _begin_task(op, step, chunk, head, most_blocks, scratch)
    shared = _shared_blocks(op, step, first_sequence, stop_sequence)

    if shared:
        _prefetch_next_shared(op, step, task, whole, shared)
        _score_blocks(whole, zero, shared, zero, shared)
    for sequence in range(first_sequence, stop_sequence):
        reader, tokens = _part_of(op, step, whole, chunk, sequence, shared)
        _prefetch_next_sequence(op, step, task, sequence, reader, tokens)
        _score_sequence(op, step, reader, tokens)

    # The scale is positive, so it can be applied to the maximum.
    for i in range(0, whole.rows * LANES, LANES):
        store(whole.maxima, i, floats(greatest(load(whole.maxima, i))) * op.scale)

    if shared:
        _prefetch_next_shared(op, step, task, whole, shared)
        _exponentiate(whole, 0, shared, op.scale)
        _add_values(whole, zero, whole.rows, zero, shared * BLOCK, zero)
    for sequence in range(first_sequence, stop_sequence):
        reader, tokens = _part_of(op, step, whole, chunk, sequence, shared)
        _prefetch_next_sequence(op, step, task, sequence, reader, tokens)
        _exponentiate(reader, tokens.first_block, tokens.stop_block, op.scale)
        _add_sequence_values(op, step, reader, tokens)
    _write_outputs(op, chunk, head, whole)
