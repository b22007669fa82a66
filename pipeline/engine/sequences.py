"""The sequences in flight, as arrays indexed by `seq_id`, so that a step needs no Python loop.

A `seq_id` is a number below `engine.max_sequences`, and is given to another sequence when its own has finished.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeline.engine.sampling.compiled_params import CompiledParams, EditParams
from pipeline.engine.sampling.masks import MaskCursor

_ROW_PADDING = 80  # rows a power of two apart would all compete for the same few cache sets
_MIN_TEMPERATURE = 1e-30  # keeps a positive temperature, and its inverse, normal in float32
NOT_SCORED = np.iinfo(np.int32).max  # the `scored_length` of a sequence that generates


class Sequences:
    def __init__(self, capacity: int, context: int, vocabulary: int) -> None:
        self.capacity, self.context, self.vocabulary = capacity, context, vocabulary
        self.tokens = np.zeros((capacity, context + _ROW_PADDING), np.int32)  # the prompt, then the output
        self.length = np.zeros(capacity, np.int32)
        self.prompt_length = np.zeros(capacity, np.int32)
        self.max_length = np.zeros(capacity, np.int32)
        self.scored_length = np.full(capacity, NOT_SCORED, np.int32)  # the prompt, and the tokens scored so far
        self.end_tokens = np.full((capacity, 1), -1, np.int32)  # padded with -1, and widened as needed
        self.seeds = np.zeros(capacity, np.int64)
        self.temperature = np.zeros(capacity, np.float32)
        self.top_k = np.zeros(capacity, np.int32)
        self.top_p = np.zeros(capacity, np.float32)
        self.min_p = np.zeros(capacity, np.float32)
        self.logprobs = np.zeros(capacity, np.int32)
        # Only the sequences that use these are here, and only they cost any Python in a step.
        self.edits: dict[int, EditParams] = {}
        self.grammars: dict[int, MaskCursor] = {}  # for a constraint, or a thinking budget
        self.scoring: set[int] = set()

    def open(self, seq_id: int, prompt: Sequence[int] | np.ndarray, seed: int, compiled: CompiledParams) -> None:
        params = compiled.params
        self.tokens[seq_id, : len(prompt)] = prompt
        self.length[seq_id] = self.prompt_length[seq_id] = len(prompt)
        self.max_length[seq_id] = min(len(prompt) + params.max_tokens, self.context)
        missing_columns = len(compiled.end_tokens) - self.end_tokens.shape[1]
        if missing_columns > 0:
            self.end_tokens = np.pad(self.end_tokens, ((0, 0), (0, missing_columns)), constant_values=-1)
        self.end_tokens[seq_id] = -1
        self.end_tokens[seq_id, : len(compiled.end_tokens)] = compiled.end_tokens
        self.seeds[seq_id] = seed
        self.temperature[seq_id] = max(params.temperature, _MIN_TEMPERATURE) if params.temperature else 0
        self.top_k[seq_id], self.top_p[seq_id], self.min_p[seq_id] = params.top_k, params.top_p, params.min_p
        self.logprobs[seq_id] = -1 if params.logprobs is None else params.logprobs
        if compiled.edits is not None:
            self.edits[seq_id] = compiled.edits
        if cursor := compiled.cursor(prompt):
            self.grammars[seq_id] = cursor

    def score(self, seq_id: int, continuation: np.ndarray) -> None:
        """Have a sequence that was just opened score these tokens, and sample none.

        The last of them lies just past `length`, as it does not go through the model.
        """
        start = self.scored_length[seq_id] = self.prompt_length[seq_id]
        stop = self.max_length[seq_id] = start + len(continuation)
        self.tokens[seq_id, start:stop] = continuation
        self.length[seq_id] = stop - 1
        self.scoring.add(seq_id)

    def close(self, seq_id: int) -> None:
        self.scored_length[seq_id] = NOT_SCORED
        self.scoring.discard(seq_id)
        self.edits.pop(seq_id, None)
        self.grammars.pop(seq_id, None)

    def all_tokens(self, seq_id: int) -> np.ndarray:
        return self.tokens[seq_id, : self.length[seq_id]]

    def are_end_tokens(self, seq_ids: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Whether each token would end its sequence."""
        return (self.end_tokens[seq_ids] == tokens[:, None]).any(axis=1)

    def settled_tokens(self, seq_id: int) -> np.ndarray:
        """Its tokens without those still to be scored. Only the last of them must go through the model again."""
        return self.all_tokens(seq_id)[: self.scored_length[seq_id]]

    def next_to_score(self, seq_id: int, count: int) -> np.ndarray:
        start = self.scored_length[seq_id]
        return self.tokens[seq_id, start : start + count]

    def output_tokens(self, seq_id: int) -> list[int]:
        return self.tokens[seq_id, self.prompt_length[seq_id] : self.length[seq_id]].tolist()
