"""`LLM.score`: from pairs to the rows of a scoring job, and from their records back to a score for each pair."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pipeline.data.chat import Renderer
from pipeline.data.sample import Continuation, Sample
from pipeline.engine.request import Completion, Request
from pipeline.errors import UsageError
from pipeline.generation.conversation import Conversation, key_of

Pair = tuple[str | Sequence[int], str | Sequence[int]]  # a context, and the continuation to score after it
_Side = str | tuple[int, ...]


class Score(NamedTuple):
    token_ids: list[int]  # the continuation's, with no end token
    logprobs: list[float] | None  # of each, at temperature 1; None if there is an error
    greedy: bool  # whether each is the likeliest token in its place
    error: str | None  # `code: message`, as on a Record


class ScoredContext(Conversation):
    """A context with all its continuations, so that it is computed once."""

    def __init__(self, row: int, sample: Sample, renderer: Renderer, pair_numbers: list[int]) -> None:
        super().__init__(row, sample, 0, {}, renderer)
        self._pair_numbers = pair_numbers  # by child
        self._greedy_children: set[int] = set()  # a Record has no such field

    def proceed(self, completion: Completion) -> Request | None:
        if completion.greedy:
            self._greedy_children.add(key_of(completion).child)
        return super().proceed(completion)

    def numbered_scores(self) -> Iterator[tuple[int, Score]]:
        for record in self.records:
            score = Score(record.token_ids, record.logprobs, record.child in self._greedy_children, record.error)
            yield self._pair_numbers[record.child], score


def scored_contexts(pairs: Iterable[Pair], renderer: Renderer, *, split_special_tokens: bool) -> list[ScoredContext]:
    """The pairs, grouped by their context."""
    if not isinstance(pairs, Iterable):
        raise UsageError(f"score takes a list of (context, continuation) pairs, not {pairs!r:.60}.")
    by_context: dict[_Side, dict[int, Continuation]] = defaultdict(dict)  # the continuations, by their pair's number
    for number, pair in enumerate(pairs):
        context, continuation = _sides(number, pair)
        by_context[context][number] = continuation if isinstance(continuation, str) else list(continuation)
    contexts = []
    for row, (context, continuations) in enumerate(by_context.items()):
        sample = Sample(
            str(row),
            text=context if isinstance(context, str) else None,
            token_ids=None if isinstance(context, str) else list(context),
            continuations=list(continuations.values()),
            split_special_tokens=split_special_tokens,
        )
        contexts.append(ScoredContext(row, sample, renderer, list(continuations)))
    return contexts


def scores_in_order(contexts: Iterable[ScoredContext]) -> list[Score]:
    scores = dict(numbered for context in contexts for numbered in context.numbered_scores())
    return [scores[number] for number in range(len(scores))]


def _sides(number: int, pair: Any) -> list[_Side]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"score takes a list of (context, continuation) pairs, but item {number} is {pair!r:.60}.")
    return [_side(f"The context of pair {number}", pair[0]), _side(f"The continuation of pair {number}", pair[1])]


def _side(place: str, value: Any) -> _Side:
    if isinstance(value, str):
        return value
    items = value.tolist() if hasattr(value, "tolist") else value  # a tensor or a numpy array
    if isinstance(items, tuple | list):
        tokens = tuple(item.tolist() if hasattr(item, "tolist") else item for item in items)
        if all(type(token) is int for token in tokens):
            return tokens
    raise UsageError(f"{place} must be a text or a list of token ids, not {value!r:.60}.")
