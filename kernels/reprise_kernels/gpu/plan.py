"""Divide a step's attention and KV copies among programs. The plan sets who computes a sum, and never its order."""

from __future__ import annotations

import numpy as np

from reprise_kernels.compiling import compiled, inlined
from reprise_kernels.gpu.records import COPY_GROUP, MERGE_WORDS, POSITION, ROUTE, SLOT, TASK_WORDS, TOKEN, TOKEN_WORDS
from reprise_kernels.gpu.storage import BLOCK_SIZE
from reprise_kernels.interface import Ints

SEGMENT = 256  # attention sums each stretch of this many logical positions apart
NEVER = 2**30  # a position past any context

_TOKEN, _POSITION, _SLOT, _ROUTE = TOKEN.value, POSITION.value, SLOT.value, ROUTE.value
_TOKEN_WORDS, _TASK_WORDS, _MERGE_WORDS = TOKEN_WORDS.value, TASK_WORDS.value, MERGE_WORDS.value
_COPY_GROUP = COPY_GROUP.value


@inlined
def _extent(positions: Ints, first: int, stop: int) -> tuple[int, int]:
    lowest, end = NEVER, 0
    for row in range(first, stop):
        lowest, end = min(lowest, positions[row]), max(end, positions[row] + 1)
    return lowest, end


@inlined
def _put(records: Ints, index: int, words: tuple[int, ...]) -> None:
    """Assigning a whole row takes numba seconds to compile."""
    for word in range(len(words)):
        records[index, word] = words[word]


@inlined
def _trace_paths(rows: Ints, parents: Ints, first: int, stop: int, fork: int, paths: Ints, size: int) -> int:
    """Cover a task's rows with paths through their tree, and return how many it took.

    A path lists the slots of a leaf's ancestors by logical position from `fork` on. Past the leaf it repeats the
    leaf's slot, so that every slot which attention loads has been written.
    """
    for row in range(first, stop):
        rows[row, _ROUTE] = -1
    routes = 0
    for leaf in range(stop - 1, first - 1, -1):
        if rows[leaf, _POSITION] < fork:
            rows[leaf, _ROUTE] = 0
        elif rows[leaf, _ROUTE] < 0:
            for word in range(routes * size, (routes + 1) * size):
                paths[word] = rows[leaf, _SLOT]
            row = leaf
            while row >= 0 and rows[row, _POSITION] >= fork:
                paths[routes * size + rows[row, _POSITION] - fork] = rows[row, _SLOT]
                if row >= first:
                    rows[row, _ROUTE] = routes
                row = parents[row]
            routes += 1
    return routes


@compiled
def plan_attention(
    tokens: Ints,
    positions: Ints,
    parents: Ints,
    starts: Ints,
    cached: Ints,
    blocks: Ints,
    group: int,
    task_rows: int,
    lanes: int,
    partials: int,
) -> tuple[Ints, Ints, Ints, Ints]:
    """Make the token records, tasks, merges and tables of `records.py`, for one KV group.

    A task has at most `task_rows` rows of one sequence, and the GPU runs `lanes` tasks at a time. A task that would
    keep the others waiting becomes one task for each segment, while the `partials` rows for their sums last.
    """
    rows = np.zeros((len(tokens), _TOKEN_WORDS), np.int32)
    forks = np.full(len(cached), NEVER)
    work = words = whole_tasks = 0
    for sequence in range(len(cached)):
        start, stop = starts[sequence], starts[sequence + 1]
        deepest = 0
        for row in range(start, stop):
            kv_index = cached[sequence] + row - start
            rows[row, _TOKEN] = tokens[row]
            rows[row, _POSITION] = positions[row]
            rows[row, _SLOT] = blocks[sequence, group, kv_index // BLOCK_SIZE] * BLOCK_SIZE + kv_index % BLOCK_SIZE
            deepest = max(deepest, positions[row])
            if positions[row] != kv_index:
                forks[sequence] = min(forks[sequence], positions[row])
            if (row - start) % task_rows == 0:
                whole_tasks += 1
                work += positions[row] + task_rows
        words += deepest // BLOCK_SIZE + 1 + (stop - start) * max(deepest + 1 - forks[sequence], 0)

    tasks = np.empty((whole_tasks + partials, _TASK_WORDS), np.int32)
    merges = np.empty((len(tokens), _MERGE_WORDS), np.int32)
    tables = np.empty(words, np.int32)
    longest = max(SEGMENT, 3 * work // (2 * lanes))
    task = merge = part = word = 0
    for sequence in range(len(cached)):
        start, stop, fork = starts[sequence], starts[sequence + 1], forks[sequence]
        table = word
        word += (_extent(positions, start, stop)[1] - 1) // BLOCK_SIZE + 1
        for block in range(word - table):
            tables[table + block] = blocks[sequence, group, block]
        # The longest go first, so that short ones fill the end of the launch.
        for first in range(start + (stop - start - 1) // task_rows * task_rows, start - 1, -task_rows):
            count = min(task_rows, stop - first)
            lowest, end = _extent(positions, first, first + count)
            paths, routes, size = word, 1, max(end - fork, 0)
            if size:
                routes = _trace_paths(rows, parents, first, first + count, fork, tables[paths:], size)
                word += routes * size
            parts = (end + SEGMENT - 1) // SEGMENT
            split = end > longest and part + parts * count <= partials
            for index in range(parts if split else 1):
                begin = index * SEGMENT
                until, partial = (min(begin + SEGMENT, end), part + index * count) if split else (end, -1)
                _put(tasks, task, (first, count, lowest, begin, until, table, fork, paths, routes, size, partial))
                task += 1
            if split:
                for index in range(count):
                    _put(merges, merge, (first + index, part + index, parts, count))
                    merge += 1
                part += parts * count
    return rows, tasks[:task], merges[:merge], tables[:word]


@compiled
def group_copies(copies: Ints) -> Ints:
    """Cut the copies into groups in which none reads or writes a slot that an earlier one writes."""
    groups = np.empty((len(copies), _COPY_GROUP, 2), np.int32)
    count, size = 0, _COPY_GROUP
    for copy in range(len(copies)):
        source, target = copies[copy, 1], copies[copy, 2]
        clash = size == _COPY_GROUP
        for earlier in range(0 if clash else size):
            written = groups[count - 1, earlier, 1]
            clash |= (written == source) | (written == target)
        if clash:
            for spare in range(_COPY_GROUP):
                _put(groups[count], spare, (-1, -1))
            count, size = count + 1, 0
        groups[count - 1, size, 0], groups[count - 1, size, 1] = source, target
        size += 1
    return groups[:count]
