"""The engine: requests in, completions out, one step at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Hashable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from drafters.protocol import Drafter
from pipeline.engine.detokenizer import TextDecoder
from pipeline.engine.kv.forecast import KvForecast
from pipeline.engine.model_runner import ModelRunner, ModelRunnerOutput, SubmittedStep
from pipeline.engine.output_lengths import LengthCounter, OutputLengths
from pipeline.engine.output_processor import FinishedOutput, OutputProcessor
from pipeline.engine.request import Completion, EngineStats, Request, checked_pair, checked_prompt
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sampling.params import SamplingParamsError
from pipeline.engine.scheduler import NO_STEP, RequestState, Scheduler, SchedulerOutput
from pipeline.engine.scoring import Scorer, scoring_params
from pipeline.engine.speculation.spec_decoder import SpecDecoder, StepDrafts
from pipeline.engine.speculation.verification import MAX_LENGTH, AcceptedTokens, commit, verify
from pipeline.errors import RowError


class Overlap(NamedTuple):
    """`step` returns with the next step submitted, so that the device works while the host does."""

    split_from: int | None  # so many running sequences alternate in two half-batches; None: they never do


class _StepInFlight(NamedTuple):
    submitted: SubmittedStep
    drafted: StepDrafts
    began: float


class Engine:
    """Made by `build.load_engine`."""

    def __init__(
        self,
        runner: ModelRunner,
        spec_decoder: SpecDecoder,
        compiler: ParamsCompiler,
        text_decoder: TextDecoder,
        probe: str,
        description: str,
        overlap: Overlap | None = None,
    ) -> None:
        kernels = runner.decoder.kernels
        self.numerics, self.probe, self.description = kernels.numerics, probe, description
        self.counters = EngineStats()
        self.decoder, self.block_manager, self._sequences = runner.decoder, runner.block_manager, runner.sequences
        self._runner, self._spec_decoder, self._compiler = runner, spec_decoder, compiler
        self._overlap = overlap
        forecast = KvForecast(runner.block_manager, lambda: self.output_lengths)
        self._scheduler = Scheduler(
            runner.block_manager, forecast, kernels.limits, self._start, self.counters, overlap and overlap.split_from
        )
        self._output_processor = OutputProcessor(runner.sequences, text_decoder, self.counters)
        self._scorer = Scorer(runner.sequences, self.counters)
        self._in_flight: deque[_StepInFlight] = deque()
        self._last_step_ended = 0.0
        # What the next `step` returns:
        self._completed: list[Completion] = []  # refused or scored, so with no text to decode
        self._finished: list[FinishedOutput] = []
        self._lengths = LengthCounter()

    @property
    def drafter(self) -> Drafter | None:
        return self._spec_decoder.drafter

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its output together."""
        return self._sequences.context

    @property
    def idle(self) -> bool:
        return not (self._scheduler.started or self._scheduler.waiting or self._completed or self._finished)

    @property
    def room(self) -> int:
        """How many more requests it takes to keep the batch full."""
        return max(self._sequences.capacity - len(self._scheduler.started) - len(self._scheduler.waiting), 0)

    @property
    def kv_use(self) -> float:
        return 1 - self.block_manager.pool.free / self.block_manager.pool.size

    @property
    def output_lengths(self) -> OutputLengths:
        so_far = np.minimum(self._sequences.length, self._sequences.scored_length) - self._sequences.prompt_length
        return self._lengths.snapshot(so_far[list(self._scheduler.started)])

    def submit(self, request: Request, *, urgent: bool = False) -> None:
        """Queue a request, at the front if it is urgent. One that cannot run comes back as an error."""
        try:
            state = self._checked(request)
        except (SamplingParamsError, RowError) as error:
            failure = error if isinstance(error, RowError) else RowError("bad_setting", str(error))
            self._completed.append(Completion(request.key, "error", error=str(failure)))
            return
        self._scheduler.add(state, urgent=urgent)

    def cancel(self, keys: Collection[Hashable]) -> None:
        while self._in_flight:
            self._commit_oldest_step()
        self._completed = [completion for completion in self._completed if completion.key not in keys]
        self._finished = [output for output in self._finished if output.key not in keys]
        for seq_id in self._scheduler.cancel(keys):
            self._close(seq_id)

    def cancel_all(self) -> None:
        """Drop every request, which leaves the engine idle. What they have computed stays in the prefix cache."""
        scheduler = self._scheduler
        unfinished = {state.request.key for state in (*scheduler.waiting, *scheduler.started.values())}
        self.cancel(unfinished)
        self._completed, self._finished = [], []

    def reset_prefix_cache(self) -> None:
        """Forget all cached keys, values and recurrent states, as new weights require. The drafter is left alone."""
        if self._scheduler.started:
            raise RuntimeError("The prefix cache cannot be reset while a request is running.")
        self.block_manager.reset_prefix_cache()

    def reset_output_lengths(self) -> None:
        """Forget them, before requests that are unlike the earlier ones. Admission and the time left start anew."""
        self._lengths = LengthCounter()

    def step(self) -> list[Completion]:
        """One pass through the model. Prefill, decoding, verification and scoring differ only in their tokens."""
        self._submit_steps()
        if self._in_flight:
            self._commit_oldest_step()
        if self._overlap:  # before the detokenizer's work, and the caller's
            self._submit_steps()
        completions = self._completed + [output.completion() for output in self._finished]
        self._completed, self._finished = [], []
        return completions

    def _checked(self, request: Request) -> RequestState:
        limits = self._sequences.context, self._sequences.vocabulary
        if request.continuation is None:
            compiled = self._compiler.compile(request.params)
            return RequestState(request, compiled, checked_prompt(request.prompt, *limits))
        compiled = self._compiler.compile(scoring_params(request.params.logprobs))
        return RequestState(request, compiled, *checked_pair(request.prompt, request.continuation, *limits))

    def _submit_steps(self) -> None:
        while (scheduled := self._scheduler.schedule()) is not NO_STEP:
            drafted = self._spec_decoder.draft(scheduled, device_is_busy=bool(self._in_flight))
            began = perf_counter()
            self._in_flight.append(_StepInFlight(self._runner.submit(scheduled, drafted.drafts), drafted, began))

    def _commit_oldest_step(self) -> None:
        submitted, drafted, began = self._in_flight.popleft()
        scheduled, output = submitted.scheduled, self._runner.wait(submitted)
        accepted = verify(self._sequences, scheduled, output)
        accepted = self._output_processor.cut_at_stop_strings(scheduled, accepted)
        self._output_processor.record(scheduled, output, accepted)
        commit(self.block_manager, scheduled, accepted)
        self._scheduler.end_oldest_step()
        began, self._last_step_ended = max(began, self._last_step_ended), perf_counter()  # it may have been queued
        self._spec_decoder.observe(scheduled, drafted, accepted, self._last_step_ended - began)
        self._finish(scheduled, output, accepted)
        self._record_scores(scheduled, output)

    def _start(self, state: RequestState) -> None:
        if state.continuation is None:
            self._output_processor.open(state.seq_id, state.request)
            self._spec_decoder.start(state)
        else:
            self._scorer.open(state.seq_id, state.request)
        self._lengths.start(int(self._sequences.max_length[state.seq_id]) - len(state.prompt))

    def _finish(self, scheduled: SchedulerOutput, output: ModelRunnerOutput, accepted: AcceptedTokens) -> None:
        """Take out the sequences that this step has ended."""
        for i in accepted.status.nonzero()[0].tolist():
            seq_id, status = scheduled.seq_ids.item(i), accepted.status.item(i)
            key, error = self._scheduler.started[seq_id].request.key, output.grammar_errors.get(seq_id)
            finished = self._output_processor.finish(seq_id, key, status, error)
            self._finished.append(finished)
            self._lengths.end(len(finished.tokens) if status > 0 else 0, at_own_limit=status == MAX_LENGTH)
            self._close(seq_id)

    def _record_scores(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> None:
        """Keep the step's scores, and take out the sequences that have all of theirs."""
        for i, seq_id in scheduled.scoring():
            rows = slice(output.output_starts[i], output.output_starts[i + 1])
            if completion := self._scorer.record(seq_id, output.sampler_output, rows):
                self._completed.append(completion)
                self._lengths.end(len(completion.token_ids), at_own_limit=True)
                self._close(seq_id)

    def _close(self, seq_id: int) -> None:
        if seq_id in self._sequences.scoring:
            self._scorer.close(seq_id)
        else:
            self._spec_decoder.finish(seq_id)
            self._output_processor.close(seq_id)
        self._scheduler.finish(seq_id)
