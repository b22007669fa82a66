"""Estimate the time left: the tokens and the steps that remain, each at what it has lately cost.

The outputs that have ended are the short ones, so their mean says little. Lengths are estimated as in survival
analysis, from those that still run too. Steps count apart from tokens, since in a job's tail few tokens share a step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy  # `scipy.optimize` is slow to import, and loads at its first use

from pipeline.engine.output_lengths import EDGES, OutputLengths
from pipeline.tracking.observer import Progress

_COSTS = ("steps", "output_tokens", "prefill_tokens")
_MIN_ENDED_SHARE = 0.25  # of the batch, before there is an estimate
_INTERVAL_S = 2.0  # the least between two measurements of the costs
_INTERVAL_SHARE = 0.03  # and the least as a share of the job's age
_PRIOR_WEIGHT = 0.01  # against a measurement's 1


class TimeLeft:
    def __init__(self) -> None:
        self._seconds = 0.0  # at the latest measurement
        self._counters: Mapping[str, int] = {}  # at that time
        self._recent: Mapping[str, int] = {}  # what they gained since the measurement before
        self._equations: Any = np.empty((0, len(_COSTS) + 1))  # their QR factor, right-hand side last

    def estimate(self, progress: Progress) -> float | None:
        """In seconds. None until enough outputs have ended."""
        if progress.completions == progress.total:
            return 0.0
        self._measure(progress)
        recent, workers = self._recent, len(progress.workers)
        ended = sum(one.ended for one in progress.lengths)
        running = sum(sum(one.running) for one in progress.lengths)
        if not (ended and recent) or ended < _MIN_ENDED_SHARE * running:
            return None
        generated_share = min(ended / max(progress.completions - progress.earlier, 1), 1)  # the rest were copied
        unstarted = max(progress.total - progress.completions - running, 0) * generated_share  # later turns too
        batch = max(running, workers * recent["passes"] / recent["steps"])
        tokens, longest = _tokens_left(progress.lengths, unstarted, batch)
        steps = workers * longest * recent["passes"] / recent["output_tokens"]
        prefill = unstarted * progress.counters["prefill_tokens"] / (ended + running)
        costs, _ = scipy.optimize.nnls(self._equations[:, :-1], self._equations[:, -1])
        return float(costs @ [steps, tokens, prefill]) / workers

    def _measure(self, progress: Progress) -> None:
        """Add the equation: the workers' seconds = the sum of each count times its cost."""
        seconds = progress.seconds - self._seconds
        new = {name: count - self._counters.get(name, 0) for name, count in progress.counters.items()}
        if seconds < max(_INTERVAL_S, _INTERVAL_SHARE * self._seconds) or not new.get("output_tokens"):
            return
        measured = np.array([*(new[name] for name in _COSTS), seconds * len(progress.workers)])
        # A batch that is always full cannot tell the two costs apart. Then steps and tokens take half the time each.
        prior = _PRIOR_WEIGHT * np.array([new["steps"], -new["output_tokens"], 0, 0])
        earlier = self._equations * (self._seconds / progress.seconds)  # old ones fade, as contexts grow
        self._equations = np.linalg.qr(np.vstack([earlier, np.array([measured, prior]) / np.sqrt(seconds)]), mode="r")
        self._seconds, self._counters, self._recent = progress.seconds, progress.counters, new


def _tokens_left(lengths: Sequence[OutputLengths], unstarted: float, batch: float) -> tuple[float, float]:
    """The expected tokens of all outputs, and of the longest series of them that must run one after another."""
    stops, tokens, running = np.sum([(one.stops, one.tokens, one.running) for one in lengths], axis=0)
    edges = np.minimum(EDGES, max(one.limit for one in lengths))
    cumulative = np.append(0, np.cumsum(_hazards(stops, tokens) * np.diff(edges)))
    further = np.append(0, np.geomspace(1, edges[-1], 400))

    def survival(length: np.ndarray | int) -> np.ndarray:
        """The chance that an output of this length gets each number of `further` tokens."""
        hazard_ahead = np.interp(length + further, edges, cumulative) - np.interp(length, edges, cumulative)
        return np.where(length + further <= edges[-1], np.exp(-hazard_ahead), 0.0)

    def mean(chances: np.ndarray) -> float:
        return float(np.trapezoid(chances, further))

    ranges = np.flatnonzero(running)
    in_flight, new = survival((edges[ranges, None] + edges[ranges + 1, None]) / 2), survival(0)
    total = mean(running[ranges] @ in_flight) + unstarted * mean(new)
    longest_running = mean(1 - np.prod((1 - in_flight) ** running[ranges, None], axis=0))
    last_batch = min(unstarted, batch)
    last_start = (total - last_batch * mean(new)) / batch if unstarted else 0
    return total, max(longest_running, last_start + mean(1 - (1 - new) ** last_batch))


def _hazards(stops: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """For each range, the chance that an output stops at a token of it."""
    overall = max(stops.sum(), 0.01) / max(tokens.sum(), 1)
    hazards = (stops + 1) / (tokens + 1 / overall)  # one stop's worth of the overall chance steadies thin data
    reached = np.flatnonzero(tokens)
    if len(reached):  # no output has been longer, so the last range's chance goes on
        hazards[reached[-1] :] = hazards[reached[-1]]
    return hazards
