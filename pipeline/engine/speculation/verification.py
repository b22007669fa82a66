"""Verification by equality: a drafted token is kept exactly when it is the token that was drawn before it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.kv.block_manager import BlockManager
from pipeline.engine.model_runner import ModelRunnerOutput
from pipeline.engine.scheduler import SchedulerOutput
from pipeline.engine.sequences import Sequences
from reprise_kernels.compiling import compiled

# How a sequence stands after a step. A negative status is the sampler's reason for picking no token.
RUNNING, ENDED, STOPPED, FULL = range(4)  # ENDED by an end token; STOPPED by a stop string


class AcceptedTokens(NamedTuple):
    """The tokens that a step adds to each of its S sequences. A stop string may still lower a count."""

    counts: np.ndarray  # [S]
    status: np.ndarray  # [S]
    tokens: np.ndarray  # [S, W + 1]
    rows: np.ndarray  # [S, W + 1] the output row that each was drawn from
    nodes: np.ndarray  # [S, W + 1] the drafted token that each equals; only the last can have none, -1


@compiled
def _walk(
    slots: np.ndarray,
    room: np.ndarray,
    ends: np.ndarray,
    picked: np.ndarray,
    first_outputs: np.ndarray,
    draft_tokens: np.ndarray,
    draft_parents: np.ndarray,
) -> tuple[np.ndarray, ...]:
    shape = (len(slots), draft_tokens.shape[1] + 1)
    counts, status = np.zeros(len(slots), np.int32), np.zeros(len(slots), np.int32)
    tokens, rows, nodes = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    for i in range(len(slots)):
        drafted, node = first_outputs[i + 1] - first_outputs[i] - 1, -1
        while drafted >= 0:
            row = first_outputs[i] + 1 + node
            token = picked[row]
            if token < 0:
                status[i] = token
                break
            parent, node = node, -1
            for child in range(parent + 1, drafted):
                if draft_parents[i, child] == parent and draft_tokens[i, child] == token:
                    node = child
                    break
            tokens[i, counts[i]], rows[i, counts[i]], nodes[i, counts[i]] = token, row, node
            counts[i] += 1
            if counts[i] == room[i]:
                status[i] = FULL
            for end in range(ends.shape[1]):
                if ends[slots[i], end] == token:
                    status[i] = ENDED
            if status[i] != RUNNING or node < 0:
                break
    return counts, status, tokens, rows, nodes


def verify(sequences: Sequences, plan: SchedulerOutput, drafts: Drafts, outcome: ModelRunnerOutput) -> AcceptedTokens:
    room = (sequences.max_length - sequences.length)[plan.slots]
    drawn = outcome.sampler_output.tokens, outcome.first_outputs
    return AcceptedTokens(*_walk(plan.slots, room, sequences.ends, *drawn, drafts.tokens, drafts.parents))


@compiled
def _append(
    slots: np.ndarray,
    counts: np.ndarray,
    tokens: np.ndarray,
    nodes: np.ndarray,
    known: np.ndarray,
    lengths: np.ndarray,
    blocks: np.ndarray,
    size: int,
) -> np.ndarray:
    moves, moved = np.empty((counts.sum(), 2), np.int32), 0
    for i in range(len(slots)):
        slot = slots[i]
        for depth in range(counts[i]):
            place, stored = lengths[slot] + depth, lengths[slot] + nodes[i, depth]
            known[slot, place] = tokens[i, depth]
            if depth < counts[i] - 1 and stored != place:
                moves[moved, 0] = blocks[slot, stored // size] * size + stored % size
                moves[moved, 1] = blocks[slot, place // size] * size + place % size
                moved += 1
        lengths[slot] += counts[i]
    return moves[:moved]


def commit(block_manager: BlockManager, plan: SchedulerOutput, kept: AcceptedTokens) -> None:
    """Append the kept tokens. All but the last of a sequence's were drafted, so are in the cache already."""
    known = block_manager.sequences.tokens, block_manager.sequences.length
    moves = _append(
        plan.slots, kept.counts, kept.tokens, kept.nodes, *known, block_manager.blocks, block_manager.block_size
    )
    block_manager.advance(plan.slots, plan.counts + np.maximum(kept.counts - 1, 0), moves)
