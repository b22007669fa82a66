"""Teacher forcing: an engine that follows given tokens, and notes where its own draws differ.

The forced tokens are its drafts, so they cost a prefill. Each then takes the place of the token that was drawn, so one
that differs does not end the pass. All else is the ordinary engine: settings, endings, text and log-probabilities.
Past the forced tokens it generates.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from drafters.protocol import Drafter, Drafts
from pipeline.checking.margin import margin
from pipeline.engine.detokenizer import TextDecoder
from pipeline.engine.engine import Engine
from pipeline.engine.engine_config import MAX_DRAFT
from pipeline.engine.model_runner import ModelRunner, ModelRunnerOutput, SubmittedStep
from pipeline.engine.request import Completion, Request
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.scheduler import RequestState, SchedulerOutput
from pipeline.engine.sequences import Sequences
from pipeline.engine.speculation.spec_decoder import SpecDecoder
from pipeline.model.tokenizer import Tokenizer
from reprise_kernels.interface import SamplerOutput

if TYPE_CHECKING:
    from torch import Tensor


class Mismatch(NamedTuple):
    """A forced token that is not the one drawn after the forced tokens before it."""

    position: int  # in the output
    drawn: int
    margin: float  # by how much the forced token lost, in logits


class ForcedCompletion(NamedTuple):
    completion: Completion  # as if the forced tokens had been drawn
    mismatches: list[Mismatch]


@dataclass
class _ForcedSequence:
    tokens: np.ndarray
    mismatches: list[Mismatch] = field(default_factory=list)


class TeacherForcer:
    """Takes over the model and the KV cache of an engine that is idle."""

    def __init__(self, engine: Engine, compiler: ParamsCompiler, tokenizer: Tokenizer) -> None:
        self._by_key: dict[Hashable, _ForcedSequence] = {}
        self._vocabulary = engine.decoder.model.vocabulary
        drafter = _ForcedTokenDrafter(engine.block_manager.sequences)
        runner = _ForcingRunner(engine, drafter)
        spec_decoder = _ForcingSpecDecoder(runner, drafter, self._by_key)
        self.engine = Engine(runner, spec_decoder, compiler, TextDecoder(tokenizer, compiler.rules), engine.probe, "")

    def submit(self, request: Request, tokens: Sequence[int], *, urgent: bool = False) -> None:
        """The tokens are forced up to the first that the model does not have, since kernels do not check."""
        known = takewhile(lambda token: 0 <= token < self._vocabulary, tokens)
        self._by_key[request.key] = _ForcedSequence(np.fromiter(known, np.int32))
        self.engine.submit(request, urgent=urgent)

    def step(self) -> list[ForcedCompletion]:
        finished = []
        for completion in self.engine.step():
            mismatches = self._by_key.pop(completion.key).mismatches
            if completion.error is None:  # a step may look past a stop string or an end token
                mismatches = [one for one in mismatches if one.position < len(completion.token_ids)]
            finished.append(ForcedCompletion(completion, mismatches))
        return finished


class _ForcedTokenDrafter(Drafter):
    """Drafts each sequence's next forced tokens, as a path."""

    def __init__(self, sequences: Sequences) -> None:
        self.by_seq_id: dict[int, _ForcedSequence] = {}
        self._sequences = sequences

    def output_length(self, seq_id: int) -> int:
        return int(self._sequences.length[seq_id] - self._sequences.prompt_length[seq_id])

    def remaining(self, seq_id: int) -> np.ndarray:
        return self.by_seq_id[seq_id].tokens[self.output_length(seq_id) :]

    def start(self, seq_id: int, prompt: np.ndarray, seed: int, params: Any) -> None:
        pass

    def extend(self, seq_ids: np.ndarray, starts: np.ndarray, tokens: np.ndarray, hidden: Tensor | None) -> None:
        pass

    def finish(self, seq_id: int) -> None:
        del self.by_seq_id[seq_id]

    def propose(self, seq_ids: np.ndarray, limits: np.ndarray, min_prob: float) -> Drafts:
        drafts = Drafts.empty(len(seq_ids), MAX_DRAFT)
        drafts.parents[:] = np.arange(MAX_DRAFT) - 1
        drafts.probs[:] = 1
        for i, seq_id in enumerate(seq_ids.tolist()):
            path = self.remaining(seq_id)[:-1][: limits[i]]  # nothing is drawn after the last token
            drafts.counts[i] = len(path)
            drafts.tokens[i, : len(path)] = path
        return drafts


class _ForcingSpecDecoder(SpecDecoder):
    """Tells the drafter which request has which seq_id, as the drafter protocol does not."""

    def __init__(
        self, runner: ModelRunner, drafter: _ForcedTokenDrafter, by_key: dict[Hashable, _ForcedSequence]
    ) -> None:
        super().__init__(runner, drafter, MAX_DRAFT, adaptive=False)
        self._by_seq_id, self._by_key = drafter.by_seq_id, by_key

    def start(self, state: RequestState) -> None:
        self._by_seq_id[state.seq_id] = self._by_key[state.request.key]
        super().start(state)


class _ForcingRunner(ModelRunner):
    """Returns the forced tokens in place of the drawn ones, and notes where they differ."""

    def __init__(self, engine: Engine, drafter: _ForcedTokenDrafter) -> None:
        super().__init__(engine.decoder, engine.block_manager)
        self._drafter = drafter

    def wait(self, submitted: SubmittedStep) -> ModelRunnerOutput:
        output = super().wait(submitted)
        differing = list(self._differing(submitted.scheduled, output))
        if not differing:
            return output
        sampled = SamplerOutput._make(array.copy() for array in output.sampler_output)
        logits, sampling = self.decoder.unedited_logits(output.step).cpu(), output.step.sampling
        for forced, position, row in differing:
            token = int(forced.tokens[position])
            lost_by = margin(logits[row], sampling, row, token)
            forced.mismatches.append(Mismatch(position, int(sampled.tokens[row]), lost_by))
            sampled.tokens[row] = token
            if sampling.logprobs[row] >= 0:
                sampled.logprobs[row] = logits[row].log_softmax(0)[token].item()
        return output._replace(sampler_output=sampled)

    def _differing(
        self, scheduled: SchedulerOutput, output: ModelRunnerOutput
    ) -> Iterator[tuple[_ForcedSequence, int, int]]:
        """The sequence, the position in its output, and the step's output row, where another token was drawn."""
        drafts = output.drafts
        for i in np.flatnonzero(scheduled.sampled).tolist():
            seq_id, first_row = int(scheduled.seq_ids[i]), int(output.output_starts[i])
            forced = self._drafter.remaining(seq_id)[: drafts.counts[i] + 1]
            # A grammar may replace or bar a drafted token. The rows after it did not see the forced tokens.
            inputs = forced[:-1]
            replaced = np.flatnonzero(drafts.tokens[i, : len(inputs)] != inputs)
            if len(replaced):
                forced = forced[: replaced[0] + 1]
            drawn = output.sampler_output.tokens[first_row : first_row + len(forced)]
            for k in np.flatnonzero((drawn != forced) & (drawn >= 0)).tolist():  # a negative one is an error's code
                yield self._drafter.by_seq_id[seq_id], self._drafter.output_length(seq_id) + k, first_row + k
