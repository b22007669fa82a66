"""The engine: requests in, completions out, one step at a time."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from time import perf_counter

from drafters.protocol import Drafter
from pipeline.engine.detokenizer import TextDecoder
from pipeline.engine.model_runner import ModelRunner, ModelRunnerOutput
from pipeline.engine.output_processor import OutputProcessor
from pipeline.engine.request import Completion, EngineStats, Request, checked_prompt
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sampling.params import SamplingParamsError
from pipeline.engine.scheduler import RequestState, Scheduler, SchedulerOutput
from pipeline.engine.speculation.spec_decoder import SpecDecoder
from pipeline.engine.speculation.verification import AcceptedTokens, commit, verify
from pipeline.errors import RowError
from pipeline.model.tokenizer import Tokenizer


class Engine:
    """Made by `build.load_engine`."""

    def __init__(
        self,
        runner: ModelRunner,
        spec_decoder: SpecDecoder,
        compiler: ParamsCompiler,
        tokenizer: Tokenizer,
        probe: str,
        description: str,
    ) -> None:
        kernels = runner.decoder.kernels
        self.numerics, self.probe, self.description = kernels.numerics, probe, description
        self.counters = EngineStats()
        self.decoder, self.block_manager, self._sequences = runner.decoder, runner.block_manager, runner.sequences
        self._runner, self._spec_decoder, self._compiler = runner, spec_decoder, compiler
        self._scheduler = Scheduler(runner.block_manager, kernels.limits.tokens, self._start, self.counters)
        self._output_processor = OutputProcessor(
            runner.sequences, TextDecoder(tokenizer, compiler.rules), self.counters
        )
        self._refused: list[Completion] = []

    @property
    def drafter(self) -> Drafter | None:
        return self._spec_decoder.drafter

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its output together."""
        return self._sequences.context

    @property
    def idle(self) -> bool:
        return not (self._scheduler.started or self._scheduler.waiting or self._refused)

    @property
    def room(self) -> int:
        """How many more requests it takes to keep the batch full."""
        return max(self._sequences.capacity - len(self._scheduler.started) - len(self._scheduler.waiting), 0)

    @property
    def kv_use(self) -> float:
        return 1 - self.block_manager.pool.free / self.block_manager.pool.size

    def submit(self, request: Request, *, urgent: bool = False) -> None:
        """Queue a request, at the front if it is urgent. One that cannot run comes back as an error."""
        try:
            compiled = self._compiler.compile(request.params)
            prompt = checked_prompt(request.prompt, self._sequences.context, self._sequences.vocabulary)
        except (SamplingParamsError, RowError) as error:
            failure = error if isinstance(error, RowError) else RowError("bad_setting", str(error))
            self._refused.append(Completion(request.key, "error", error=str(failure)))
            return
        enqueue = self._scheduler.waiting.appendleft if urgent else self._scheduler.waiting.append
        enqueue(RequestState(request, compiled, prompt))

    def cancel(self, keys: Collection[Hashable]) -> None:
        self._refused = [completion for completion in self._refused if completion.key not in keys]
        for seq_id in self._scheduler.cancel(keys):
            self._close(seq_id)

    def step(self) -> list[Completion]:
        """One pass through the model. Prefill, decoding and verification differ only in the tokens they bring."""
        scheduled = self._scheduler.schedule()
        refused, self._refused = self._refused, []
        if not len(scheduled.seq_ids):
            return refused
        drafts = self._spec_decoder.draft(scheduled)
        began = perf_counter()
        output = self._runner.run(scheduled, drafts)
        accepted = verify(self._sequences, scheduled, output)
        accepted = self._output_processor.cut_at_stop_strings(scheduled, accepted)
        self._output_processor.record(scheduled, output, accepted)
        commit(self.block_manager, scheduled, accepted)
        self._spec_decoder.observe(scheduled, drafts, accepted, perf_counter() - began)
        return refused + self._finish(scheduled, output, accepted)

    def _start(self, state: RequestState) -> None:
        self._output_processor.open(state.seq_id, state.request)
        self._spec_decoder.start(state)

    def _finish(
        self, scheduled: SchedulerOutput, output: ModelRunnerOutput, accepted: AcceptedTokens
    ) -> list[Completion]:
        """Complete the sequences that this step has ended."""
        completions = []
        for i in accepted.status.nonzero()[0].tolist():
            seq_id = int(scheduled.seq_ids[i])
            request, error = self._scheduler.started[seq_id].request, output.grammar_errors.get(seq_id)
            completions.append(self._output_processor.completion(seq_id, request, accepted.status[i], error))
            self._close(seq_id)
        return completions

    def _close(self, seq_id: int) -> None:
        self._spec_decoder.finish(seq_id)
        self._output_processor.close(seq_id)
        self._scheduler.finish(seq_id)
