"""`output.reuse`: find the completions of earlier runs that this job would make again.

By the contract they are those with the same model, prompt, settings, seed and numerics. The last is known only to a
worker, so a sample carries its matches for each numerics, and `Conversation` takes those of its own engine.

`max_tokens` only decides where an output is cut, so a completion is indexed with the values of it that give it.
A score depends on its continuation, and on no seed.
"""

from __future__ import annotations

import hashlib
import json
import logging
import math
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from pipeline.data.chat import Prompt, Renderer
from pipeline.data.reading import Reading
from pipeline.data.sample import Sample
from pipeline.data.seeds import completion_seed
from pipeline.data.store.manifest import differences
from pipeline.data.store.reader import Run
from pipeline.engine.request import Completion
from pipeline.engine.sampling.grammar import library_version
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.errors import JobError, RowError
from pipeline.generation.conversation import (
    children_of,
    next_turn_messages,
    numerics_key,
    sampling_params_of,
    text_for_next_turn,
)
from pipeline.generation.parsing.parser import ResponseParser
from pipeline.job.job_model import JobModel
from pipeline.model.tokenizer import byte_fallback
from pipeline.rules import RULES_BY_VERSION

log = logging.getLogger(__name__)

_COPIED = ("text", "token_ids", "logprobs", "top_logprobs", "finish_reason")
_COVERED_BY_THE_PROMPT = ("model.chat_template", "model.template_args")  # the rendered prompts are compared
_FIND = "SELECT content FROM completions WHERE key = ? AND ? BETWEEN least AND most"

_Outdated = Callable[[SamplingParams, Mapping[str, Any]], bool]


@contextmanager
def reusing(
    runs: Sequence[Run], model: JobModel, seed: int, sampling: Mapping[str, Any], parser: ResponseParser | None
) -> Iterator[Callable[[Sample], Sample]]:
    """Gives a function that attaches to a sample the completions that these runs have for it."""
    if not runs:
        yield lambda sample: sample
        return
    with closing(ReuseIndex(model.renderer, seed, sampling, parser)) as index:
        for run in runs:
            index.add(run, model)
        yield index.attach
    log.info("Earlier runs have %s of the %s completions.", f"{index.found:,}", f"{index.wanted:,}")


class ReuseIndex:
    """The completions of earlier runs, on disk so that memory does not grow with the runs."""

    def __init__(
        self, renderer: Renderer, seed: int, sampling: Mapping[str, Any], parser: ResponseParser | None
    ) -> None:
        self.wanted = 0  # completions of the samples so far
        self.found = 0  # those of them that can be copied
        self._renderer, self._seed, self._sampling = renderer, seed, sampling
        self._parser = parser
        self._grammar = library_version()
        self._numerics: dict[str, None] = {}
        self._index = sqlite3.connect("")  # a temporary file, which SQLite deletes itself
        self._index.execute("CREATE TABLE completions (key BLOB, least, most, content TEXT, UNIQUE (key, least, most))")

    def add(self, run: Run, model: JobModel) -> None:
        """Index a run's completions, if it has this model. It need not be finished."""
        ours = {f"model.{key}": value for key, value in model.fingerprint.items()}
        theirs = {key: value for key, value in run.manifest.identity.items() if key.startswith("model.")}
        changed = [key for key in differences(theirs, ours) if key not in _COVERED_BY_THE_PROMPT]
        if changed:
            log.warning("Nothing is reused from %s, which differs in %s.", run.folder, ", ".join(changed))
            return
        numerics = numerics_key(run.manifest.numerics, run.manifest.probe)
        self._numerics[numerics] = None
        with _scratch_space():
            entries = _entries(run, numerics, _outdated_by_rules(run, model))
            self._index.executemany("INSERT OR IGNORE INTO completions VALUES (?, ?, ?, ?)", entries)

    def attach(self, sample: Sample) -> Sample:
        """The sample, with the earlier completions that it can use."""
        children = children_of(sample, self._sampling)
        self.wanted += children * sample.answers
        try:
            params = sampling_params_of(sample, self._sampling)
            if sample.error is not None:
                return sample
            first = self._renderer.first_text(sample)
        except (SamplingParamsError, RowError):
            return sample
        reusable = {}
        for numerics in self._numerics:
            context = _context(numerics, sample, params, self._grammar)
            matches = [
                turn for child in range(children) for turn in self._matches(context, params, sample, child, first)
            ]
            if matches:
                reusable[numerics] = matches
        self.found += max(map(len, reusable.values()), default=0)
        return replace(sample, reusable=reusable)

    def close(self) -> None:
        self._index.close()

    def _matches(
        self, context: str, params: SamplingParams, sample: Sample, child: int, prompt: str
    ) -> Iterator[dict[str, Any]]:
        """A child's turns, up to the first that is new: the prompts after that are not known yet."""
        messages = sample.turns[0] if sample.turns else []
        for turn in range(sample.answers):
            key = _key(context, sample, child, completion_seed(self._seed, sample.id, sample.seed, child, turn), prompt)
            stored = self._index.execute(_FIND, (key, params.max_tokens)).fetchone()
            if stored is None:
                return
            content = json.loads(stored[0])
            yield {"child": child, "turn": turn, **content}
            if turn + 1 < sample.answers:
                try:
                    answer = self._text_for_next_turn(content, params, sample, prompt)
                    messages = next_turn_messages(messages, answer, sample.turns[turn + 1])
                    prompt = self._renderer.chat_text(messages, sample)
                except RowError:
                    return

    def _text_for_next_turn(self, content: dict[str, Any], params: SamplingParams, sample: Sample, prompt: str) -> str:
        """The earlier run may not have parsed it."""
        if self._parser:
            completion = Completion(None, content["finish_reason"], content["token_ids"], content["text"])
            encoded = Prompt(prompt, self._renderer.encode(prompt, sample))
            content = content | self._parser.parse(sample, encoded, completion, params)._asdict()
        return text_for_next_turn(content)


