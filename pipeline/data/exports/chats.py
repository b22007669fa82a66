"""A row's stored answers as chats again: the messages that were asked, with the answers between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pipeline.data.exports.answers import Answers, answer_of
from pipeline.data.messages import REASONING_FIELDS
from pipeline.data.reading import Reading
from pipeline.data.sample import Message
from pipeline.data.store.parts import Record


class RowChats:
    """With `unparsed`, an answer is its whole `text`, also if the run has the columns of `output.parse`."""

    def __init__(self, reading: Reading, answers: Answers, *, unparsed: bool = False) -> None:
        self.sample = reading.sample(answers.row, answers.input)
        self._answers, self._unparsed = answers, unparsed

    def prompt(self) -> list[Message]:
        """The messages before the first answer, which all children share."""
        asked = self._asked(self._answers.children[0][0])
        return asked[:-1] if self.sample.continue_final else asked

    def messages(self, turns: Sequence[Record]) -> list[Message]:
        """The chat of one child, up to and with the last of these turns."""
        messages = []
        for record in turns:
            asked = self._asked(record)
            if self.sample.continue_final:
                messages += [*asked[:-1], self._reply(record, begun=asked[-1])]
            else:
                messages += [*asked, self._reply(record)]
        return messages

    def template_fields(self, job_arguments: dict[str, Any]) -> dict[str, Any]:
        """`tools` and `chat_template_kwargs`, each if there are any. The row's own replace the job's."""
        arguments = job_arguments | self.sample.template_args if self.sample.turns else {}
        others = {name: value for name, value in arguments.items() if name != "tools"}
        fields = {"tools": arguments.get("tools"), "chat_template_kwargs": others}
        return {name: value for name, value in fields.items() if value}

    def _asked(self, record: Record) -> list[Message]:
        """A raw prompt is the user's message. Of one that was given as token ids, the record has the text."""
        if self.sample.turns:
            return self.sample.turns[record.turn]
        return [{"role": "user", "content": self.sample.text or record.prompt}]

    def _reply(self, record: Record, begun: Message | None = None) -> Message:
        """Stripped, an answer is what the next turn saw. A raw prompt's continuation keeps its spaces."""
        reply = dict(begun or {"role": "assistant", "content": ""})
        # Reasoning that a begun content has opened, as with "<think>Let me", must go on and end in that content.
        unparsed = self._unparsed or bool(reply["content"] and record.reasoning)
        reply["content"] += answer_of(record, unparsed=unparsed)
        if self.sample.turns:
            reply["content"] = reply["content"].strip()
        if unparsed:
            return reply
        if record.reasoning:
            begun_reasoning = [reply.pop(name, "") for name in REASONING_FIELDS]
            reply["reasoning_content"] = next(filter(None, begun_reasoning), "") + record.reasoning
        if record.tool_calls:
            reply["tool_calls"] = record.tool_calls
        return reply
