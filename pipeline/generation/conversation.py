"""One sample's children and turns: the requests that they make, and the records that they leave."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, cast

from pipeline.data.chat import Prompt, Renderer
from pipeline.data.sample import Message, Sample
from pipeline.data.seeds import completion_seed
from pipeline.data.store.parts import Record
from pipeline.engine.request import Completion, Request
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.errors import RowError

log = logging.getLogger(__name__)

CRASHED = "crashed: the row kills a worker even when it runs alone. Running the job again retries it."
_EARLIER_TURN = "earlier_turn: an earlier turn of this conversation holds an error."
_NO_PROMPT = Prompt("", [])


class RequestKey(NamedTuple):
    task: Hashable
    row: int
    child: int
    turn: int


def sampling_params_of(sample: Sample, job: Mapping[str, Any]) -> SamplingParams:
    """The row's settings over the job's, over the dataset's protocol, over the defaults. Raises SamplingParamsError."""
    return SamplingParams().updated(sample.protocol, job, sample.sampling)


def children_of(sample: Sample, job: Mapping[str, Any]) -> int:
    """How many children the sample has, also when its settings are at fault."""
    for layer in (sample.sampling, job, sample.protocol):
        if layer.get("n") is not None:
            try:
                return SamplingParams().updated({"n": layer["n"]}).n
            except SamplingParamsError:
                continue
    return 1


def following(messages: list[Message], answer: str, turn: list[Message]) -> list[Message]:
    """The chat that the next turn sees."""
    return [*messages, {"role": "assistant", "content": answer.strip()}, *turn]


def numerics_key(numerics: str, probe: str) -> str:
    return f"{numerics} (probe {probe})"


@cache
def _warn_once(theirs: str, ours: str) -> None:
    log.warning("Nothing is reused from runs with the numerics %s, as this one has %s.", theirs, ours)


class Conversation:
    """Every child gets a record for every turn, whatever goes wrong."""

    def __init__(self, task: Hashable, row: int, sample: Sample, run_seed: int, job: Mapping[str, Any]) -> None:
        self.sample = sample
        self.records: list[Record] = []
        self.reused = 0  # how many of them were copied from earlier runs
        self._task, self._row, self._run_seed, self._job = task, row, run_seed, job
        self._children = children_of(sample, job)
        self._asked: dict[int, tuple[int, Prompt, list[Message]]] = {}  # by child: its turn, prompt and messages
        self._reusable: dict[tuple[int, int], dict[str, Any]] = {}  # by child and turn

    @property
    def size(self) -> int:
        return self._children * self.sample.answers

    @property
    def in_flight(self) -> Iterator[RequestKey]:
        return (RequestKey(self._task, self._row, child, turn) for child, (turn, _, _) in self._asked.items())

    def begin(
        self, renderer: Renderer, *, crashed: bool = False, numerics: tuple[str, str] = ("", "")
    ) -> list[Request]:
        """The first request of each child that needs one. `numerics` is the engine's name for them, and its probe."""
        sample, ours = self.sample, numerics_key(*numerics)
        self._reusable = {(find["child"], find["turn"]): find for find in sample.reusable.get(ours, ())}
        for theirs in sample.reusable.keys() - {ours}:
            _warn_once(theirs, ours)
        error = CRASHED if crashed else sample.error
        if error is None:
            messages = sample.turns[0] if sample.turns else []
            try:
                self._settings = sampling_params_of(sample, self._job)
                prompt = renderer.chat(messages) if sample.text is None else renderer.raw(sample.text)
            except SamplingParamsError as problem:
                error = f"bad_setting: {problem}"
            except RowError as problem:
                error = str(problem)
            else:
                requests = (self._ask(child, 0, prompt, messages) for child in range(self._children))
                return list(filter(None, (self._unanswered(request, renderer) for request in requests)))
        for child in range(self._children):
            self._fail(child, 0, error)
        return []

    def proceed(self, key: RequestKey, completion: Completion, renderer: Renderer) -> Request | None:
        """Record an answer, and return its child's next request, if there is one."""
        return self._unanswered(self._next(key, completion, renderer), renderer)

    def _unanswered(self, request: Request | None, renderer: Renderer) -> Request | None:
        """Record the answers that earlier runs have, from this request on, and return the first that they lack."""
        while request is not None:
            key = cast(RequestKey, request.key)
            find = self._reusable.get((key.child, key.turn))
            if find is None:
                break
            tops = find["top_logprobs"]
            tops = tops and [[(top["token_id"], top["logprob"]) for top in place] for place in tops]
            self.reused += 1
            copy = Completion(key, find["finish_reason"], find["token_ids"], find["text"], find["logprobs"], tops)
            request = self._next(key, copy, renderer)
        return request

    def _next(self, key: RequestKey, completion: Completion, renderer: Renderer) -> Request | None:
        turn, prompt, messages = self._asked.pop(key.child)
        self._record(key.child, turn, prompt, completion)
        turn += 1
        if completion.error is not None:
            self._fail(key.child, turn, _EARLIER_TURN)
        elif turn < self.sample.answers:
            messages = following(messages, completion.text, self.sample.turns[turn])
            try:
                return self._ask(key.child, turn, renderer.chat(messages), messages)
            except RowError as problem:
                self._record(key.child, turn, _NO_PROMPT, Completion(key, "error", error=str(problem)))
                self._fail(key.child, turn + 1, _EARLIER_TURN)
        return None

    def _seed(self, child: int, turn: int) -> int:
        return completion_seed(self._run_seed, self.sample.id, self.sample.seed, child, turn)

    def _ask(self, child: int, turn: int, prompt: Prompt, messages: list[Message]) -> Request:
        self._asked[child] = turn, prompt, messages
        return Request(
            RequestKey(self._task, self._row, child, turn), prompt.tokens, self._seed(child, turn), self._settings
        )

    def _fail(self, child: int, first_turn: int, error: str) -> None:
        for turn in range(first_turn, self.sample.answers):
            self._record(child, turn, _NO_PROMPT, Completion(None, "error", error=error))

    def _record(self, child: int, turn: int, prompt: Prompt, completion: Completion) -> None:
        tops = completion.top_logprobs
        self.records.append(
            Record(
                self._row,
                self.sample.id,
                child,
                turn,
                self._seed(child, turn),
                prompt.text,
                len(prompt.tokens),
                completion.text,
                completion.token_ids,
                completion.logprobs,
                None if tops is None else [[{"token_id": t, "logprob": p} for t, p in place] for place in tops],
                completion.finish_reason,
                completion.error and completion.error.encode(errors="backslashreplace").decode(),
            )
        )
