"""Runs a draft model for `drafters.model`, with the target's machinery: the same settings, edits and noise."""

from __future__ import annotations

from typing import Any

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.rules import RuleBook
from pipeline.engine.runner import Runner
from pipeline.engine.scheduler import Plan, share_out


class DraftRunner:
    """Follows the `drafters.model.Sampler` protocol. A sequence is computed only when a token is asked of it."""

    def __init__(self, runner: Runner, rules: RuleBook) -> None:
        self._runner, self._ledger, self._sequences, self._rules = runner, runner.ledger, runner.sequences, rules
        self.context = runner.sequences.context

    def open(self, slot: int, prompt: np.ndarray, seed: int, settings: Any) -> None:
        self._sequences.open(slot, self._known(prompt), seed, self._rules.compile(settings))
        self._sequences.logprobs[slot] = 0

    def close(self, slot: int) -> None:
        self._ledger.release(slot)
        self._sequences.close(slot)

    def replace_from(self, slot: int, place: int, tokens: np.ndarray) -> None:
        sequences, stop = self._sequences, place + len(tokens)
        old = sequences.tokens[slot, place : min(stop, sequences.length[slot])]
        same = int(np.append(old == tokens[: len(old)], False).argmin())
        self._ledger.rewind(slot, min(place + same, stop - 1))
        sequences.tokens[slot, place:stop], sequences.length[slot] = self._known(tokens), stop

    def draw(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sequences, ledger = self._sequences, self._ledger
        tokens, logprobs = np.full(len(slots), -1, np.int32), np.zeros(len(slots), np.float32)
        lengths = sequences.length[slots]
        for slot in slots[ledger.held[slots] == 0].tolist():
            # Only the prompt is shared: what follows it in another slot may be a guess, and be rewritten.
            prefix = ledger.find(sequences.tokens[slot, : sequences.prompt_length[slot]], prompts_only=True)
            if ledger.cost(prefix, int(sequences.length[slot])) <= ledger.pool.free:
                ledger.open(slot, prefix)
        left = np.flatnonzero(ledger.held[slots])
        left = left[(ledger.grow(slots[left], lengths[left]) >= lengths[left]) & (lengths[left] < self.context)]
        while len(left):
            pending = lengths[left] - ledger.computed[slots[left]]
            counts = share_out(pending, self._runner.decoder.kernels.limits.tokens)
            taken = np.count_nonzero(counts)
            plan = Plan(slots[left[:taken]], counts[:taken], (counts == pending)[:taken])
            picks = self._runner.run(plan, Drafts.empty(int(taken), 0)).picks
            ledger.advance(plan.slots, plan.counts)
            done, left = left[counts == pending], left[counts < pending]
            tokens[done], logprobs[done] = picks.tokens, picks.logprobs
        drawn = slots[tokens >= 0]
        sequences.tokens[drawn, sequences.length[drawn]] = tokens[tokens >= 0]
        sequences.length[drawn] += 1
        return tokens, logprobs

    def is_end(self, slot: int, token: int) -> bool:
        return self._sequences.is_end(slot, token)

    def _known(self, tokens: np.ndarray) -> np.ndarray:
        """A target whose matrices are padded further than the draft model's can sample an id from the padding."""
        return np.minimum(tokens, self._sequences.vocabulary - 1)
