"""Whole chats, for fine-tuning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pipeline.data.exports.answers import answers_of
from pipeline.data.exports.chats import RowChats
from pipeline.data.reading import Reading
from pipeline.data.store.reader import Run


def lines(run: Run, failed: Counter[str], *, unparsed: bool) -> Iterator[dict[str, Any]]:
    """A chat's finish reason is `length` if any of its answers was cut short."""
    reading = Reading(**run.manifest.reading)
    job_tools = run.manifest.model.get("template_args", {}).get("tools") if reading.rules.whole_chats else None
    for answers in answers_of(run, failed):
        chats = RowChats(reading, answers, unparsed=unparsed)
        for child, turns in enumerate(answers.children):
            if any(turn.error for turn in turns):
                failed["chats left out for an error"] += 1
                continue
            cut = any(turn.finish_reason == "length" for turn in turns)
            yield {
                "id": answers.id,
                "child": child,
                "messages": chats.messages(turns),
                **chats.template_fields({"tools": job_tools}),
                "finish_reason": "length" if cut else turns[-1].finish_reason,
            }
