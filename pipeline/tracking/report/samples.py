"""A few completions from all over a run, with the tokens that came from a draft marked."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

import pyarrow.compute as pc

from pipeline.data.store.parts import Record
from pipeline.data.store.reader import Run
from pipeline.model.tokenizer import Tokenizer

SAMPLES = 12
_PROMPT_CHARS, _TEXT_CHARS, _TEXT_TOKENS = 1500, 3000, 1500


class SampleView(NamedTuple):
    record: Record
    prompt: str  # its end
    spans: list[tuple[str, bool]]  # the start of the text, in pieces, each with whether it was drafted
    drafted: int | None  # tokens; None if that is not known
    hidden: int  # characters of the text that are left out


def spread(items: Sequence[int], most: int) -> list[int]:
    """At most so many of the items, evenly apart."""
    count = min(most, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def samples(run: Run, shards: Sequence[int], tokenizer: Tokenizer | None) -> Iterator[SampleView]:
    """`stats/` says which tokens were drafted for a few of its completions. The longest of those are shown."""
    chosen = spread(shards, SAMPLES)
    for shard in chosen:
        stats, table = run.folder.read_stats(shard), run.table(shard, Record._fields)
        drafted = {(one["row"], one["child"], one["turn"]): one["places"] for one in (stats.drafted if stats else ())}
        keys = zip(*(table[column].to_pylist() for column in ("row", "child", "turn")), strict=True)
        known = [index for index, key in enumerate(keys) if key in drafted]
        table = table.take(known) if known else table.filter(pc.is_null(table["error"])).slice(0, SAMPLES)
        records = sorted((Record(**row) for row in table.to_pylist()), key=lambda record: -len(record.token_ids))
        for record in sorted(islice(records, SAMPLES // len(chosen)), key=attrgetter("row", "child", "turn")):
            places = drafted.get((record.row, record.child, record.turn))
            spans = _spans(record, set(places), tokenizer) if places and tokenizer is not None else []
            spans = spans or [(record.text[:_TEXT_CHARS], False)]
            prompt = record.prompt if len(record.prompt) <= _PROMPT_CHARS else "\u2026" + record.prompt[-_PROMPT_CHARS:]
            hidden = len(record.text) - sum(len(text) for text, _ in spans)
            yield SampleView(record, prompt, spans, None if places is None else len(places), hidden)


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
