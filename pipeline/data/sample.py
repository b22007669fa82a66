"""A row of the input, in the one form that workers know."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Continuation = str | list[int]  # a text, or token ids


@dataclass(frozen=True)
class Sample:
    """Every field is plain JSON, for the spool."""

    id: str
    turns: list[list[Message]] = field(default_factory=list)  # the messages that join the chat before each answer
    text: str | None = None  # instead of turns: a raw prompt to continue
    seed: int | None = None  # the row's own sample seed
    protocol: dict[str, Any] = field(default_factory=dict)  # the dataset's settings, below the job's
    sampling: dict[str, Any] = field(default_factory=dict)  # the row's own settings, above the job's; unchecked
    category: str = ""  # figures are also kept for each category, so a dataset has few
    error: str | None = None  # `code: message`, if the row cannot be run
    reusable: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # earlier runs' records, by numerics
    template_args: dict[str, Any] = field(default_factory=dict)  # the row's `tools` and `chat_template_kwargs`
    chat_columns: list[str] = field(default_factory=list)  # those beside the messages that the chat includes
    split_special_tokens: bool = False  # the name of a special token in the row is only text
    token_ids: list[int] | None = None  # instead of turns or text: a prompt that is encoded already
    continuations: list[Continuation] | None = None  # to score, one for each child, in place of sampling
    continue_final: bool = False  # the prompt ends within the chat's last message, which is the assistant's

    @property
    def answers(self) -> int:
        """How many completions each child has."""
        return max(len(self.turns), 1)
