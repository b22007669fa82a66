"""Whole chats, for fine-tuning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pipeline.data.exports.answers import answers_of
from pipeline.data.reading import Reading
from pipeline.data.store.reader import Run


def lines(run: Run, failed: Counter[str]) -> Iterator[dict[str, Any]]:
    """A chat's finish reason is `length` if any of its answers was cut short."""
    reading = Reading(**run.manifest.reading)
    job_tools = run.manifest.model.get("template_args", {}).get("tools") if reading.rules.whole_chats else None
    for answers in answers_of(run, failed):
        sample = reading.sample(answers.row, answers.input)
        for child, turns in enumerate(answers.children):
            if any(turn.error for turn in turns):
                failed["chats left out for an error"] += 1
                continue
            messages = []
            for asked, turn in zip(sample.turns or [[{"role": "user", "content": sample.text}]], turns, strict=True):
                # Stripped, an answer is what the next turn saw. A raw prompt's continuation keeps its spaces.
                messages += [*asked, {"role": "assistant", "content": turn.text.strip() if sample.turns else turn.text}]
            cut = any(turn.finish_reason == "length" for turn in turns)
            yield {
                "id": answers.id,
                "child": child,
                "messages": messages,
                **_template_fields({"tools": job_tools if sample.turns else None} | sample.template_args),
                "finish_reason": "length" if cut else "stop",
            }


def _template_fields(arguments: dict[str, Any]) -> dict[str, Any]:
    """A chat's `tools` and `chat_template_kwargs`, each if it has any."""
    others = {name: value for name, value in arguments.items() if name != "tools"}
    fields = {"tools": arguments.get("tools"), "chat_template_kwargs": others}
    return {name: value for name, value in fields.items() if value}
