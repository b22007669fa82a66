"""Scoring: the log-probabilities of given tokens.

A continuation is prefilled like a prompt, and the row before each of its tokens is an output row. There a logit edit
makes the sampler pick that token. The sampler reports a pick's log-probability under the unedited logits, so a score
comes from the very code that gives a generated token its log-probability.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from pipeline.engine.request import Completion, EngineStats, Request, SpecDecodeStats
from pipeline.engine.sampling.logit_edits import LogitEdits
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.sequences import Sequences
from pipeline.errors import RowError
from reprise_kernels.interface import SamplerOutput

# A bias, a repetition penalty and a penalty. The bias lifts a token above any logit, and stays finite in float32.
_FORCE = np.array([[1e37, 1, 0]], np.float32)


@cache
def scoring_params(alternatives: int | None) -> SamplingParams:
    """What the sampler is asked for in a scored row. The first alternative tells whether the token is the likeliest."""
    return SamplingParams(temperature=0.0, logprobs=alternatives or 1)


def forcing_edits(tokens: np.ndarray) -> LogitEdits:
    """For one output row after another, the edit that makes its token the pick."""
    return LogitEdits(counts=np.ones(len(tokens), np.int32), tokens=tokens, values=_FORCE.repeat(len(tokens), 0))


@dataclass
class _Scores:
    key: Hashable
    alternatives: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    greedy: bool = True
    passes: int = 0

    def completion(self) -> Completion:
        return Completion(
            key=self.key,
            finish_reason="scored",
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs if self.alternatives else None,
            spec_stats=SpecDecodeStats(self.passes),
            greedy=self.greedy,
        )


class Scorer:
    """Collects each scoring sequence's log-probabilities, and makes its completion."""

    def __init__(self, sequences: Sequences, counters: EngineStats) -> None:
        self._sequences, self._counters = sequences, counters
        self._scores: dict[int, _Scores] = {}  # by seq_id

    def open(self, seq_id: int, request: Request) -> None:
        self._scores[seq_id] = _Scores(request.key, min(request.params.logprobs or 0, self._sequences.vocabulary))

    def close(self, seq_id: int) -> None:
        del self._scores[seq_id]

    def record(self, seq_id: int, sampled: SamplerOutput, rows: slice) -> Completion | None:
        """Add these output rows of a step. Returns the completion if they end the sequence."""
        sequences, scores, picks = self._sequences, self._scores[seq_id], sampled.tokens[rows]
        failed = np.flatnonzero(picks != sequences.next_to_score(seq_id, len(picks)))
        if len(failed):
            return Completion(scores.key, "error", error=str(_not_finite(len(scores.token_ids) + failed.item(0))))

        scores.token_ids += picks.tolist()
        scores.logprobs += sampled.logprobs[rows].tolist()
        scores.greedy &= np.array_equal(picks, sampled.top_tokens[rows, 0])
        if count := scores.alternatives:
            top_tokens, top_logprobs = sampled.top_tokens[rows, :count], sampled.top_logprobs[rows, :count]
            for tokens, values in zip(top_tokens.tolist(), top_logprobs.tolist(), strict=True):
                scores.top_logprobs.append(list(zip(tokens, values, strict=True)))
        scores.passes += 1
        self._counters.passes += 1
        self._counters.output_tokens += len(picks)
        sequences.scored_length[seq_id] += len(picks)
        return scores.completion() if sequences.scored_length[seq_id] == sequences.max_length[seq_id] else None


def _not_finite(index: int) -> RowError:
    return RowError(
        "logits_not_finite",
        f"the model gave NaN or infinity at token {index} of the continuation. Check its weights and model.dtype.",
    )
