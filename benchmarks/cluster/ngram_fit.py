"""Fits the weights of other workers' n-grams in the suffix drafter's vote, to a replay over simulated workers.

It prints NGRAM_FACTORS for drafters/suffix/vote_weights.py. The other voters keep their weights.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize

from benchmarks.cluster.sharing import REPLICATED, argument_parser, cluster_for, load, replay
from benchmarks.suffix_fit import observe
from drafters.protocol import Floats, Ints
from drafters.suffix import SuffixDrafter
from drafters.suffix.vote_weights import FIRST_CELL, NGRAM_FACTORS, SHAPES, WEIGHTS
from drafters.suffix.votes import VoteBuffers

_SAMPLING = 5  # one step in so many is observed
_SMOOTHING, _RIDGE = 0.5, 0.005
_BUFFERS = VoteBuffers.of(WEIGHTS, 1)


class ObservedDrafter(SuffixDrafter):
    """Notes the vote on the first token that each sequence gains in a step."""

    def __init__(self, observations: list[Floats], *arguments: Any, **keys: Any) -> None:
        super().__init__(*arguments, **keys)
        self._observations, self._steps = observations, 0

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: object = None) -> None:
        self._steps += 1
        if self._steps % _SAMPLING == 0:
            for seq_id, token in zip(seq_ids.tolist(), tokens[starts[:-1]], strict=True):
                if len(self.histories.output(seq_id)):
                    seen = np.zeros((3, len(_BUFFERS.voters)), np.float32)
                    observe(self.cache.index, self.cache.store, self.histories.records, seq_id, _BUFFERS, token, seen)
                    self._observations.append(seen)
        super().extend(seq_ids, starts, tokens)


def fit(observations: list[Floats]) -> dict[str, list[float]]:
    """The factors under which the true tokens are likeliest, by the loss of `benchmarks.suffix_fit`."""
    cells, hits, listed = np.stack(observations, 1)
    missed = hits.sum(1) == 0
    positions, voters = listed.nonzero()
    shares = np.where(missed[:, None], 1 - listed, hits)[positions, voters]
    voter_cells = cells[positions, voters].astype(int)
    is_ngram = voter_cells >= FIRST_CELL["ngram"]
    bounds = np.cumsum((0, *SHAPES["ngram"]))  # of each axis, in the flat array of factors
    indices = np.unravel_index(voter_cells[is_ngram] - FIRST_CELL["ngram"], SHAPES["ngram"])
    factors_of_voters = np.stack(indices) + bounds[:-1, None]
    weights = WEIGHTS[voter_cells].astype(float)

    def loss_and_gradient(logs: Any) -> tuple[float, Any]:
        weights[is_ngram] = np.exp(logs[factors_of_voters].sum(0))
        total = 1 + np.bincount(positions, weights, len(missed))
        won = missed + np.bincount(positions, weights * shares, len(missed))
        by_voter = (weights * (1 / total[positions] - shares / won[positions]))[is_ngram]
        gradient = sum(np.bincount(axis, by_voter, len(logs)) for axis in factors_of_voters)
        steps = np.diff(logs)
        steps[bounds[1:-1] - 1] = 0  # from one axis to the next
        loss = np.log(total / won).sum() + _SMOOTHING * steps @ steps + _RIDGE * logs @ logs
        gradient += 2 * _RIDGE * logs - 2 * _SMOOTHING * np.diff(steps, prepend=0, append=0)
        return loss / len(missed), gradient / len(missed)

    logs = minimize(loss_and_gradient, np.zeros(bounds[-1]), jac=True, method="L-BFGS-B", options={"maxiter": 80}).x
    axes = np.split(logs.round(2), bounds[1:-1])
    return {name: values.tolist() for name, values in zip(NGRAM_FACTORS, axes, strict=True)}


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    observations: list[Floats] = []
    for path in options.outputs:
        rows = load(path, options.model)
        replay(rows, cluster_for(rows, options), REPLICATED, partial(ObservedDrafter, observations))
    print(f"NGRAM_FACTORS = {fit(observations)}")


if __name__ == "__main__":
    main()
