"""The `sampling` keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.errors import UsageError


@dataclass
class SamplingConfig:
    """Each key is unset unless it is given, so that a dataset's protocol can fill it in before the default does."""

    n: int | None = None  # completions of each row; default 1
    temperature: float | None = None  # 0 is greedy; default 1
    top_k: int | None = None  # keep the k likeliest tokens; default 0, which is off
    top_p: float | None = None  # keep the likeliest tokens up to this mass; default 1
    min_p: float | None = None  # drop tokens under this share of the best one's probability; default 0
    max_tokens: int | None = None  # the most new tokens; default 1,024
    min_tokens: int | None = None  # no end before this many; default 0
    stop: list[str] | None = None  # strings that end a completion
    stop_token_ids: list[int] | None = None  # tokens that end it, beside the model's own
    ignore_eos: bool | None = None  # go on past the model's end tokens; default false
    bad_words: list[str] | None = None  # words that are never generated
    logit_bias: dict[str, Any] | None = None  # token id: a number from -100 to 100 to add to its logit
    presence_penalty: float | None = None  # for tokens already in the output; default 0
    frequency_penalty: float | None = None  # for each time that a token is in the output; default 0
    repetition_penalty: float | None = None  # for tokens in the prompt or the output; default 1
    logprobs: int | None = None  # store log-probabilities, with this many alternatives (0 to 20)
    json_schema: dict[str, Any] | None = None  # the output follows this JSON schema
    regex: str | None = None  # the output matches this expression
    choices: list[str] | None = None  # the output is one of these
    required_call: dict[str, Any] | None = None  # the answer calls one of its `tools`; with `parallel`, one or more
    constrain_after_reasoning: bool | None = None  # a constraint waits for the reasoning's end; default: output.parse
    thinking_budget: int | None = None  # the most tokens of reasoning, after which its end is forced
    keep_special_tokens: bool | None = None  # leave special tokens in `text`; default false

    def __post_init__(self) -> None:
        self.params()
        if self.constrain_after_reasoning is False and self.params().constrains_only_the_answer:
            raise UsageError(
                "With sampling.thinking_budget or sampling.required_call a constraint always waits for the reasoning's "
                "end. Drop sampling.constrain_after_reasoning=false."
            )

    def params(self) -> SamplingParams:
        """The keys that were given, over the defaults."""
        try:
            return SamplingParams().updated(vars(self))
        except SamplingParamsError as error:
            raise UsageError(str(error)) from None

    def given(self) -> dict[str, Any]:
        """The keys that were given, in their canonical JSON form."""
        return {key: value for key, value in self.params().as_json().items() if getattr(self, key) is not None}
