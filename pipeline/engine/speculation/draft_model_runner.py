"""Runs a draft model for `drafters.model`, with the target's machinery: the same settings, edits and noise."""

from __future__ import annotations

from typing import Any

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.model_runner import ModelRunner
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.scheduler import SchedulerOutput, share_out


class DraftModelRunner:
    """Follows the `drafters.model.Sampler` protocol. A sequence is computed only when a token is asked of it."""

    def __init__(self, runner: ModelRunner, rules: ParamsCompiler) -> None:
        self._runner, self._block_manager, self._sequences, self._rules = (
            runner,
            runner.block_manager,
            runner.sequences,
            rules,
        )
        self.context = runner.sequences.context

    def open(self, slot: int, prompt: np.ndarray, seed: int, settings: Any) -> None:
        self._sequences.open(slot, self._known(prompt), seed, self._rules.compile(settings))
        self._sequences.logprobs[slot] = 0

    def close(self, slot: int) -> None:
        self._block_manager.release(slot)
        self._sequences.close(slot)

    def replace_from(self, slot: int, place: int, tokens: np.ndarray) -> None:
        sequences, stop = self._sequences, place + len(tokens)
        old = sequences.tokens[slot, place : min(stop, sequences.length[slot])]
        same = int(np.append(old == tokens[: len(old)], False).argmin())
        self._block_manager.rewind(slot, min(place + same, stop - 1))
        sequences.tokens[slot, place:stop], sequences.length[slot] = self._known(tokens), stop

    def draw(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sequences, block_manager = self._sequences, self._block_manager
        tokens, logprobs = np.full(len(slots), -1, np.int32), np.zeros(len(slots), np.float32)
        lengths = sequences.length[slots]
        for slot in slots[block_manager.held[slots] == 0].tolist():
            # Only the prompt is shared: what follows it in another slot may be a guess, and be rewritten.
            prefix = block_manager.find(sequences.tokens[slot, : sequences.prompt_length[slot]], prompts_only=True)
            if block_manager.cost(prefix, int(sequences.length[slot])) <= block_manager.pool.free:
                block_manager.open(slot, prefix)
        left = np.flatnonzero(block_manager.held[slots])
        left = left[(block_manager.grow(slots[left], lengths[left]) >= lengths[left]) & (lengths[left] < self.context)]
        while len(left):
            pending = lengths[left] - block_manager.computed[slots[left]]
            counts = share_out(pending, self._runner.decoder.kernels.limits.tokens)
            taken = np.count_nonzero(counts)
            plan = SchedulerOutput(slots[left[:taken]], counts[:taken], (counts == pending)[:taken])
            sampler_output = self._runner.run(plan, Drafts.empty(int(taken), 0)).sampler_output
            block_manager.advance(plan.slots, plan.counts)
            done, left = left[counts == pending], left[counts < pending]
            tokens[done], logprobs[done] = sampler_output.tokens, sampler_output.logprobs
        drawn = slots[tokens >= 0]
        sequences.tokens[drawn, sequences.length[drawn]] = tokens[tokens >= 0]
        sequences.length[drawn] += 1
        return tokens, logprobs

    def is_end(self, slot: int, token: int) -> bool:
        return self._sequences.is_end(slot, token)

    def _known(self, tokens: np.ndarray) -> np.ndarray:
        """A target whose matrices are padded further than the draft model's can sample an id from the padding."""
        return np.minimum(tokens, self._sequences.vocabulary - 1)
