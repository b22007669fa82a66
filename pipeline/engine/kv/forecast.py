"""Whether the KV cache will hold one more sequence, once the running ones have grown.

A preempted sequence is computed again, which with long answers can be most of a job's work. To reserve `max_tokens`
for each would leave the cache nearly empty, as most answers end far sooner. So this reserves what is expected: at each
of some distances ahead, every sequence's size there times the chance that it still runs. The chances come from the
lengths of this engine's outputs so far. A forecast that is wrong costs time, and never a token.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.engine.kv.block_manager import BlockManager
from pipeline.engine.output_lengths import EDGES, OutputLengths
from pipeline.engine.sampling.params import SamplingParams

_HEADROOM = 0.1  # the share of the cache that is left for growth beyond the expected
# Before any data, an output is taken to go on for about so many tokens more, or for its own length if that is greater.
_PRIOR_TOKENS = 512


class Outlook(NamedTuple):
    """How far a sequence can go, in tokens."""

    prompt: int
    shared: int  # of its prompt with other sequences, so that its end does not free them
    least_output: int  # before which it cannot end
    most_output: int

    @staticmethod
    def of(params: SamplingParams, prompt: int, shared: int, context: int) -> Outlook:
        most = min(params.max_tokens, context - prompt)
        cannot_stop = params.ignore_eos and not (params.stop or params.stop_token_ids or params.constraint)
        return Outlook(prompt, shared, most if cannot_stop else min(params.min_tokens, most), most)


class KvForecast:
    def __init__(self, block_manager: BlockManager, output_lengths: Callable[[], OutputLengths]) -> None:
        self._manager, self._output_lengths = block_manager, output_lengths
        self._outlooks = np.zeros((block_manager.sequences.capacity, len(Outlook._fields)), np.int64)  # by seq_id

    def start(self, seq_id: int, outlook: Outlook) -> None:
        self._outlooks[seq_id] = outlook

    def has_room(self, running: np.ndarray, newcomer: Outlook, length: int) -> bool:
        """For a sequence that has `length` tokens and no blocks yet, beside these running ones."""
        # Each is a column, with a row for each sequence.
        prompt, shared, least, most = np.vstack([self._outlooks[running], newcomer]).T[:, :, None]
        lengths = np.append(self._manager.sequences.length[running], length)[:, None]
        held = self._own_blocks(lengths[:-1], shared[:-1]).sum()
        available = self._manager.pool.free + held
        if self._own_blocks(np.maximum(prompt + most, lengths), shared).sum() <= available:
            return True

        output = lengths - prompt
        distances = EDGES[: np.searchsorted(EDGES, (most - output).max()) + 1]
        later = np.minimum(output + distances[1:], most)
        # A sequence whose limit lies between two distances counts at the second, so that its peak is not missed.
        within_limit = output + distances[:-1] < most
        hazard = self._cumulative_hazard()
        hazard_now, hazard_later = (np.interp(np.maximum(one, least), EDGES, hazard) for one in (output, later))
        still_runs = within_limit * np.exp(hazard_now - hazard_later)
        expected = (still_runs * self._own_blocks(prompt + later, shared)).sum(axis=0)
        return bool(expected.max(initial=0) <= available - _HEADROOM * self._manager.pool.size)

    def _own_blocks(self, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """In all groups, as fractions. On average a sequence's last block is half empty."""
        size, own = self._manager.block_size, lengths - shared
        tokens = sum(np.minimum(own, window) if window else own for window in self._manager.shape.windows)
        return np.asarray(tokens / size + self._manager.groups / 2)

    def _cumulative_hazard(self) -> np.ndarray:
        """At each of EDGES: minus the log of the chance that an output gets so long."""
        seen = self._output_lengths()
        stops = np.subtract(seen.stops, seen.cut_short)  # one output's limit says nothing of another's end
        # The prior counts as one stop in each range of lengths.
        hazards = (stops + 1) / (np.array(seen.tokens) + np.maximum(EDGES[1:], _PRIOR_TOKENS))
        return np.append(0, np.cumsum(hazards * np.diff(EDGES)))
