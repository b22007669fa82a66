"""One sample's children and turns: the requests that they make, and the records that they leave."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

from pipeline.data.chat import Prompt, Renderer
from pipeline.data.pairs import Pair, encode_pairs
from pipeline.data.sample import Message, Sample
from pipeline.data.seeds import completion_seed
from pipeline.data.store.parts import Record
from pipeline.engine.request import Completion, Request
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.errors import RowError
from pipeline.generation.parsing.parser import ResponseParser

log = logging.getLogger(__name__)

CRASHED = "crashed: the row kills a worker even when it runs alone. Running the job again retries it."
_EARLIER_TURN = "earlier_turn: an earlier turn of this conversation holds an error."
_NO_PROMPT = Prompt("", [])


class RequestKey(NamedTuple):
    task: int  # the number of the `ShardTask`, as one engine may work on the same row for two of them
    row: int
    child: int
    turn: int


def key_of(item: Request | Completion) -> RequestKey:
    """To the engine a key is any hashable value."""
    return cast(RequestKey, item.key)


def _layers(sample: Sample, job_sampling: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The row's settings hold over the job's, and those over the dataset's protocol."""
    return [sample.protocol, job_sampling, sample.sampling]


def _values_of(key: str, sample: Sample, job_sampling: Mapping[str, Any]) -> list[Any]:
    """All that are given for a key, unchecked, and the one that holds first."""
    return [layer[key] for layer in reversed(_layers(sample, job_sampling)) if layer.get(key) is not None]


def sampling_params_of(sample: Sample, job_sampling: Mapping[str, Any]) -> SamplingParams:
    """Raises SamplingParamsError."""
    params = SamplingParams().updated(*_layers(sample, job_sampling))
    return params if sample.continuations is None else SamplingParams(logprobs=params.logprobs or 0)


def children_of(sample: Sample, job_sampling: Mapping[str, Any]) -> int:
    """The first valid `n`, so that a row with a bad setting still has a known number of records.

    A row to score has a child for each continuation, or else one for its error.
    """
    if sample.continuations is not None:
        return max(len(sample.continuations), 1)
    for n in _values_of("n", sample, job_sampling):
        try:
            return SamplingParams().updated({"n": n}).n
        except SamplingParamsError:
            continue
    return 1


def decodes(sample: Sample, job_sampling: Mapping[str, Any]) -> bool:
    """Whether the row may generate more than one token."""
    max_tokens = next(iter(_values_of("max_tokens", sample, job_sampling)), None)
    return sample.continuations is None and max_tokens != 1


def text_for_next_turn(columns: Mapping[str, Any]) -> str:
    """Of a record's columns. A parsed answer goes without its reasoning, unless the chat would lose its tool calls."""
    return str(columns["answer"] if columns.get("tool_calls") == [] else columns["text"])


def next_turn_messages(messages: list[Message], answer: str, turn: list[Message]) -> list[Message]:
    """The chat that the next turn sees."""
    return [*messages, {"role": "assistant", "content": answer.strip()}, *turn]


def numerics_key(numerics: str, probe: str) -> str:
    return f"{numerics} (probe {probe})"


@cache
def _warn_once(theirs: str, ours: str) -> None:
    log.warning("Nothing is reused from runs with the numerics %s, as this one has %s.", theirs, ours)


class _OpenTurn(NamedTuple):
    key: RequestKey
    prompt: Prompt
    messages: list[Message]
    scored_text: str | None = None  # of the continuation


