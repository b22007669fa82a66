"""The changes that biases, penalties, bad words and `min_tokens` make to logits, as sparse lists for the sampler.

They are what vLLM's logits processors do. `SamplingMetadata` says how the sampler applies them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.engine.sampling.compiled_params import EditParams
from reprise_kernels.compiling import compiled, inlined

_BIAS, _REPETITION, _PENALTY = range(3)  # an edit's values


class LogitEdits(NamedTuple):
    counts: np.ndarray  # for each output row
    tokens: np.ndarray  # [E]
    values: np.ndarray  # [E, 3]


NO_EDITS = LogitEdits(np.empty(0, np.int32), np.empty(0, np.int32), np.empty((0, 3), np.float32))


@inlined
def _edit_of(token: int, edits: LogitEdits, row: int, row_start: int, edit_by_token: np.ndarray) -> int:
    """The index of a token's edit in a row. If it has none, one that changes nothing is added."""
    if edit_by_token[token] < 0:
        edit = edit_by_token[token] = row_start + edits.counts[row]
        edits.counts[row] += 1
        edits.tokens[edit] = token
        edits.values[edit, _BIAS] = edits.values[edit, _PENALTY] = 0
        edits.values[edit, _REPETITION] = 1
    return edit_by_token[token]


@inlined
def _append_path(text: np.ndarray, start: int, draft: np.ndarray, parents: np.ndarray, node: int) -> int:
    """Write a drafted token after its ancestors, from `start` on. Returns where they end."""
    end, ancestor = start, node
    while ancestor >= 0:
        end, ancestor = end + 1, parents[ancestor]
    for position in range(end - 1, start - 1, -1):
        text[position], node = draft[node], parents[node]
    return end


@inlined
def _ends_with(output: np.ndarray, suffix: np.ndarray) -> bool:
    matched = 0
    while matched < min(len(output), len(suffix)) and output[-1 - matched] == suffix[-1 - matched]:
        matched += 1
    return matched == len(suffix)


@compiled
def write_edits(
    params: EditParams,
    known: np.ndarray,
    prompt_length: int,
    draft: np.ndarray,
    parents: np.ndarray,
    edit_by_token: np.ndarray,
) -> LogitEdits:
    """A row of edits for the token after the known ones, and then a row for the token after each drafted one.

    A drafted token counts its ancestors as output, so it gets the edits that plain decoding would give it.
    `edit_by_token` is scratch of the vocabulary's size, which holds -1 before and after.
    """
    text = np.concatenate((known, draft))
    if params.repetition_penalty != 1:
        first_penalised = 0
    elif params.frequency_penalty != 0 or params.presence_penalty != 0:
        first_penalised = prompt_length
    else:
        first_penalised = len(text)
    rows, words = len(draft) + 1, len(params.bad_word_starts) - 1
    most_in_row = len(text) - first_penalised + len(params.bias_tokens) + words + len(params.end_tokens)
    most = rows * min(most_in_row, len(edit_by_token))
    edits = LogitEdits(np.zeros(rows, np.int32), np.empty(most, np.int32), np.empty((most, 3), np.float32))
    values, start = edits.values, 0

    for row in range(rows):
        length = _append_path(text, len(known), draft, parents, row - 1)
        output = text[prompt_length:length]
        for position in range(first_penalised, length):
            edit = _edit_of(text[position], edits, row, start, edit_by_token)
            values[edit, _REPETITION] = params.repetition_penalty
            if position >= prompt_length:
                values[edit, _PENALTY] += 1  # a count for now, which the next loop turns into the penalty
        for edit in range(start, start + edits.counts[row]):
            if values[edit, _PENALTY] > 0:
                values[edit, _PENALTY] = params.frequency_penalty * values[edit, _PENALTY] + params.presence_penalty
        for i, token in enumerate(params.bias_tokens):
            values[_edit_of(token, edits, row, start, edit_by_token), _BIAS] = params.bias_values[i]
        if len(output) < params.min_tokens:
            for token in params.end_tokens:
                values[_edit_of(token, edits, row, start, edit_by_token), _BIAS] = -np.inf
        for i in range(words):
            word = params.bad_word_tokens[params.bad_word_starts[i] : params.bad_word_starts[i + 1]]
            if _ends_with(output, word[:-1]):
                values[_edit_of(word[-1], edits, row, start, edit_by_token), _BIAS] = -np.inf

        for edit in range(start, start + edits.counts[row]):
            edit_by_token[edits.tokens[edit]] = -1
        start += edits.counts[row]
    return LogitEdits(edits.counts, edits.tokens[:start], values[:start])
