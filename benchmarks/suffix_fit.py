"""Fits the suffix drafter's weights to finished runs: `python -m benchmarks.suffix_fit DIR...`.

It prints FACTORS for drafters/suffix/vote_weights.py. Every output goes through the cache, but only odd rows are
fitted, so that the even rows can test the result.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from drafters.compiled import as_intp, entry
from drafters.protocol import Floats, Ints
from drafters.simulator import Recorded
from drafters.suffix import SuffixDrafter
from drafters.suffix.cache import COMMON
from drafters.suffix.vote_weights import FACTORS, WEIGHTS
from drafters.suffix.votes import LISTED, VoteBuffers, find_voters, load_contexts
from pipeline.replay import read

Run = Sequence[tuple[Recorded, bool]]  # with whether it is fitted
Factors = dict[str, dict[str, list[float]]]
_RIDGE = 0.5


@entry
def observe(index: Any, store: Any, records: Any, seq_id: int, buffers: VoteBuffers, token: int, seen: Floats) -> None:
    """For each voter: its cell, its share for the true token, and its share for all the tokens that it lists."""
    load_contexts(records[seq_id], buffers)
    for i in range(find_voters(index, store, records[seq_id], as_intp(0), buffers)[0]):
        count, choice = buffers.voters[i, 1], buffers.voters[i, 2]
        seen[0, i] = buffers.voters[i, 0]
        if choice >= 0:
            seen[1, i], seen[2, i] = choice == token, 1
            continue
        lists, most = (store.common, COMMON) if choice == -1 else (index.lists, LISTED)
        for at in range(~choice + 1, ~choice + 1 + min(lists[~choice, 1], most)):
            seen[1, i] += (lists[at, 0] == token) * lists[at, 1] / count
            seen[2, i] += lists[at, 1] / count


def observations(run: Run, in_flight: int, warm: bool) -> Iterator[Floats]:
    drafter, buffers = SuffixDrafter(in_flight, max_tokens=10**7, tree=True), VoteBuffers.of(WEIGHTS, 1)
    for recorded, _ in run if warm else ():
        drafter.add(recorded.output)
    waiting, running = list(reversed(run)), dict[int, tuple[Ints, bool, int]]()
    while waiting or running:
        for seq_id in range(in_flight):
            if seq_id not in running and waiting:
                recorded, fitted = waiting.pop()
                drafter.start(seq_id, recorded.prompt, 0, None)
                running[seq_id] = (recorded.output, fitted, 0)
        for seq_id, (output, fitted, done) in list(running.items()):
            if done and fitted and not (warm and done > 32 and done % 8):  # locked-on positions would swamp the rest
                seen = np.zeros((3, len(buffers.voters)), np.float32)
                cache = drafter.cache
                observe(cache.index, cache.store, drafter.histories.records, seq_id, buffers, output[done], seen)
                yield seen
            drafter.extend(np.array([seq_id], np.int32), np.array([0, 1], np.int32), output[done : done + 1])
            running[seq_id] = (output, fitted, done + 1)
            if done + 1 == len(output):
                drafter.finish(seq_id)
                del running[seq_id]


def fit(runs: Sequence[Run]) -> tuple[Factors, float]:
    """The factors under which the true tokens are likeliest, and the loss in nats a token."""
    ways = ((1, False), (16, False), (1, True))
    cells, hits, listed = torch.from_numpy(
        np.stack([s for r in runs for way in ways for s in observations(r, *way)], 1)
    )
    positions, voters = listed.nonzero().T
    missed = hits.sum(1) == 0
    # A token that no voter lists has the probability of "none of these", and of what the voters' lists leave out.
    shares = torch.where(missed[:, None], 1 - listed, hits)[positions, voters]
    voter_cells = cells[positions, voters].long()
    logs = {
        kind: [torch.zeros(len(values), requires_grad=True) for values in axes.values()]
        for kind, axes in FACTORS.items()
    }
    flat = [values for axes in logs.values() for values in axes]
    optimiser = torch.optim.LBFGS(flat, max_iter=120, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        tables = [torch.stack(torch.meshgrid(*axes, indexing="ij")).sum(0).flatten() for axes in logs.values()]
        weights = torch.cat(tables).exp().index_select(0, voter_cells)
        total = torch.ones(len(missed)).index_add(0, positions, weights)
        won = missed.float().index_add(0, positions, weights * shares)
        ridge = sum(values.diff().square().sum() + values.square().sum() / 100 for values in flat)
        value = ((total / won).log().sum() + _RIDGE * ridge) / len(missed)
        value.backward()
        return value.detach()

    optimiser.step(loss)
    rounded = {kind: [[round(v, 2) for v in values.tolist()] for values in axes] for kind, axes in logs.items()}
    return {kind: dict(zip(axes, rounded[kind], strict=True)) for kind, axes in FACTORS.items()}, float(loss())


if __name__ == "__main__":
    factors, nats = fit([[(recorded, row % 2 == 1) for row, recorded in read(folder)] for folder in sys.argv[1:]])
    print(f"FACTORS = {factors}  # {nats:.4f} nats a token")
