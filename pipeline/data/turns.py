"""A stored chat as the turns to answer."""

from __future__ import annotations

from itertools import groupby

from pipeline.data.sample import Message
from pipeline.errors import RowError
from pipeline.rules import Rules


def turns_of(messages: list[Message], regenerate: str, rules: Rules) -> list[list[Message]]:
    """The messages that come before each answer to generate. The old answers in those places are dropped."""
    runs = [list(run) for _, run in groupby(messages, key=lambda message: message["role"] == "assistant")]
    if runs and runs[-1][0]["role"] == "assistant":
        runs.pop()
    if not runs or not _can_be_answered(runs[-1][-1], rules):
        raise RowError("empty_prompt", "the chat has no message to answer.")
    turns: list[list[Message]] = [[]]
    for run in runs:
        asked = any(message["role"] == "user" for message in turns[-1])  # if not, this is a greeting, not an answer
        if regenerate == "all" and run[0]["role"] == "assistant" and asked:
            turns.append([])
        elif len(turns) > 1 and any(message["role"] == "tool" for message in run):
            raise RowError("bad_chat", "a tool's result needs the old answer that called it. Use regenerate=last.")
        else:
            turns[-1] += run
    return turns


def require_begun_answer(turns: list[list[Message]]) -> None:
    """Raise RowError unless the chat ends with an answer that can be continued."""
    *earlier, last = turns[0]
    if len(turns) > 1 or not earlier or last["role"] != "assistant":
        raise RowError(
            "bad_prompt",
            "the chat's last message is to be continued, so it must be the assistant's, and follow another. "
            "End the chat with the start of an answer.",
        )
    if last.get("tool_calls"):
        raise RowError("bad_prompt", "the chat's last message has tool calls, and only text can be continued.")


def _can_be_answered(message: Message, rules: Rules) -> bool:
    if rules.whole_chats and message["role"] == "tool":  # a tool may return nothing
        return True
    return message["role"] != "system" and bool(message["content"].strip())
