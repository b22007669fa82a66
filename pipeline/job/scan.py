"""The one pass over the input, which checks it, hashes it and spools it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.data.column_use import ColumnUse
from pipeline.data.input_hash import InputHash
from pipeline.data.row import cell
from pipeline.data.sample import Sample
from pipeline.data.sources.batch import Row
from pipeline.data.sources.source import Source
from pipeline.data.store.fixed_faults import warn_of_outdated_prompts
from pipeline.data.store.spool import Spool
from pipeline.engine.sampling.params import CONSTRAINTS, SamplingParams
from pipeline.errors import UsageError
from pipeline.generation.conversation import children_of, decodes

_MODELS_NAMED = 5
_ROLES_TRIED = 20
_SAMPLING_KEYS = vars(SamplingParams()).keys()


@dataclass
class Scan:
    """What the pass found."""

    sha256: str = ""  # of the samples and their source rows
    rows: int = 0
    completions: int = 0
    protocol_keys: set[str] = field(default_factory=set)  # that the dataset's protocol sets for some row
    constrained: bool = False  # some row has a constraint of its own
    chats: bool = False  # some row needs the chat template
    models: dict[str, None] = field(default_factory=dict)  # the first few that the requests of a batch file name
    template_args: set[str] = field(default_factory=set)  # that some row gives the chat template
    message_fields: set[str] = field(default_factory=set)  # that some message fills
    roles: set[str] = field(default_factory=set)  # the first few that the messages have
    requests_with_tools: bool = False  # some request of a batch file shows the model tools
    unused_sampling: set[str] = field(default_factory=set)  # keys that are set for rows which are only scored
    decodes: bool = False  # some row may generate more than one token

    def count(self, sample: Sample, sampling: Mapping[str, Any]) -> None:
        self.rows += 1
        self.completions += children_of(sample, sampling) * sample.answers
        self.protocol_keys.update(sample.protocol)
        self.constrained |= any(sample.sampling.get(key) is not None for key in CONSTRAINTS)
        if sample.continuations is not None and sample.error is None:
            self.unused_sampling.update(_without_effect_on_scores({**sampling, **sample.sampling}))
        self.decodes = self.decodes or decodes(sample, sampling)
        self.chats |= bool(sample.turns)
        self.template_args.update(sample.template_args)
        for turn in sample.turns:
            if len(self.roles) < _ROLES_TRIED:
                self.roles.update(message["role"] for message in turn)
            self.message_fields.update(name for message in turn for name, value in message.items() if value)


def _without_effect_on_scores(settings: Mapping[str, Any]) -> Iterator[str]:
    """A row may hold any name, and one that is no setting is its error."""
    return (key for key, value in settings.items() if value is not None and key != "logprobs" and key in _SAMPLING_KEYS)


def scan(source: Source, sampling: Mapping[str, Any], spool: Spool, visit: Callable[[Sample], Sample]) -> Scan:
    """`visit` is called with each sample, and returns the one to spool. What it adds is not hashed."""
    scanned, hasher = Scan(), InputHash(source.input_type)
    seen: dict[str, int] = {}  # each id's row
    columns, outdated = ColumnUse(source.reading), False
    for rows, inputs in source.batches:
        samples = []
        for number, row in enumerate(rows, spool.rows):
            sample = _sample(source, number, row, seen)
            hasher.add(sample, row.stored)
            scanned.count(sample, sampling)
            columns.add(row.values, sample)
            outdated = outdated or source.reading.is_outdated_for(row.values)
            is_request = source.reading.rows == "openai"
            scanned.requests_with_tools |= is_request and "tools" in sample.template_args
            model = is_request and cell(row.values, "body.model")
            if model and len(scanned.models) < _MODELS_NAMED:
                scanned.models[str(model)[:80]] = None
            samples.append(visit(sample))
        spool.append(samples, inputs)
    if outdated:
        warn_of_outdated_prompts("The input")
    else:
        columns.report()
    scanned.sha256 = hasher.hexdigest()
    return scanned


def _sample(source: Source, number: int, row: Row, seen: dict[str, int]) -> Sample:
    try:
        sample = source.reading.sample(number, row.values)
    except UsageError as error:
        raise UsageError(f"Cannot use {row.place}: {error}") from None
    if source.reading.id_column is not None and seen.setdefault(sample.id, number) != number:
        raise UsageError(
            f"Rows {seen[sample.id]} and {number} (counted from 0; the second is {row.place}) have the same "
            f"{source.reading.id_column}, {sample.id!r:.80}. Make the ids unique, or set dataset.id=none to number "
            "the rows."
        )
    return sample
