"""What is kept of each sequence beside its tokens: text, log-probabilities and drafting figures. Makes completions."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.engine.detokenizer import Detokenizer, TextDecoder
from pipeline.engine.engine_config import MAX_DRAFT
from pipeline.engine.model_runner import ModelRunnerOutput
from pipeline.engine.request import Completion, EngineStats, Request, SpecDecodeStats
from pipeline.engine.scheduler import SchedulerOutput
from pipeline.engine.sequences import Sequences
from pipeline.engine.speculation.verification import END_TOKEN, MAX_LENGTH, STOP_STRING, AcceptedTokens
from pipeline.errors import RowError
from reprise_kernels.compiling import compiled
from reprise_kernels.interface import NOT_FINITE

# The columns of a sequence's drafting figures. The last is the first of MAX_DRAFT, one for each position in a draft.
_PASSES, _DRAFTS, _DRAFT_TOKENS, _ACCEPTED = range(4)


@dataclass
class _Logprobs:
    alternatives: int
    sampled: list[float] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)


class FinishedOutput(NamedTuple):
    """All that a completion is made from, so that its seq_id is free before its text is decoded."""

    key: Hashable
    status: int
    tokens: np.ndarray
    from_draft: np.ndarray  # for each token
    spec_stats: list[int]
    detokenizer: Detokenizer
    logprobs: _Logprobs | None
    grammar_error: RowError | None

    def completion(self) -> Completion:
        status, tokens, logprobs = self.status, self.tokens.tolist(), self.logprobs
        if status < 0:
            return Completion(self.key, "error", error=str(self.grammar_error or _no_token(status, len(tokens))))
        if status == STOP_STRING:
            text = self.detokenizer.before_stop
        else:
            text = self.detokenizer.decode(tokens[:-1] if status == END_TOKEN else tokens)
        passes, drafts, draft_tokens = self.spec_stats[:_ACCEPTED]
        accepted_per_position = list(filter(None, self.spec_stats[_ACCEPTED:]))
        drafted = self.from_draft.nonzero()[0].tolist()
        return Completion(
            key=self.key,
            finish_reason="length" if status == MAX_LENGTH else "stop",
            token_ids=tokens,
            text=text,
            logprobs=logprobs.sampled if logprobs else None,
            top_logprobs=logprobs.top if logprobs and logprobs.alternatives else None,
            spec_stats=SpecDecodeStats(passes, drafts, draft_tokens, accepted_per_position, drafted),
        )


@compiled
def _count(
    seq_ids: np.ndarray,
    draft_counts: np.ndarray,
    accepted: AcceptedTokens,
    lengths: np.ndarray,
    spec_stats: np.ndarray,
    from_draft: np.ndarray,
) -> tuple[int, int, int, int, int]:
    """Add a step to each sequence's `spec_stats` and `from_draft`, and return the step's totals."""
    output_tokens = passes = drafts = draft_tokens = accepted_tokens = 0
    for i, seq_id in enumerate(seq_ids):
        if accepted.counts[i] == 0:
            continue
        spec_stats[seq_id, _PASSES] += 1
        spec_stats[seq_id, _DRAFTS] += draft_counts[i] > 0
        spec_stats[seq_id, _DRAFT_TOKENS] += draft_counts[i]
        output_tokens += accepted.counts[i]
        passes += 1
        drafts += draft_counts[i] > 0
        draft_tokens += draft_counts[i]
        for depth in range(accepted.counts[i]):
            was_drafted = accepted.nodes[i, depth] >= 0
            from_draft[seq_id, lengths[seq_id] + depth] = was_drafted
            if was_drafted:
                spec_stats[seq_id, _ACCEPTED + depth] += 1
                accepted_tokens += 1
    return output_tokens, passes, drafts, draft_tokens, accepted_tokens


class OutputProcessor:
    def __init__(self, sequences: Sequences, decoder: TextDecoder, counters: EngineStats) -> None:
        self._sequences, self._decoder, self._counters = sequences, decoder, counters
        self._spec_stats = np.zeros((sequences.capacity, _ACCEPTED + MAX_DRAFT), np.int32)
        self._from_draft = np.zeros(sequences.tokens.shape, np.bool_)
        self._detokenizers: dict[int, Detokenizer] = {}
        self._with_stop_strings: set[int] = set()
        self._logprobs: dict[int, _Logprobs] = {}

    def open(self, seq_id: int, request: Request) -> None:
        self._spec_stats[seq_id] = 0
        self._detokenizers[seq_id] = Detokenizer(self._decoder, int(request.prompt[-1]), request.params)
        if request.params.stop:
            self._with_stop_strings.add(seq_id)
        if request.params.logprobs is not None:
            self._logprobs[seq_id] = _Logprobs(min(request.params.logprobs, self._sequences.vocabulary))

    def close(self, seq_id: int) -> None:
        del self._detokenizers[seq_id]
        self._with_stop_strings.discard(seq_id)
        self._logprobs.pop(seq_id, None)

    def cut_at_stop_strings(self, scheduled: SchedulerOutput, accepted: AcceptedTokens) -> AcceptedTokens:
        """Without what follows a stop string, a later failure too: plain decoding would not have met it."""
        if not self._with_stop_strings:
            return accepted
        counts, status = accepted.counts.copy(), accepted.status.copy()
        for i, seq_id in scheduled.sampled_among(self._with_stop_strings):
            text_tokens = counts[i] - 1 if status[i] == END_TOKEN else counts[i]
            for count, token in enumerate(accepted.tokens[i, :text_tokens].tolist(), 1):
                if self._detokenizers[seq_id].stops_at(token):
                    counts[i], status[i] = count, STOP_STRING
                    break
        return accepted._replace(counts=counts, status=status)

    def record(self, scheduled: SchedulerOutput, output: ModelRunnerOutput, accepted: AcceptedTokens) -> None:
        """Call this before the accepted tokens are appended."""
        output_tokens, passes, drafts, draft_tokens, accepted_tokens = _count(
            scheduled.seq_ids,
            output.drafts.counts,
            accepted,
            self._sequences.length,
            self._spec_stats,
            self._from_draft,
        )
        counters, sampled = self._counters, output.sampler_output
        counters.steps += 1
        counters.output_tokens += output_tokens
        counters.passes += passes
        counters.drafts += drafts
        counters.draft_tokens += draft_tokens
        counters.accepted_tokens += accepted_tokens
        for i, seq_id in scheduled.sampled_among(self._logprobs):
            logprobs = self._logprobs[seq_id]
            for row in accepted.rows[i, : accepted.counts[i]].tolist():
                logprobs.sampled.append(sampled.logprobs.item(row))
                if count := logprobs.alternatives:
                    tokens, values = sampled.top_tokens[row, :count], sampled.top_logprobs[row, :count]
                    logprobs.top.append(list(zip(tokens.tolist(), values.tolist(), strict=True)))

    def finish(self, seq_id: int, key: Hashable, status: int, grammar_error: RowError | None) -> FinishedOutput:
        sequences = self._sequences
        output = seq_id, slice(sequences.prompt_length.item(seq_id), sequences.length.item(seq_id))
        return FinishedOutput(
            key=key,
            status=status,
            tokens=sequences.tokens[output].copy(),
            from_draft=self._from_draft[output].copy(),
            spec_stats=self._spec_stats[seq_id].tolist(),
            detokenizer=self._detokenizers[seq_id],
            logprobs=self._logprobs.get(seq_id),
            grammar_error=grammar_error,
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
