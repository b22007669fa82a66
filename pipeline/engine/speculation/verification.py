"""Verification by equality: a drafted token is accepted exactly when it is the token sampled after its parent.

A step without drafts is the same walk, of one token.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.kv.block_manager import BlockManager
from pipeline.engine.kv.block_tables import AcceptedPaths
from pipeline.engine.model_runner import ModelRunnerOutput
from pipeline.engine.scheduler import SchedulerOutput
from pipeline.engine.sequences import Sequences
from reprise_kernels.compiling import compiled, inlined

# A sequence's status after a step: running, or what finished it. A negative one is the sampler's reason for no token.
RUNNING, END_TOKEN, STOP_STRING, MAX_LENGTH = range(4)


class AcceptedTokens(NamedTuple):
    """The tokens that a step adds to each of its S sequences, whose drafts have at most W."""

    counts: np.ndarray  # [S]
    status: np.ndarray  # [S]
    tokens: np.ndarray  # [S, W + 1]
    rows: np.ndarray  # [S, W + 1] the output row that each was sampled from
    nodes: np.ndarray  # [S, W + 1] the drafted token that each equals; only the last can have none, -1


@inlined
def _child_with_token(drafts: Drafts, i: int, parent: int, token: int) -> int:
    for node in range(parent + 1, drafts.counts[i]):
        if drafts.parents[i, node] == parent and drafts.tokens[i, node] == token:
            return node
    return -1


@compiled
def _walk(
    scheduled: SchedulerOutput,
    drafts: Drafts,
    sampled_tokens: np.ndarray,
    output_starts: np.ndarray,
    tokens_left: np.ndarray,
    end_tokens: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """The fields of `AcceptedTokens`: numba is slow to return a named tuple."""
    sequences, width = drafts.tokens.shape
    counts, status = np.zeros(sequences, np.int32), np.zeros(sequences, np.int32)
    shape = (sequences, width + 1)
    tokens, rows, nodes = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    for i, seq_id in enumerate(scheduled.seq_ids):
        if not scheduled.sampled[i]:
            continue
        node = -1
        for depth in range(width + 1):
            row = output_starts[i] + 1 + node
            token = sampled_tokens[row]
            if token < 0:
                status[i] = token
                break
            node = _child_with_token(drafts, i, node, token)
            tokens[i, depth], rows[i, depth], nodes[i, depth] = token, row, node
            counts[i] += 1
            if counts[i] == tokens_left[seq_id]:
                status[i] = MAX_LENGTH
            for column in range(end_tokens.shape[1]):
                if end_tokens[seq_id, column] == token:
                    status[i] = END_TOKEN
            if status[i] != RUNNING or node < 0:
                break
    return counts, status, tokens, rows, nodes


def verify(sequences: Sequences, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> AcceptedTokens:
    sampled_tokens, tokens_left = output.sampler_output.tokens, sequences.max_length - sequences.length
    walked = _walk(scheduled, output.drafts, sampled_tokens, output.output_starts, tokens_left, sequences.end_tokens)
    return AcceptedTokens._make(walked)


@compiled
def _append(seq_ids: np.ndarray, accepted: AcceptedTokens, sequence_tokens: np.ndarray, lengths: np.ndarray) -> None:
    for i, seq_id in enumerate(seq_ids):
        for depth in range(accepted.counts[i]):
            sequence_tokens[seq_id, lengths[seq_id] + depth] = accepted.tokens[i, depth]
        lengths[seq_id] += accepted.counts[i]


def commit(manager: BlockManager, scheduled: SchedulerOutput, accepted: AcceptedTokens) -> None:
    """Append the accepted tokens, and keep the state of those that were drafted."""
    _append(scheduled.seq_ids, accepted, manager.sequences.tokens, manager.sequences.length)
    manager.end_step(scheduled.seq_ids, scheduled.counts, AcceptedPaths(accepted.counts, accepted.nodes, accepted.rows))
