"""What goes into the engine, and what comes out."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.engine.sampling.params import SamplingParams
from pipeline.errors import RowError


@dataclass(frozen=True)
class Request:
    """One completion to generate. `params.n` is the caller's business: it submits a request for each child."""

    key: Hashable  # the caller's name for it, handed back with the completion
    prompt: Sequence[int]
    seed: int  # the completion seed, from 0 to 2**63 - 1
    params: SamplingParams


@dataclass(frozen=True)
class SpecDecodeStats:
    """How a completion was drafted. Unlike its content, this varies with the drafter and the schedule."""

    passes: int = 0  # through the model, that gave at least one token
    drafts: int = 0  # passes that verified a draft
    draft_tokens: int = 0
    accepted_per_position: Sequence[int] = ()  # how many drafts had at least 1, 2, ... tokens accepted and kept
    drafted: Sequence[int] = ()  # the indices in `token_ids` of the tokens that came from a draft


@dataclass(frozen=True)
class Completion:
    """A finished request. With `finish_reason == "error"` it has no tokens, and `error` is `code: message`."""

    key: Hashable
    finish_reason: str
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None
    error: str | None = None
    spec_stats: SpecDecodeStats = SpecDecodeStats()


@dataclass
class EngineStats:
    """An engine's running totals, for progress and metrics."""

    steps: int = 0
    prefill_tokens: int = 0  # admitted, without those that were shared or cached
    output_tokens: int = 0
    passes: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


def checked_prompt(tokens: Sequence[int], context: int, vocabulary: int) -> np.ndarray:
    """Raises RowError for a prompt that the model cannot continue."""
    prompt = np.asarray(tokens, np.int32)
    if not len(prompt):
        raise RowError("empty_prompt", "the prompt has no tokens.")
    if len(prompt) >= context:
        raise RowError(
            "prompt_too_long",
            f"the prompt has {len(prompt)} tokens, and leaves no room for an answer in a context of "
            f"{context}. Shorten it, or raise model.max_context if the model allows.",
        )
    if prompt.min() < 0 or prompt.max() >= vocabulary:
        raise RowError("unknown_token", f"the prompt has a token outside the model's {vocabulary}.")
    return prompt
