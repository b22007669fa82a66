"""Runs a draft model for `drafters.model`, with the target's machinery: the same parameters, edits and noise."""

from __future__ import annotations

from typing import Any

import numpy as np

from drafters.protocol import Drafts
from drafters.sampled_paths import NextTokens
from pipeline.engine.model_runner import ModelRunner
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.scheduler import SchedulerOutput, grant_in_order


class DraftModelRunner:
    """Follows the `drafters.model.DraftModel` protocol. A sequence is computed only when a token is asked of it."""

    def __init__(self, runner: ModelRunner, compiler: ParamsCompiler) -> None:
        self._runner, self._compiler = runner, compiler
        self._block_manager, self._sequences = runner.block_manager, runner.sequences
        self.max_sequences, self.context = runner.sequences.capacity, runner.sequences.context
        self._real_lengths = np.zeros(runner.sequences.capacity, np.int32)  # what follows them is a draft

    def open(self, seq_id: int, prompt: np.ndarray, seed: int, params: Any) -> None:
        self._sequences.open(seq_id, self._clipped(prompt), seed, self._compiler.compile(params))
        self._sequences.logprobs[seq_id], self._real_lengths[seq_id] = 0, len(prompt)

    def close(self, seq_id: int) -> None:
        self._block_manager.release(seq_id)
        self._sequences.close(seq_id)

    def replace_from(self, seq_id: int, position: int, tokens: np.ndarray) -> None:
        sequences, end = self._sequences, position + len(tokens)
        old = sequences.all_tokens(seq_id)[position:end]
        changed = np.flatnonzero(old != tokens[: len(old)])
        unchanged = int(changed[0]) if len(changed) else len(old)
        self._block_manager.rewind(seq_id, min(position + unchanged, end - 1))  # the last is run, to sample from
        sequences.tokens[seq_id, position:end] = self._clipped(tokens)
        sequences.length[seq_id] = self._real_lengths[seq_id] = end

    def sample(self, seq_ids: np.ndarray) -> NextTokens:
        sequences, manager = self._sequences, self._block_manager
        tokens, logprobs = np.full(len(seq_ids), -1, np.int32), np.zeros(len(seq_ids), np.float32)
        lengths = sequences.length[seq_ids]
        left = self._start(seq_ids, lengths)
        while len(left):  # more than one pass only for a prefill that does not fit in one
            chunks = manager.reserve(seq_ids[left])
            if not chunks.all():
                left = left[chunks > 0]
                continue
            uncomputed = lengths[left] - manager.computed[seq_ids[left]]
            counts = grant_in_order(chunks, self._runner.decoder.kernels.limits.tokens)
            taken, done = int(np.count_nonzero(counts)), counts == uncomputed
            scheduled = SchedulerOutput(seq_ids[left[:taken]], counts[:taken], done[:taken], np.zeros(taken, np.int32))
            sampled = self._runner.submit(scheduled, Drafts.empty(taken, 0)).wait()
            manager.end_step(scheduled.seq_ids, scheduled.counts)
            tokens[left[done]], logprobs[left[done]] = sampled.tokens, sampled.logprobs
            left = left[~done]
        grown = seq_ids[tokens >= 0]
        sequences.tokens[grown, sequences.length[grown]] = tokens[tokens >= 0]
        sequences.length[grown] += 1
        return NextTokens(tokens, logprobs, sequences.are_end_tokens(seq_ids, tokens))

    def _start(self, seq_ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Give new sequences their state while there is room. Returns the indices of those that can be run."""
        sequences, manager = self._sequences, self._block_manager
        for seq_id in seq_ids[~manager.is_running(seq_ids)].tolist():
            # Only the prompt is shared: what follows it in another sequence may be a draft, and be rewritten.
            prompt = sequences.tokens[seq_id, : sequences.prompt_length[seq_id]]
            prefix, _ = manager.find_prefix(prompt, prompts_only=True)
            if manager.has_room(prefix, int(sequences.length[seq_id])):
                manager.allocate(seq_id, prefix)
        ready = manager.is_running(seq_ids) & (lengths < self.context)
        for i in np.flatnonzero(manager.computed[seq_ids] == self._real_lengths[seq_ids]).tolist():
            ready[i] &= manager.mark(seq_ids.item(i))  # its next token is a guess
        return np.flatnonzero(ready)

    def _clipped(self, tokens: np.ndarray) -> np.ndarray:
        """A target whose matrices are padded further than the draft model's can sample an id from the padding."""
        return np.minimum(tokens, self._sequences.vocabulary - 1)
