"""Runs a drafter on recorded outputs, with the calls of an engine that runs one sequence at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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


def passes(drafter: Drafter, completions: Iterable[Recorded], max_draft: int, min_prob: float = 0.0) -> Iterator[Pass]:
    """Run the completions through the drafter in order, as sequence 0. The drafter must need no hidden state."""
    seq_ids, limits, starts = np.zeros(1, np.int32), np.zeros(1, np.int32), np.zeros(2, np.int32)
    for prompt, output, allowed in completions:
        drafter.start(0, prompt, 0, None)
        tokens, done = output.tolist(), 0
        while done < len(tokens):
            drafted = accepted = 0
            limits[0] = limit = min(max_draft, allowed - done - 1)
            if done and limit > 0:
                drafts = drafter.propose(seq_ids, limits, min_prob)
                drafted, accepted = int(drafts.counts[0]), len(accepted_nodes(drafts, 0, tokens[done : done + limit]))
            starts[1] = kept = min(accepted + 1, len(tokens) - done)
            drafter.extend(seq_ids, starts, output[done : done + kept], None)
            done += kept
            yield Pass(kept, drafted, accepted)
        drafter.finish(0)
