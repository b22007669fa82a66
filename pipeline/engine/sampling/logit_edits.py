"""The changes that biases, penalties, banned words and `min_tokens` make to a position's logits."""

from __future__ import annotations

import numpy as np

from reprise_kernels.compiling import compiled, inlined


@inlined
def _entry(token: int, entries: np.ndarray, tokens: np.ndarray, values: np.ndarray, used: np.ndarray) -> int:
    """The token's edit in the current row. It is added, changing nothing, if there is none."""
    if entries[token] < 0:
        entry = entries[token] = used[0]
        tokens[entry], values[entry, 0], values[entry, 1], values[entry, 2] = token, 0, 1, 0
        used[0] += 1
    return entries[token]


@compiled
def write_edits(
    known: np.ndarray,
    prompt_length: int,
    draft: np.ndarray,
    parents: np.ndarray,
    entries: np.ndarray,
    biased: np.ndarray,
    biases: np.ndarray,
    words: np.ndarray,
    word_starts: np.ndarray,
    ends: np.ndarray,
    min_tokens: int,
    repetition: float,
    frequency: float,
    presence: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The (counts, tokens, values) of the edits after the known tokens, and then after each drafted one.

    A drafted position counts its ancestors as output, so it gets the edits that plain decoding would give it.
    `entries` is scratch, one for each token of the vocabulary, that holds -1 before and after.
    """
    first_seen = 0 if repetition != 1 else prompt_length if frequency != 0 or presence != 0 else len(known) + len(draft)
    most = min(len(entries), len(known) + len(draft) - first_seen + len(biased) + len(word_starts) + len(ends))
    counts, used = np.empty(len(draft) + 1, np.int32), np.zeros(1, np.int64)
    tokens, values = np.empty(len(counts) * most, np.int32), np.empty((len(counts) * most, 3), np.float32)
    text = np.empty(len(known) + len(draft), np.int32)
    for place in range(len(known)):
        text[place] = known[place]
    for row in range(len(counts)):
        length, node, first = len(known), row - 1, used[0]
        while node >= 0:
            length, node = length + 1, parents[node]
        node = row - 1
        for place in range(length - 1, len(known) - 1, -1):
            text[place], node = draft[node], parents[node]

        for place in range(first_seen, length):
            entry = _entry(text[place], entries, tokens, values, used)
            values[entry, 1] = repetition
            if place >= prompt_length:
                values[entry, 2] += 1
        for entry in range(first, used[0]):
            if values[entry, 2] > 0:
                values[entry, 2] = frequency * values[entry, 2] + presence
        for index in range(len(biased)):
            values[_entry(biased[index], entries, tokens, values, used), 0] = biases[index]
        for index in range(len(ends) if length - prompt_length < min_tokens else 0):
            values[_entry(ends[index], entries, tokens, values, used), 0] = -np.inf
        for word in range(len(word_starts) - 1):
            last, place = word_starts[word + 1] - 1, length
            letter = last
            while letter > word_starts[word] and place > prompt_length and text[place - 1] == words[letter - 1]:
                letter, place = letter - 1, place - 1
            if letter == word_starts[word]:
                values[_entry(words[last], entries, tokens, values, used), 0] = -np.inf

        counts[row] = used[0] - first
        for entry in range(first, used[0]):
            entries[tokens[entry]] = -1
    return counts, tokens[: used[0]], values[: used[0]]
