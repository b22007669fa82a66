"""Runs a drafter on recorded outputs, with the calls that an engine would make."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drafters.protocol import Drafter, Drafts, Ints


class Recorded(NamedTuple):
    prompt: Ints
    output: Ints  # with its end token
    allowed: int  # the output tokens that `max_tokens` and the context left room for


class Pass(NamedTuple):
    """One pass of a sequence through the model."""

    tokens: int  # that it gave
    drafted: int
    accepted: int


def accepted_nodes(drafts: Drafts, row: int, following: list[int]) -> list[int]:
    """The nodes of a row's draft that the real continuation keeps."""
    count, path = drafts.counts[row], [-1]
    nodes = zip(drafts.tokens[row, :count].tolist(), drafts.parents[row, :count].tolist(), strict=True)
    for node, (token, parent) in enumerate(nodes):
        if parent == path[-1] and len(path) <= len(following) and token == following[len(path) - 1]:
            path.append(node)
    return path[1:]


@dataclass
class _Sequence:
    output: list[int]
    allowed: int
    done: int = 0


class Batch:
    """The sequences in flight. The drafter must need no hidden state."""

    def __init__(self, drafter: Drafter, sequences: int, max_draft: int, min_prob: float = 0.0) -> None:
        self._drafter, self._max_draft, self._min_prob = drafter, max_draft, min_prob
        self._free = list(reversed(range(sequences)))
        self._running: dict[int, _Sequence] = {}

    @property
    def busy(self) -> bool:
        return bool(self._running)

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    def start(self, completion: Recorded) -> None:
        if len(completion.output):
            seq_id = self._free.pop()
            self._drafter.start(seq_id, completion.prompt, 0, None)
            self._running[seq_id] = _Sequence(completion.output.tolist(), completion.allowed)

    def step(self) -> list[Pass]:
        """One pass of each sequence."""
        verdicts = self._draft_and_verify()
        made, tokens, starts = [], [], [0]
        for seq_id, sequence in self._running.items():
            drafted, accepted = verdicts.get(seq_id, (0, 0))
            kept = sequence.output[sequence.done : sequence.done + accepted + 1]
            sequence.done += len(kept)
            tokens += kept
            starts.append(len(tokens))
            made.append(Pass(len(kept), drafted, accepted))
        self._drafter.extend(_ints(self._running), _ints(starts), _ints(tokens), None)
        for seq_id, sequence in list(self._running.items()):
            if sequence.done == len(sequence.output):
                self._drafter.finish(seq_id)
                del self._running[seq_id]
                self._free.append(seq_id)
        return made

    def _draft_and_verify(self) -> dict[int, tuple[int, int]]:
        """The numbers of drafted and accepted tokens, for each sequence that may have a draft."""
        limits = {}
        for seq_id, sequence in self._running.items():
            limit = min(self._max_draft, sequence.allowed - sequence.done - 1)
            if sequence.done and limit > 0:
                limits[seq_id] = limit
        if not limits:
            return {}
        drafts = self._drafter.propose(_ints(limits), _ints(limits.values()), self._min_prob)
        verdicts = {}
        for row, (seq_id, limit) in enumerate(limits.items()):
            sequence = self._running[seq_id]
            following = sequence.output[sequence.done : sequence.done + limit]
            verdicts[seq_id] = int(drafts.counts[row]), len(accepted_nodes(drafts, row, following))
        return verdicts


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)


def passes(drafter: Drafter, completions: Iterable[Recorded], max_draft: int, min_prob: float = 0.0) -> Iterator[Pass]:
    """Run the completions through the drafter in order, as sequence 0."""
    batch = Batch(drafter, 1, max_draft, min_prob)
    for completion in completions:
        batch.start(completion)
        while batch.busy:
            yield from batch.step()
