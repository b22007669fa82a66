"""Drafts with a head that reads the target's hidden states: `drafter=mtp` and `drafter=eagle3`.

The head's keys and values lie in the target's KV blocks, as further layers. So they are shared, copied, cached and
freed with the target's, and nothing here keeps account of them. The head's slot at position p is made from the target's
state at p and the token at p + 1. A sequence that parts from a shared prefix therefore finds, in that prefix's last
slot, the next token of the sequence that computed it. That can cost acceptance, and nothing else.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from drafters.protocol import Drafter, Drafts, Ints
from drafters.sampled_paths import NextTokens, PathSampler
from pipeline.engine.model_runner import ModelRunner
from pipeline.engine.scheduler import SchedulerOutput
from pipeline.engine.speculation.verification import AcceptedTokens
from reprise_kernels.interface import SamplingMetadata, Step
from reprise_kernels.steps import plain_sampling

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.model.heads.head_decoder import HeadDecoder

_NO_SAMPLING = plain_sampling(0)
_NO_COPIES = np.empty((0, 3), np.int32)


class HeadDrafter(Drafter):
    """`follow` must hear of every step of the target. No step may be in flight, and no KV copy pending, at any call."""

    def __init__(self, runner: ModelRunner, decoder: HeadDecoder) -> None:
        self.decoder = decoder
        self._runner, self._block_manager, self._sequences = runner, runner.block_manager, runner.sequences
        self._paths = PathSampler(self._sequences.capacity)
        # By seq_id: the hidden state that goes with the last real token, and the one for the last drafted token.
        self._real_states = decoder.new_states(self._sequences.capacity)
        self._drafted_states = decoder.new_states(self._sequences.capacity)

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        """The target's own record of the sequence serves."""

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: Tensor | None) -> None:
        self._paths.observe(seq_ids, starts, tokens)

    def finish(self, seq_id: int) -> None:
        self._paths.forget(seq_id)

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        # After a preemption, a sequence's earlier tokens may be computed again only in the coming step.
        caught_up = self._block_manager.computed[seq_ids] == self._sequences.length[seq_ids] - 1
        return self._paths.propose(seq_ids, limits * caught_up, min_prob, self._sample)

    @torch.inference_mode()
    def follow(self, scheduled: SchedulerOutput, drafts: Drafts, accepted: AcceptedTokens, states: Tensor) -> None:
        """Give the head the tokens that a committed step has computed. `states` has a row for each of the step's."""
        seq_ids = scheduled.seq_ids
        counts = scheduled.counts + np.maximum(accepted.counts - 1, 0)
        owners, offsets = _runs(counts)
        step_sizes = scheduled.counts + drafts.counts
        first_rows = step_sizes.cumsum() - step_sizes
        depths = offsets - scheduled.counts[owners]  # from 0 on, the token was drafted, and its row is its node's
        node_offsets = scheduled.counts[owners] + accepted.nodes[owners, np.maximum(depths, 0)]
        rows = first_rows[owners] + np.where(depths < 0, offsets, node_offsets)

        cached = self._block_manager.computed[seq_ids] - counts
        next_tokens = self._sequences.tokens[seq_ids[owners], cached[owners] + offsets + 1]
        step = self._step(seq_ids, cached, counts, next_tokens, _NO_SAMPLING)
        hidden = self.decoder.store(step, states[rows])
        last_rows = step.starts[1:] - 1
        self._real_states[seq_ids[scheduled.sampled]] = hidden[last_rows[scheduled.sampled]]

    @torch.inference_mode()
    def _sample(self, seq_ids: Ints, paths: Ints) -> NextTokens:
        """One row for each sequence. At depth 0 it is the last row of `follow` again, now with its logits."""
        sequences, depth = self._sequences, paths.shape[1]
        tokens, logprobs = np.full(len(seq_ids), -1, np.int32), np.zeros(len(seq_ids), np.float32)
        # Take the blocks that the target will need to verify the token. They reach further than the head's row.
        wanted = np.full(len(seq_ids), depth + 1, np.int32)
        has_room = self._block_manager.reserve_drafts(seq_ids, wanted) == wanted
        if has_room.any():
            ids, paths = seq_ids[has_room], paths[has_room]
            lengths = sequences.length[ids]
            last_tokens = paths[:, -1] if depth else sequences.tokens[ids, lengths - 1]
            sampling = self._runner.sampling_after(ids, paths)
            step = self._step(ids, lengths - 2 + depth, np.ones_like(ids), last_tokens, sampling)
            hidden = (self._drafted_states if depth else self._real_states)[ids]
            sampled, self._drafted_states[ids] = self.decoder.draft(step, hidden)
            tokens[has_room], logprobs[has_room] = sampled.tokens, sampled.logprobs
        return NextTokens(tokens, logprobs, sequences.are_end_tokens(seq_ids, tokens))

    def _step(self, seq_ids: Ints, cached: Ints, counts: Ints, tokens: Ints, sampling: SamplingMetadata) -> Step:
        """A chain of so many rows for each sequence. It samples from every row, or from none."""
        owners, offsets = _runs(counts)
        rows = np.arange(len(owners), dtype=np.int32)
        return Step(
            tokens=np.ascontiguousarray(tokens),
            positions=cached[owners] + offsets,
            parents=np.where(offsets > 0, rows - 1, -1),
            starts=np.append(0, counts).cumsum(dtype=np.int32),
            cached=cached,
            blocks=self._block_manager.blocks_of(seq_ids),
            outputs=rows[: len(sampling.seeds)],
            copies=_NO_COPIES,
            sampling=sampling,
        )


def _runs(counts: Ints) -> tuple[np.ndarray, Ints]:
    """For runs of these lengths, laid end to end: each element's run, and its offset in that run."""
    owners = np.repeat(np.arange(len(counts)), counts)
    firsts = counts.cumsum() - counts
    return owners, (np.arange(len(owners)) - firsts[owners]).astype(np.int32)
