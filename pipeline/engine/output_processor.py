"""What is kept of each sequence beyond its tokens: text, log-probabilities and effort. Makes its Completion."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.detokenizer import Detokenizer
from pipeline.engine.engine_config import MAX_DRAFT
from pipeline.engine.model_runner import ModelRunnerOutput, among
from pipeline.engine.request import Completion, EngineStats, Request, SpecDecodeStats
from pipeline.engine.scheduler import SchedulerOutput
from pipeline.engine.sequences import Sequences
from pipeline.engine.speculation.verification import ENDED, FULL, STOPPED, AcceptedTokens
from pipeline.errors import RowError
from pipeline.model.tokenizer import Tokenizer
from reprise_kernels.compiling import compiled
from reprise_kernels.interface import NOT_FINITE


@dataclass
class _Scores:
    alternatives: int
    own: list[float] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)


@compiled
def _tally(
    slots: np.ndarray,
    counts: np.ndarray,
    nodes: np.ndarray,
    draft_counts: np.ndarray,
    lengths: np.ndarray,
    totals: np.ndarray,
    by_position: np.ndarray,
    from_draft: np.ndarray,
) -> tuple[int, int, int, int, int]:
    outputs = passes = drafts = drafted = accepted = 0
    for i in range(len(slots)):
        slot = slots[i]
        if counts[i] == 0:
            continue
        totals[slot, 0] += 1
        totals[slot, 1] += draft_counts[i] > 0
        totals[slot, 2] += draft_counts[i]
        outputs, passes = outputs + counts[i], passes + 1
        drafts, drafted = drafts + (draft_counts[i] > 0), drafted + draft_counts[i]
        for depth in range(counts[i]):
            from_draft[slot, lengths[slot] + depth] = nodes[i, depth] >= 0
            if nodes[i, depth] >= 0:
                by_position[slot, depth] += 1
                accepted += 1
    return outputs, passes, drafts, drafted, accepted


class OutputProcessor:
    def __init__(self, sequences: Sequences, tokenizer: Tokenizer, counters: EngineStats) -> None:
        self._sequences, self._tokenizer, self._counters = sequences, tokenizer, counters
        slots = len(sequences.length)
        self._totals = np.zeros((slots, 3), np.int32)  # passes, drafts, drafted tokens
        self._by_position = np.zeros((slots, MAX_DRAFT), np.int32)
        self._from_draft = np.zeros(sequences.tokens.shape, np.bool_)
        self._texts: dict[int, Detokenizer] = {}
        self._with_stops: set[int] = set()
        self._scores: dict[int, _Scores] = {}

    def open(self, slot: int, request: Request) -> None:
        self._totals[slot], self._by_position[slot] = 0, 0
        self._texts[slot] = Detokenizer(self._tokenizer, int(request.prompt[-1]), request.settings)
        if request.settings.stop:
            self._with_stops.add(slot)
        if request.settings.logprobs is not None:
            self._scores[slot] = _Scores(min(request.settings.logprobs, self._sequences.vocabulary))

    def close(self, slot: int) -> None:
        del self._texts[slot]
        self._with_stops.discard(slot)
        self._scores.pop(slot, None)

    def cut_at_stops(self, plan: SchedulerOutput, kept: AcceptedTokens) -> None:
        """Drop what follows a stop string, a later failure too: plain decoding would not have met it."""
        for i, slot in among(plan, self._with_stops):
            tokens = kept.tokens[i, : kept.counts[i] - (kept.status[i] == ENDED)].tolist()
            for count, token in enumerate(tokens, 1):
                if self._texts[slot].stops_at(token):
                    kept.counts[i], kept.status[i] = count, STOPPED
                    break

    def record(self, plan: SchedulerOutput, drafts: Drafts, outcome: ModelRunnerOutput, kept: AcceptedTokens) -> None:
        """Call this before the kept tokens are appended."""
        books = self._sequences.length, self._totals, self._by_position, self._from_draft
        outputs, passes, drafted, draft_tokens, accepted = _tally(
            plan.slots, kept.counts, kept.nodes, drafts.counts, *books
        )
        counters, sampler_output = self._counters, outcome.sampler_output
        counters.steps += 1
        counters.output_tokens += outputs
        counters.passes += passes
        counters.drafts += drafted
        counters.draft_tokens += draft_tokens
        counters.accepted_tokens += accepted
        for i, slot in among(plan, self._scores):
            scores = self._scores[slot]
            for row in kept.rows[i, : kept.counts[i]].tolist():
                scores.own.append(sampler_output.logprobs.item(row))
                if count := scores.alternatives:
                    best = (
                        sampler_output.top_tokens[row, :count].tolist(),
                        sampler_output.top_logprobs[row, :count].tolist(),
                    )
                    scores.top.append(list(zip(*best, strict=True)))

    def completion(self, slot: int, request: Request, status: int, failure: RowError | None) -> Completion:
        sequences, tokens = self._sequences, self._sequences.output(slot)
        if status < 0:
            return Completion(request.key, "error", error=str(failure or _no_token(status, len(tokens))))
        text, scores = self._texts[slot], self._scores.get(slot)
        drafted = np.flatnonzero(self._from_draft[slot, sequences.prompt_length[slot] : sequences.length[slot]])
        passes, drafts, draft_tokens = self._totals[slot].tolist()
        by_position = [count for count in self._by_position[slot].tolist() if count]
        return Completion(
            key=request.key,
            finish_reason="length" if status == FULL else "stop",
            token_ids=tokens,
            text=text.before_stop if status == STOPPED else text.whole(tokens[:-1] if status == ENDED else tokens),
            logprobs=scores.own if scores else None,
            top_logprobs=scores.top if scores and scores.alternatives else None,
            spec_stats=SpecDecodeStats(passes, drafts, draft_tokens, by_position, drafted.tolist()),
        )


def _no_token(status: int, index: int) -> RowError:
    if status == NOT_FINITE:
        return RowError(
            "logits_not_finite",
            f"the model gave NaN or infinity at output token {index}. Check its weights and model.dtype.",
        )
    return RowError(
        "no_token_allowed",
        f"bad_words, min_tokens and the constraint leave no choice for output token {index}. Loosen one of them.",
    )
