"""A few of a run's completions: the best, the worst and others from all over it, with their drafted tokens marked."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

from pipeline.data.exports.answers import answer_of
from pipeline.data.reading import Reading
from pipeline.data.store.grades import Grade, Grades
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import Run, record_of
from pipeline.grading.columns import right_answers, values_of
from pipeline.model.tokenizer import Tokenizer
from pipeline.tracking.report.row_scores import RowScores
from pipeline.tracking.report.sample_choice import Key, drafted_places, from_all_over

SAMPLES = 12
_PROMPT_CHARS, _QUESTION_CHARS, _TEXT_CHARS, _TEXT_TOKENS = 1500, 600, 3000, 1500


class SampleView(NamedTuple):
    record: Record
    prompt: str  # its end
    question: str  # the start and the end of the user's last message, or of a raw prompt
    spans: list[tuple[str, bool]]  # the start of the answer, in pieces, each with whether it was drafted
    drafted: int | None  # tokens; None if that is not known
    hidden: int  # characters of the answer that are left out
    grade: Grade | None
    right_answers: list[str]


def samples(
    run: Run, shards: Sequence[int], tokenizer: Tokenizer | None, grades: Grades | None, scores: RowScores | None
) -> dict[str, list[SampleView]]:
    """Under `best`, `worst` and `others`."""
    chosen = {
        "best": list(map(_key_of, scores.best if scores else ())),
        "worst": list(map(_key_of, scores.worst if scores else ())),
    }
    taken_rows = {key.row for key in chain(*chosen.values())}
    chosen["others"] = from_all_over(run, shards, SAMPLES - len(taken_rows), taken_rows)
    keys = set(chain(*chosen.values()))
    graded = {_key_of(grade): grade for grade in grades.completions() if _key_of(grade) in keys} if grades else {}
    answer_column = grades.summary["grader"].get("answer") if grades else None
    views = {}
    for shard in {key.row // run.manifest.shard_rows for key in keys}:
        places = drafted_places(run, shard)
        for key, stored in _read(run, shard, keys).items():
            right = right_answers(values_of(stored["input"]), answer_column) if answer_column else []
            views[key] = _view(run, stored, places.get(key), tokenizer)._replace(
                grade=graded.get(key), right_answers=right
            )
    return {group: [views[key] for key in its_keys] for group, its_keys in chosen.items()}


def _key_of(grade: Grade) -> Key:
    return Key(grade.row, grade.child, grade.turn)


def _read(run: Run, shard: int, keys: set[Key]) -> dict[Key, dict[str, Any]]:
    """Those of the completions that this shard has."""
    found = {}
    columns = [name for name in Record._fields if name != "top_logprobs"]
    for group in run.row_groups(shard, [*columns, "input"]):
        for position, key in enumerate(map(Key, *(group[name].to_pylist() for name in Key._fields))):
            if key in keys and key not in found:
                found[key] = group.slice(position, 1).to_pylist()[0]
    return found


def _view(run: Run, stored: Mapping[str, Any], places: list[int] | None, tokenizer: Tokenizer | None) -> SampleView:
    record = record_of(stored)
    is_split = bool(record.reasoning or record.tool_calls)  # the marks are for the whole text
    answer = answer_of(record, unparsed=not is_split)
    spans = _spans(record, set(places), tokenizer) if places and tokenizer is not None and not is_split else []
    spans = spans or [(answer[:_TEXT_CHARS], False)]
    turns = Reading(**run.manifest.reading).sample(record.row, stored["input"]).turns
    asked = [message["content"] for message in turns[record.turn] if message["role"] == "user"] if turns else []
    return SampleView(
        record=record,
        prompt=_end_of(record.prompt, _PROMPT_CHARS),
        question=_both_ends_of(asked[-1] if asked else record.prompt, _QUESTION_CHARS),
        spans=spans,
        drafted=None if places is None else len(places),
        hidden=len(answer) - sum(len(text) for text, _ in spans),
        grade=None,
        right_answers=[],
    )


def _end_of(text: str, most: int) -> str:
    return text if len(text) <= most else "\u2026" + text[-most:]


def _both_ends_of(text: str, most: int) -> str:
    """What tells a row from the others may stand before a template's fixed words, or after them."""
    return text if len(text) <= most else f"{text[: most // 2]} \u2026 {text[-most // 2 :]}"


def _spans(record: Record, places: Container[int], tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """The stored text, cut where drafted and drawn tokens meet. A character belongs to the token that completes it.

    Empty if the tokens do not give the text, as with another model's tokenizer.
    """
    decode, tokens, text = tokenizer.backend_tokenizer.decode, record.token_ids[:_TEXT_TOKENS], record.text
    whole = decode(tokens).rstrip("\ufffd")
    lead = int(text.startswith(" ") and not text.startswith(whole[: len(text)]))  # SentencePiece drops a first space
    if not whole or not text[lead:].startswith(whole[: len(text) - lead]):
        return []
    spans, start, count = [], 0, 0
    for drafted, run in groupby(range(len(tokens)), key=places.__contains__):
        count += len(list(run))
        stop = min(lead + len(decode(tokens[:count]).rstrip("\ufffd")), _TEXT_CHARS)
        if count == len(record.token_ids):
            stop = _TEXT_CHARS
        if text[start:stop]:
            spans.append((text[start:stop], drafted))
            start = stop
    return spans
