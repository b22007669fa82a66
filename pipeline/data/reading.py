"""What a source row means: its id, its conversation and its own settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.data.sample import Message, Sample
from pipeline.data.seeds import own_seed
from pipeline.errors import RowError, UsageError

PROMPT_COLUMNS = ("prompt", "messages", "turns")


@dataclass(frozen=True)
class Reading:
    """Plain JSON, kept in the manifest: with it, a stored `input` gives its sample again without the source."""

    id_column: str | None  # None numbers the rows
    turns: int | None = None
    system: str | None = None
    chat: bool = True
    protocols: dict[str, dict[str, Any]] = field(default_factory=dict)  # settings by the row's `category`

    def sample(self, number: int, row: Mapping[str, Any]) -> Sample:
        """A fault of the row becomes the sample's error. Only a row that cannot be named raises UsageError."""
        category = row.get("category")
        if not isinstance(category, str) or category not in self.protocols:
            category = ""
        known: dict[str, Any] = {"category": category, "protocol": self.protocols.get(category, {})}
        name = self._id(number, row)
        try:
            known["sampling"] = _sampling(row)
            seed = known["sampling"].pop("seed", None)
            try:
                known |= self._conversation(row)
            finally:
                known["seed"] = own_seed(seed)
        except RowError as error:
            known["error"] = str(error)
        return Sample(name, **known)

    def _id(self, number: int, row: Mapping[str, Any]) -> str:
        if self.id_column is None:
            return str(number)
        value = row.get(self.id_column)
        if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
            raise UsageError(
                f"its `{self.id_column}` is {value!r:.60}, but an id must be text or a number. "
                "Give every row an id, or set dataset.id=none to number the rows."
            )
        return str(value).encode(errors="backslashreplace").decode()

    def _conversation(self, row: Mapping[str, Any]) -> dict[str, Any]:
        given = [column for column in PROMPT_COLUMNS if row.get(column) is not None]
        if not given:
            raise RowError("empty_prompt", "the row has no prompt, messages or turns.")
        if len(given) > 1:
            raise RowError("bad_prompt", f"the row has both {given[0]} and {given[1]}. Keep one.")
        value = row[given[0]]
        if given == ["messages"]:
            turns = [_messages(value)]
        else:
            texts = [value] if given == ["prompt"] else _list(value, "turns")[: self.turns]
            turns = [[{"role": "user", "content": self._text(text)}] for text in texts]
        if not self.chat:
            if given == ["messages"] or len(turns) > 1:
                raise RowError("bad_prompt", "the row is a conversation, but dataset.chat is false.")
            return {"text": turns[0][0]["content"]}
        if self.system is not None and turns[0][0]["role"] != "system":
            turns[0].insert(0, {"role": "system", "content": self.system})
        return {"turns": turns}

    def _text(self, value: Any) -> str:
        if value is not None and not isinstance(value, str):
            raise RowError("bad_prompt", f"a prompt must be text, not {value!r:.60}.")
        if not value or (self.chat and value.isspace()):
            raise RowError("empty_prompt", "the prompt is empty.")
        return value


def _sampling(row: Mapping[str, Any]) -> dict[str, Any]:
    value = row.get("sampling")
    if value is not None and not isinstance(value, dict):
        raise RowError("bad_setting", f"sampling must be an object, not {value!r:.60}.")
    return dict(value or {})


def _list(value: Any, column: str) -> list[Any]:
    if not isinstance(value, list):
        raise RowError("bad_prompt", f"{column} must be a list, not {value!r:.60}.")
    if not value:
        raise RowError("empty_prompt", f"{column} is empty.")
    return list(value)


def _messages(value: Any) -> list[Message]:
    """The chat up to the answer to generate. An old answer at its end is dropped."""
    messages = _list(value, "messages")
    for place, message in enumerate(messages):
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise RowError("bad_prompt", f"message {place} must be an object whose role and content are text.")
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise RowError("empty_prompt", "the chat has no message to answer.")
    return messages
