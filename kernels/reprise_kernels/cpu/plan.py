"""What a step needs before its pass on a CPU: each row's KV slots, and attention's chunks of rows."""

from __future__ import annotations

import numpy as np

from reprise_kernels.compiling import compiled, inlined
from reprise_kernels.cpu.attention_task import CHUNK
from reprise_kernels.cpu.kv import BLOCK

_FEWEST_SHARED_BLOCKS = 2
_LEAST_SHARED_SHARE = 1 / 3  # of a sequence's blocks. With less, its time goes to waiting for its own pages.


@inlined
def _shares_prefix(blocks: np.ndarray, cached: np.ndarray, a: int, b: int) -> bool:
    """Whether it pays to read the first blocks of these sequences once for both. Attention finds out how many."""
    whole_a, whole_b = cached[a] // BLOCK, cached[b] // BLOCK
    needed = max(int(max(whole_a, whole_b) * _LEAST_SHARED_SHARE), _FEWEST_SHARED_BLOCKS)
    if needed > min(whole_a, whole_b):
        return False
    for group in range(blocks.shape[1]):  # noqa: SIM110 - numba has no `any` of a generator
        if blocks[a, group, needed - 1] == blocks[b, group, needed - 1]:
            return True
    return False


@inlined
def _slot_mapping(starts: np.ndarray, cached: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    slots = np.empty((blocks.shape[1], starts[-1]), np.int64)
    for sequence in range(len(cached)):
        for row in range(starts[sequence], starts[sequence + 1]):
            index, offset = divmod(cached[sequence] + row - starts[sequence], BLOCK)
            for group in range(blocks.shape[1]):
                slots[group, row] = blocks[sequence, group, index] * BLOCK + offset
    return slots


@inlined
def _divide(starts: np.ndarray, cached: np.ndarray, blocks: np.ndarray, threads: int, chunks: np.ndarray) -> int:
    """A chunk is some rows of one sequence, or all the rows of neighbours that share a prefix."""
    count, size = 0, min((starts[-1] + threads - 1) // threads, CHUNK)
    for sequence in range(len(cached)):
        first, stop = starts[sequence], starts[sequence + 1]
        if count:
            leader, leaders_first = chunks[count - 1, 0], chunks[count - 1, 1]
            fits = leaders_first == starts[leader] and stop - leaders_first <= size
            if fits and _shares_prefix(blocks, cached, leader, sequence):
                chunks[count - 1, 2] = stop - leaders_first
                continue
        for row in range(first, stop, size):
            chunks[count, 0], chunks[count, 1], chunks[count, 2] = sequence, row, min(size, stop - row)
            count += 1
    return count


@compiled
def plan_step(
    starts: np.ndarray, cached: np.ndarray, blocks: np.ndarray, threads: int, chunks: np.ndarray
) -> tuple[np.ndarray, int]:
    """The KV slots [groups, T], and how many chunks it has written. There are enough for every thread."""
    return _slot_mapping(starts, cached, blocks), _divide(starts, cached, blocks, threads, chunks)