class Conversation:
    """Every child gets a record for every turn, whatever goes wrong. A scored continuation is a child of one turn."""

    def __init__(
        self,
        row: int,
        sample: Sample,
        run_seed: int,
        job_sampling: Mapping[str, Any],
        renderer: Renderer,
        task: int = 0,
        *,
        crashed: bool = False,
        parser: ResponseParser | None = None,
    ) -> None:
        self.row, self.sample = row, sample
        self.records: list[Record] = []
        self._task, self._run_seed, self._job_sampling, self._renderer = task, run_seed, job_sampling, renderer
        self._parser = parser
        self._children = children_of(sample, job_sampling)
        self._error = CRASHED if crashed else sample.error  # that all its records get
        self._first_prompt: Prompt | None = None
        self._pairs: list[Pair | RowError] = []  # by child, in a row to score
        self._open_turns: dict[int, _OpenTurn] = {}  # by child
        self._reusable: dict[tuple[int, int], dict[str, Any]] = {}  # by child and turn

    @property
    def size(self) -> int:
        """How many records it will have."""
        return self._children * self.sample.answers

    @property
    def in_flight(self) -> Iterator[RequestKey]:
        return (turn.key for turn in self._open_turns.values())

    def prepare(self) -> None:
        """Render and tokenise the first prompt. Another thread may do this ahead of `begin`."""
        if self._first_prompt or self._pairs or self._error is not None:
            return
        try:
            self._params = sampling_params_of(self.sample, self._job_sampling)
            if self.sample.continuations is None:
                self._first_prompt = self._renderer.first_prompt(self.sample)
            else:
                self._pairs = encode_pairs(self._renderer, self.sample)
        except SamplingParamsError as error:
            self._error = f"bad_setting: {error}"
        except RowError as error:
            self._error = str(error)

    def begin(self, numerics: str = "") -> list[Request]:
        """The first request of each child that needs one. `numerics` is the engine's `numerics_key`."""
        sample = self.sample
        self._reusable = {(found["child"], found["turn"]): found for found in sample.reusable.get(numerics, ())}
        for other in sample.reusable.keys() - {numerics}:
            _warn_once(other, numerics)
        self.prepare()
        if self._error is not None:
            return self._fail_all(self._error)
        requests = map(self._skip_reusable, self._open_first_turns() if self._first_prompt else self._open_pairs())
        return [request for request in requests if request is not None]

    def proceed(self, completion: Completion) -> Request | None:
        """Record an answer, and return its child's next request, if there is one.

        A turn that is stored already needs no tokens, but only its `text_for_next_turn` as the text.
        """
        return self._skip_reusable(self._close_turn(completion))

    def _skip_reusable(self, request: Request | None) -> Request | None:
        """Record the answers that earlier runs have, from this request on, and return the first that they lack."""
        while request is not None:
            key = key_of(request)
            if (key.child, key.turn) not in self._reusable:
                break
            request = self._close_turn(_as_completion(key, self._reusable[key.child, key.turn]))
        return request

    def _open_first_turns(self) -> Iterator[Request]:
        prompt, self._first_prompt = self._first_prompt, None  # it is kept only while a child needs it
        assert prompt is not None
        messages = self.sample.turns[0] if self.sample.turns else []
        return (self._open_turn(child, 0, prompt, messages) for child in range(self._children))

    def _open_pairs(self) -> Iterator[Request]:
        pairs, self._pairs = self._pairs, []
        for child, pair in enumerate(pairs):
            if isinstance(pair, RowError):
                self._fail(child, [0], str(pair))
                continue
            key = RequestKey(self._task, self.row, child, 0)
            self._open_turns[child] = _OpenTurn(key, pair.prompt, [], pair.text)
            yield Request(key, pair.prompt.tokens, self._seed(child, 0), self._params, pair.tokens)

    def _open_turn(self, child: int, turn: int, prompt: Prompt, messages: list[Message]) -> Request:
        key = RequestKey(self._task, self.row, child, turn)
        self._open_turns[child] = _OpenTurn(key, prompt, messages)
        return Request(key, prompt.tokens, self._seed(child, turn), self._params)

    def _close_turn(self, completion: Completion) -> Request | None:
        """Record it, and open the child's next turn."""
        key, prompt, messages, scored_text = self._open_turns.pop(key_of(completion).child)
        if scored_text is not None and completion.error is None:
            completion = replace(completion, text=scored_text)
        record = self._record(key.child, key.turn, prompt, completion)
        next_turn = key.turn + 1
        if next_turn == self.sample.answers:
            return None
        if completion.error is not None:
            self._fail(key.child, range(next_turn, self.sample.answers), _EARLIER_TURN)
            return None
        messages = next_turn_messages(messages, text_for_next_turn(record._asdict()), self.sample.turns[next_turn])
        try:
            return self._open_turn(key.child, next_turn, self._renderer.chat(messages, self.sample), messages)
        except RowError as error:
            self._fail(key.child, [next_turn], str(error))
            self._fail(key.child, range(next_turn + 1, self.sample.answers), _EARLIER_TURN)
            return None

    def _seed(self, child: int, turn: int) -> int:
        return completion_seed(self._run_seed, self.sample.id, self.sample.seed, child, turn)

    def _fail_all(self, error: str) -> list[Request]:
        for child in range(self._children):
            self._fail(child, range(self.sample.answers), error)
        return []

    def _fail(self, child: int, turns: Iterable[int], error: str) -> None:
        for turn in turns:
            self._record(child, turn, _NO_PROMPT, Completion(None, "error", error=error))

    def _record(self, child: int, turn: int, prompt: Prompt, completion: Completion) -> Record:
        top_logprobs = None
        if completion.top_logprobs is not None:
            top_logprobs = [[{"token_id": t, "logprob": p} for t, p in top] for top in completion.top_logprobs]
        record = Record(
            row=self.row,
            id=self.sample.id,
            child=child,
            turn=turn,
            seed=self._seed(child, turn),
            prompt=prompt.text,
            prompt_tokens=len(prompt.tokens),
            text=completion.text,
            token_ids=completion.token_ids,
            logprobs=completion.logprobs,
            top_logprobs=top_logprobs,
            finish_reason=completion.finish_reason,
            # A message may quote a lone surrogate of the input, which Parquet cannot hold.
            error=completion.error and completion.error.encode(errors="backslashreplace").decode(),
            prompt_token_ids=None if prompt is _NO_PROMPT else list(prompt.tokens),
        )
        if self._parser and completion.token_ids:
            record = record._replace(**self._parser.parse(self.sample, prompt, completion, self._params)._asdict())
        self.records.append(record)
        return record


def _as_completion(key: RequestKey, stored: dict[str, Any]) -> Completion:
    top_logprobs = stored["top_logprobs"] and [
        [(entry["token_id"], entry["logprob"]) for entry in top] for top in stored["top_logprobs"]
    ]
    return Completion(
        key, stored["finish_reason"], stored["token_ids"], stored["text"], stored["logprobs"], top_logprobs
    )
