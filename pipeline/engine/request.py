"""What goes into the engine, and what comes out."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.engine.sampling.params import SamplingParams
from pipeline.errors import RowError


@dataclass(frozen=True)
class Request:
    """One completion to generate, or one continuation to score.

    `params.n` is the caller's business: it submits a request for each child. Likewise it submits one for each of a
    prompt's continuations, one after another, and they share the prompt's prefill.
    """

    key: Hashable  # the caller's name for it, handed back with the completion
    prompt: Sequence[int]
    seed: int  # the completion seed, from 0 to 2**63 - 1
    params: SamplingParams
    continuation: Sequence[int] | None = None  # to score; nothing is sampled, and of `params` only `logprobs` counts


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
    greedy: bool | None = None  # of a scored continuation: whether each of its tokens is the likeliest one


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
    if not len(tokens):
        raise RowError("empty_prompt", "the prompt has no tokens.")
    if len(tokens) >= context:
        raise RowError(
            "prompt_too_long",
            f"the prompt has {len(tokens)} tokens, and leaves no room for an answer in a context of "
            f"{context}. Shorten it, or raise model.max_context if the model allows.",
        )
    return _known_tokens(tokens, "prompt", vocabulary)


def checked_pair(
    prompt: Sequence[int], continuation: Sequence[int], context: int, vocabulary: int
) -> tuple[np.ndarray, np.ndarray]:
    """Raises RowError for a pair that the model cannot score.

    The continuation's last token does not go through the model, so it needs no place in the context.
    """
    if not len(prompt):
        raise RowError("empty_prompt", "the prompt has no tokens. Give it one at least, such as the model's end token.")
    if not len(continuation):
        raise RowError("empty_continuation", "the continuation has no tokens, so there is nothing to score.")
    if len(prompt) + len(continuation) - 1 > context:
        message = (
            f"the prompt has {len(prompt)} tokens and the continuation {len(continuation)}, which go past a context "
            f"of {context}. Shorten them, or raise model.max_context if the model allows."
        )
        if len(prompt) > context:
            raise RowError("prompt_too_long", message)
        raise RowError("continuation_too_long", message)
    return _known_tokens(prompt, "prompt", vocabulary), _known_tokens(continuation, "continuation", vocabulary)


def _known_tokens(tokens: Sequence[int], name: str, vocabulary: int) -> np.ndarray:
    ids = np.asarray(tokens)  # not yet as int32, which an id may overflow
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise RowError("unknown_token", f"the {name} has a token outside the model's {vocabulary}.")
    return ids.astype(np.int32)
