"""The engine: requests in, completions out, one step at a time."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from time import perf_counter

from drafters.protocol import Drafter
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
        speculation: SpecDecoder,
        rules: ParamsCompiler,
        tokenizer: Tokenizer,
        probe: str,
        description: str,
    ) -> None:
        kernels = runner.decoder.kernels
        self.numerics, self.probe, self.description = kernels.numerics, probe, description
        self.counters = EngineStats()
        self.decoder, self.block_manager = runner.decoder, runner.block_manager
        self._runner, self._speculation, self._rules, self._sequences = runner, speculation, rules, runner.sequences
        self._scheduler = Scheduler(runner.block_manager, kernels.limits.tokens, self._start, self.counters)
        self._transcripts = OutputProcessor(runner.sequences, tokenizer, self.counters)
        self._refused: list[Completion] = []

    @property
    def drafter(self) -> Drafter | None:
        return self._speculation.drafter

    @property
    def idle(self) -> bool:
        return not (self._scheduler.tickets or self._scheduler.waiting or self._refused)

    @property
    def room(self) -> int:
        """How many more requests it takes to keep the batch full."""
        return max(len(self._sequences.length) - len(self._scheduler.tickets) - len(self._scheduler.waiting), 0)

    @property
    def kv_use(self) -> float:
        return 1 - self.block_manager.pool.free / self.block_manager.pool.size

    def submit(self, request: Request, *, urgent: bool = False) -> None:
        """Queue a request, at the front if it is urgent. One that cannot run comes back as an error."""
        try:
            rules = self._rules.compile(request.settings)
            prompt = checked_prompt(request.prompt, self._sequences.context, self._sequences.vocabulary)
        except (SamplingParamsError, RowError) as error:
            failure = error if isinstance(error, RowError) else RowError("bad_setting", str(error))
            self._refused.append(Completion(request.key, "error", error=str(failure)))
            return
        ticket, waiting = RequestState(request, rules, prompt), self._scheduler.waiting
        waiting.appendleft(ticket) if urgent else waiting.append(ticket)

    def cancel(self, keys: Collection[Hashable]) -> None:
        self._refused = [completion for completion in self._refused if completion.key not in keys]
        for slot in self._scheduler.withdraw(keys):
            self._close(slot)

    def step(self) -> list[Completion]:
        """One pass through the model. Prefill, decoding and verification differ only in the tokens they bring."""
        plan = self._scheduler.schedule()
        finished, self._refused = self._refused, []
        if not len(plan.slots):
            return finished
        drafts = self._speculation.draft(plan)
        began = perf_counter()
        outcome = self._runner.run(plan, drafts)
        kept = verify(self._sequences, plan, drafts, outcome)
        self._transcripts.cut_at_stops(plan, kept)
        self._transcripts.record(plan, drafts, outcome, kept)
        commit(self.block_manager, plan, kept)
        self._speculation.learn(plan, drafts, kept, perf_counter() - began)
        return finished + self._retire(plan, outcome, kept)

    def _start(self, ticket: RequestState) -> None:
        self._transcripts.open(ticket.slot, ticket.request)
        self._speculation.start(ticket)

    def _retire(self, plan: SchedulerOutput, outcome: ModelRunnerOutput, kept: AcceptedTokens) -> list[Completion]:
        finished = []
        for i in kept.status.nonzero()[0].tolist():
            slot = int(plan.slots[i])
            request = self._scheduler.tickets[slot].request
            finished.append(self._transcripts.completion(slot, request, kept.status[i], outcome.failures.get(slot)))
            self._close(slot)
        return finished

    def _close(self, slot: int) -> None:
        self._speculation.finish(slot)
        self._transcripts.close(slot)
        self._scheduler.finish(slot)
