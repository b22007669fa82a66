"""Replays a run through our drafters and Arctic's suffix cache: `python -m benchmarks.suffix_peer DIR [--even]`.

`arctic_inference.suffix_decoding` must be importable. Without it, Arctic's lines are shown as missing.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

from drafters.ngram import NgramDrafter
from drafters.protocol import Drafter, Drafts, Ints
from drafters.simulator import Recorded, accepted_nodes, passes
from drafters.suffix import SuffixDrafter
from pipeline.data.store.stats import Tally
from pipeline.replay import read

_ALL = {"max_spec_factor": 1000.0, "min_token_prob": 0.0}


class Arctic(Drafter):
    """Arctic's cache at vLLM's default depth, for one sequence at a time."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._cache = importlib.import_module("arctic_inference.suffix_decoding").SuffixDecodingCache(24)
        self._options, self._request, self._text = options, 0, list[int]()

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        self._request, self._text = self._request + 1, prompt.tolist()
        self._cache.start_request(self._request, self._text)

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: object) -> None:
        self._text += tokens.tolist()
        self._cache.add_active_response(self._request, tokens.tolist())

    def finish(self, seq_id: int) -> None:
        self._cache.stop_request(self._request)

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        draft = self._cache.speculate(self._request, self._text[-24:], int(limits[0]), **self._options)
        counts = np.array([len(draft.token_ids)])
        return Drafts(counts, np.array([draft.token_ids]), np.array([draft.parents]), np.array([draft.probs]))


def suffix(tree: bool) -> SuffixDrafter:
    return SuffixDrafter(1, max_tokens=2_000_000, tree=tree)


def replay(drafter: Drafter, run: Sequence[Recorded], max_draft: int, min_prob: float = 0.0) -> Tally:
    return Tally.of(passes(drafter, run, max_draft, min_prob))


def drafted_per_step(score: Tally) -> float:
    return score.draft_tokens / max(score.passes, 1)


def within(budget: float, run: Sequence[Recorded], max_draft: int, tree: bool) -> Tally:
    """Our score at the lowest min_prob that drafts no more than `budget` tokens a step."""
    low, high, best = 0.002, 0.5, Tally()
    for _ in range(7):
        min_prob = (low * high) ** 0.5
        score = replay(suffix(tree), run, max_draft, min_prob)
        low, high, best = (min_prob, high, best) if drafted_per_step(score) > budget else (low, min_prob, score)
    return best


def calibration(run: Sequence[Recorded]) -> None:
    """The drafter's probabilities against the acceptance rates, for a tree of 16 at every fourth position."""
    drafter, stated, kept = suffix(tree=True), list[float](), list[bool]()
    seq_ids = np.zeros(1, np.int32)
    for prompt, output, _ in run:
        drafter.start(0, prompt, 0, None)
        for done in range(4, len(output), 4):
            drafter.extend(seq_ids, np.array([0, 4]), output[done - 4 : done])
            drafts = drafter.propose(seq_ids, np.array([min(16, len(output) - done)]), 0.0)
            accepted = accepted_nodes(drafts, 0, output[done:].tolist())
            stated += drafts.probs[0, : drafts.counts[0]].tolist()
            kept += [node in accepted for node in range(drafts.counts[0])]
        drafter.finish(0)
    bins = np.digitize(stated, (0.03, 0.1, 0.2, 0.4, 0.6, 0.8))
    for name, values in (("Stated", stated), ("Accepted", kept)):
        print(f"| {name} |", " | ".join(f"{np.array(values)[bins == i].mean():.3f}" for i in np.unique(bins)), "|")


def compare(run: Sequence[Recorded]) -> None:
    def show(name: str, score: Tally) -> Tally:
        print(f"| {name} | {score.figures()['tokens_per_step']:.3f} ({drafted_per_step(score):.2f}) |")
        return score

    print("| Drafter | Tokens a step (drafted a step) |\n|---|---|")
    if importlib.util.find_spec("arctic_inference") is None:
        print("| Arctic | missing |")
    else:
        for name, options in (("its default thresholds", {}), ("all it can", _ALL)):
            theirs = show(f"Arctic, path of 5, {name}", replay(Arctic(options), run, 5))
            for shape in ("path", "tree"):
                show(f"Ours, {shape} of 5, no more drafted", within(drafted_per_step(theirs), run, 5, shape == "tree"))
        show("Arctic, path of 16, all it can", replay(Arctic(_ALL), run, 16))
        show("Arctic, tree of 16, all it can", replay(Arctic(_ALL | {"use_tree_spec": True}), run, 16))
    show("N-gram, path of 16", replay(NgramDrafter(1), run, 16))
    for shape in ("path", "tree"):
        show(f"Ours, {shape} of 16", replay(suffix(shape == "tree"), run, 16))
    warmed = suffix(tree=True)
    for recorded in run:
        warmed.add(recorded.output)
    show("Ours, tree of 16, warmed with the same outputs, probabilities from 0.3", replay(warmed, run, 16, 0.3))
    print()
    calibration(run)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--even", action="store_true", help="only the even rows, which suffix_fit leaves out")
    options = parser.parse_args()
    compare([recorded for row, recorded in read(options.folder) if not (options.even and row % 2)])