def _outdated_by_rules(run: Run, model: JobModel) -> _Outdated:
    """Tells whether a stored completion may differ under the job's rules. The fingerprint covers the checkpoint's."""
    theirs, ours, tokenizer = RULES_BY_VERSION[run.manifest.rules], model.checkpoint.rules, model.tokenizer
    other_text = theirs.exact_byte_fallback != ours.exact_byte_fallback and bool(byte_fallback(tokenizer))

    def outdated(params: SamplingParams, stored: Mapping[str, Any]) -> bool:
        if params.constraint:
            return theirs.version != ours.version  # in version 1, added tokens and even drafts could change a mask
        return other_text and ("\ufffd" in stored["text"] or not stored["prompt"][-1:].isascii())

    return outdated


def _entries(run: Run, numerics: str, outdated: _Outdated) -> Iterator[tuple[bytes, int, float, str]]:
    """Errors are left out: they cost nothing to find again, and one of them, `crashed`, is meant to be retried."""
    manifest = run.manifest
    reading, grammar = Reading(**manifest.reading), manifest.identity.get("grammar_library")
    for _, completions in run.rows(shards=_sound_shards(run)):
        answers = (stored for stored in completions if stored["error"] is None)
        if first := next(answers, None):
            sample = reading.sample(first["row"], first["input"])
            params = sampling_params_of(sample, manifest.sampling)
            context = _context(numerics, sample, params, grammar)
            for stored in chain([first], answers):
                if not outdated(params, stored):
                    length = 0 if stored["finish_reason"] == "scored" else len(stored["token_ids"])
                    was_cut = stored["finish_reason"] == "length" and length == params.max_tokens
                    key = _key(context, sample, stored["child"], stored["seed"], stored["prompt"])
                    content = json.dumps({name: stored[name] for name in _COPIED})
                    yield key, length, length if was_cut else math.inf, content


def _sound_shards(run: Run) -> Iterator[int]:
    for stats in run.stats():
        if run.folder.part_is_intact(stats):
            yield stats.shard
        else:
            log.warning("%s does not match its checksum, and is not reused.", run.folder.part(stats.shard))


def _context(numerics: str, sample: Sample, params: SamplingParams, grammar: str | None) -> str:
    """The part of the key that all completions of a row share."""
    raw = sample.text is not None  # a raw prompt may get a start token that the same text from a chat lacks
    constrained = params.constraint is not None
    waits = params.constrains_only_the_answer  # without a constraint, that key changes nothing
    settings = replace(params, n=1, max_tokens=1, constrain_after_reasoning=waits).as_json()
    return json.dumps([numerics, raw, sample.token_ids, settings, constrained and grammar])  # ids may share a text


def _key(context: str, sample: Sample, child: int, seed: int, prompt: str) -> bytes:
    own = json.dumps([sample.continuations[child], sample.split_special_tokens]) if sample.continuations else seed
    return hashlib.sha256(f"{context}\n{own}\n{prompt}".encode(errors="surrogatepass")).digest()


@contextmanager
def _scratch_space() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise JobError(
            f"Cannot index output.reuse in {tempfile.gettempdir()}: {error}. Make room there, or set TMPDIR."
        ) from None
