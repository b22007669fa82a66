"""The teacher-forced pass: an engine that follows given tokens, and notes where its own draws differ.

The given tokens are its drafts, so they cost a prefill. Each then takes the place of the token that was drawn, so one
that differs does not end the pass. All else is the ordinary engine: settings, endings, text and log-probabilities.
Past the given tokens it generates.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from drafters.protocol import Drafter, Drafts
from pipeline.checking.margin import margin
from pipeline.engine.engine import Engine
from pipeline.engine.engine_config import MAX_DRAFT
from pipeline.engine.model_runner import ModelRunner, ModelRunnerOutput
from pipeline.engine.request import Completion, Request
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.scheduler import RequestState, SchedulerOutput
from pipeline.engine.speculation.spec_decoder import SpecDecoder
from pipeline.model.tokenizer import Tokenizer
from reprise_kernels.interface import SamplerOutput, Step
from reprise_kernels.steps import plain_sampling

if TYPE_CHECKING:
    from torch import Tensor


class Mismatch(NamedTuple):
    """A given token that is not the one drawn after the given tokens before it."""

    place: int  # in the output
    drawn: int
    margin: float  # by how much the given token lost, in logits


class ForcedCompletion(NamedTuple):
    completion: Completion  # as if the given tokens had been drawn
    misses: list[Mismatch]


@dataclass
class _Script:
    tokens: np.ndarray
    misses: list[Mismatch] = field(default_factory=list)


class TeacherForcer:
    """Takes over the model and the KV cache of an engine that is idle."""

    def __init__(self, engine: Engine, rules: ParamsCompiler, tokenizer: Tokenizer) -> None:
        self._scripts: dict[Hashable, _Script] = {}  # by request
        self._vocabulary = engine.decoder.model.vocabulary
        runner = _ForcingRunner(engine)
        self.engine = Engine(runner, _ForcingSpecDecoder(runner, self._scripts), rules, tokenizer, engine.probe, "")

    def submit(self, request: Request, tokens: Sequence[int], *, urgent: bool = False) -> None:
        """The tokens are followed up to the first that the model does not have, since kernels do not check."""
        known = takewhile(lambda token: 0 <= token < self._vocabulary, tokens)
        self._scripts[request.key] = _Script(np.fromiter(known, np.int32))
        self.engine.submit(request, urgent=urgent)

    def step(self) -> list[ForcedCompletion]:
        finished = []
        for completion in self.engine.step():
            misses = self._scripts.pop(completion.key).misses
            if completion.error is None:  # a step may look past a stop string or an end token
                misses = [miss for miss in misses if miss.place < len(completion.token_ids)]
            finished.append(ForcedCompletion(completion, misses))
        return finished


class _ForcingRunner(ModelRunner, Drafter):
    """Drafts each sequence's script, and puts the script's tokens in place of the picks."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.decoder, engine.block_manager)
        self.scripts: dict[int, _Script] = {}  # by slot

    def start(self, slot: int, prompt: np.ndarray, seed: int, settings: Any) -> None:
        pass

    def extend(self, slots: np.ndarray, starts: np.ndarray, tokens: np.ndarray, hidden: Tensor | None) -> None:
        pass

    def finish(self, slot: int) -> None:
        del self.scripts[slot]

    def propose(self, slots: np.ndarray, limits: np.ndarray, floor: float) -> Drafts:
        drafts = Drafts.empty(len(slots), MAX_DRAFT)
        drafts.parents[:], drafts.chances[:] = np.arange(MAX_DRAFT) - 1, 1
        for i, slot in enumerate(slots.tolist()):
            ahead = self.scripts[slot].tokens[self._done(slot) : -1][: limits[i]]  # nothing is drawn after the last
            drafts.counts[i], drafts.tokens[i, : len(ahead)] = len(ahead), ahead
        return drafts

    def run(self, plan: SchedulerOutput, drafts: Drafts) -> ModelRunnerOutput:
        outcome = super().run(plan, drafts)
        missed = []
        for i in np.flatnonzero(plan.sampled).tolist():
            slot, first = int(plan.slots[i]), int(outcome.first_outputs[i])
            script, done = self.scripts[slot], self._done(slot)
            given = script.tokens[done : done + drafts.counts[i] + 1]
            strayed = np.flatnonzero(drafts.tokens[i, : len(given)][: len(given) - 1] != given[:-1])
            given = given[: strayed[0] + 1] if len(strayed) else given  # a grammar puts in and bars drafted tokens
            drawn = outcome.sampler_output.tokens[first : first + len(given)]
            missed += [(script, first + k, done + k) for k in np.flatnonzero((drawn != given) & (drawn >= 0)).tolist()]
        if not missed:
            return outcome
        sampler_output = SamplerOutput._make(array.copy() for array in outcome.sampler_output)
        logits = self._logits(outcome.step)
        for script, row, place in missed:
            token = int(script.tokens[place])
            script.misses.append(
                Mismatch(place, sampler_output.tokens.item(row), margin(logits[row], outcome.step.sampling, row, token))
            )
            sampler_output.tokens[row] = token
            if outcome.step.sampling.logprobs[row] >= 0:
                sampler_output.logprobs[row] = logits[row].log_softmax(0)[token].item()
        return outcome._replace(sampler_output=sampler_output)

    def _done(self, slot: int) -> int:
        return int(self.sequences.length[slot] - self.sequences.prompt_length[slot])

    def _logits(self, step: Step) -> Tensor:
        """A sampler may overwrite rows that have edits or masks. The step is then run again without them."""
        if len(step.sampling.edit_tokens) or len(step.sampling.masks):
            self.decoder.run(step._replace(copies=step.copies[:0], sampling=plain_sampling(len(step.outputs))))
        return self.decoder.logits().cpu()


class _ForcingSpecDecoder(SpecDecoder):
    """Hands each sequence's script to the follower. A drafter is not told a request's key."""

    def __init__(self, follower: _ForcingRunner, scripts: dict[Hashable, _Script]) -> None:
        super().__init__(follower, follower, MAX_DRAFT, adaptive=False)
        self._by_slot, self._by_key = follower.scripts, scripts

    def start(self, ticket: RequestState) -> None:
        self._by_slot[ticket.slot] = self._by_key[ticket.request.key]
        super().start(ticket)
