"""The bounded cache of outputs: their text in a ring of rows, the index over it, and eviction.

A stream is an output that is still growing. It fills a row of its own, which holds the DEPTH tokens before its first
one too. So a row can be read and evicted alone, and the oldest goes first even if its stream is still running.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.compiled import as_intp, entry, inner, long_entry
from drafters.history import DEPTH, PAD
from drafters.protocol import Ints
from drafters.suffix.index import (
    ENTRY,
    ORDERS,
    PREFETCH_LEAD,
    SIZES,
    Index,
    insert,
    prefetch_context,
    rehash,
    remove,
)
from drafters.suffix.shared_ngrams import BUCKETS, WAYS, Words, store_words
from drafters.suffix.updates import Updates

WIDTH = 32  # new tokens in a row
STRIDE = DEPTH + WIDTH
UNKNOWN = -2  # stands for the context of a stream that was joined late, where PAD marks an output's true start
COMMON = 16  # tokens kept of those that usually follow a rare one: the guesses of last resort
MAX_TOKENS = 10**8
_MAX_LOAD = 0.7  # of the hash table
_SAMPLE_ROWS = 256  # from which the common tokens are counted
_RARE = 3  # a token is rare if it occurs at most so often in those rows
_TWIN_WINDOW = 64  # about so many of the latest tokens make up `twin_rate`

ROW = np.dtype([("output", "i8"), ("offset", "i4"), ("fill", "i4")])
STREAM = np.dtype([("output", "i8"), ("row", "i8"), ("length", "i8"), ("tail", "i4", (DEPTH,))])
# A twin is a cached output that equals a running one so far. `twin_rate` is how often it has its next token too.
STATE = np.dtype(
    [(name, "i8") for name in ("max_tokens", "tokens", "appended", "first_row", "next_row")] + [("twin_rate", "f8")]
)


class Store(NamedTuple):
    rows: NDArray[Any]  # of ROW; row number n lies at n modulo their count
    streams: NDArray[Any]  # of STREAM
    state: NDArray[Any]  # one STATE
    common: Ints  # [COMMON + 1, 2]: (total, listed), then (token, count) of what usually follows a rare token
    ngrams: Words  # [BUCKETS, WAYS] of other workers' n-grams; no buckets until some arrive


@inner
def twin_level(index: Index, length: int) -> int:
    """The first level whose context holds the start of an output of this length, or else the last level."""
    level = 0
    while level + 1 < len(index.orders) and index.orders[level] <= length:
        level += 1
    return level


@inner
def offset_of(store: Store, position: int) -> int:
    """How far into its output an occurrence lies."""
    return store.rows[position // STRIDE].offset + position % STRIDE - DEPTH


@entry
def _evict(index: Index, store: Store) -> None:
    state = store.state[0]
    row = state.first_row % len(store.rows)
    first, fill = row * STRIDE + DEPTH, store.rows[row].fill
    for i in range(-2 * PREFETCH_LEAD, fill):
        for stage in range(2):  # the loop starts early, so that the first tokens are prefetched for too
            ahead = i + (2 - stage) * PREFETCH_LEAD
            if 0 <= ahead < fill:
                prefetch_context(index, index.text, first + ahead, stage)
        if i >= 0:
            remove(index, first + i)
    state.tokens -= store.rows[row].fill
    state.first_row += 1
    index.sizes[0].oldest_position = state.first_row % len(store.rows) * STRIDE


@inner
def _lists_needed(index: Index) -> int:
    """Enough for one eviction, which may move a list into each smaller size of block, and one insertion."""
    return index.sizes[0].lists_end + (WIDTH + 4) * len(ORDERS) * index.sizes[0].largest_block


@long_entry
def _append(index: Index, store: Store, streams: Ints, starts: Ints, tokens: Ints, done: int, own: bool) -> Any:
    """Append `tokens[done:]` until an array is full. Returns how far it came, and the room that the lists need."""
    state, text = store.state[0], index.text
    for i in range(len(streams)):
        stream = store.streams[streams[i]]
        for k in range(max(done, starts[i]), starts[i + 1]):
            for stage in range(2):  # prefetch for this stream's next tokens, or else for the next streams' first
                ahead = (2 - stage) * PREFETCH_LEAD
                if starts[i] + DEPTH <= k < starts[i + 1] - ahead:
                    prefetch_context(index, tokens, k + ahead, stage)
                elif k == starts[i] and i + ahead < len(streams):
                    prefetch_context(index, store.streams[streams[i + ahead]].tail, as_intp(DEPTH), stage)
            while True:  # evict until there is room for the token
                if index.sizes[0].entries > _MAX_LOAD * len(index.table) or _lists_needed(index) > len(index.lists):
                    return k, _lists_needed(index)
                row = stream.row % len(store.rows)
                fresh = stream.row < state.first_row or store.rows[row].fill == WIDTH
                if state.tokens < state.max_tokens and state.next_row + fresh - state.first_row <= len(store.rows):
                    break
                _evict(index, store)
            if fresh:
                stream.row, row = state.next_row, state.next_row % len(store.rows)
                state.next_row += 1
                store.rows[row].output, store.rows[row].offset, store.rows[row].fill = stream.output, stream.length, 0
                for back in range(DEPTH):
                    text[row * STRIDE + back] = stream.tail[back]
            position = row * STRIDE + DEPTH + store.rows[row].fill
            text[position] = tokens[k]
            twin = insert(index, position, twin_level(index, stream.length))
            if own and twin >= 0 and offset_of(store, twin) == stream.length:
                state.twin_rate += ((text[twin] == tokens[k]) - state.twin_rate) / _TWIN_WINDOW
            for back in range(DEPTH):
                stream.tail[back] = text[np.uintp(position + 1 - DEPTH + back)]
            store.rows[row].fill += 1
            stream.length += 1
            state.tokens += 1
            state.appended += 1
    return -1, 0


class Cache:
    """Owns the arrays, and grows them as they fill. Arguments must have been checked."""

    def __init__(self, streams: int, max_tokens: int, depth: int) -> None:
        # Enough for rows that are three quarters full, as an output's last row is only partly filled. Outputs much
        # shorter than a row use the rows up before `max_tokens`, which bounds their memory too.
        rows = max_tokens // 24 + min(max_tokens, 4096) + 1
        self.index = Index(
            orders=np.unique(np.minimum(ORDERS, depth)).astype(np.int32),
            text=np.zeros(rows * STRIDE, np.int32),
            table=np.zeros(1024, ENTRY),
            lists=np.zeros((2048, 2), np.int32),
            sizes=np.zeros(1, SIZES),
            keys=np.zeros(len(ORDERS), np.uint64),
        )
        self.store = Store(
            rows=np.zeros(rows, ROW),
            streams=np.zeros(streams, STREAM),
            state=np.zeros(1, STATE),
            common=np.zeros((COMMON + 1, 2), np.int32),
            ngrams=np.zeros((0, WAYS), np.uint64),
        )
        self.sizes, self.state = self.index.sizes[0], self.store.state[0]
        self.sizes["lists_end"] = self.sizes["largest_block"] = 4
        self.state["max_tokens"], self.state["twin_rate"] = max_tokens, 0.7
        self._outputs = 0
        self._next_sample = 64

    @property
    def memory_bytes(self) -> int:
        """What has been written to. The rest of the ring and of the lists is address space only."""
        rows = min(int(self.state["next_row"]), len(self.store.rows)) * (4 * STRIDE + ROW.itemsize)
        index = self.index.table.nbytes + 8 * int(self.sizes["lists_end"])
        return rows + index + self.store.streams.nbytes + self.store.ngrams.nbytes

    def open(self, stream: int, offset: int = 0) -> None:
        """Begin a stream, whose first `offset` tokens will not be told."""
        if stream >= len(self.store.streams):
            self.store = self.store._replace(streams=np.resize(self.store.streams, 2 * stream))
        self._outputs += 1
        self.store.streams[stream] = (self._outputs, -1, offset, UNKNOWN if offset else PAD)

    def append(self, streams: Ints, starts: Ints, tokens: Ints, *, own: bool) -> None:
        """Stream `streams[i]` gains `tokens[starts[i]:starts[i + 1]]`. `own`: this worker has just generated them."""
        done = 0 if self.state["max_tokens"] else -1
        while done >= 0:
            done, lists_needed = _append(self.index, self.store, streams, starts, tokens, done, own)
            if done >= 0:
                self._grow(lists_needed)
        if self.state["appended"] >= self._next_sample:
            self._sample_common()

    def add_ngrams(self, words: Words) -> None:
        if not self.state["max_tokens"]:
            return
        if not len(self.store.ngrams):
            self.store = self.store._replace(ngrams=np.zeros((BUCKETS, WAYS), np.uint64))
        store_words(self.store.ngrams, words)

    def live_rows(self, most: int | None = None) -> NDArray[np.int64]:
        """The rows in use, or the newest of them, oldest first."""
        first, end = self.state["first_row"], self.state["next_row"]
        return np.arange(first if most is None else max(first, end - most), end) % len(self.store.rows)

    def snapshot(self, max_tokens: int) -> Updates:
        """The newest rows that hold at most so many tokens, joined into one piece for each output."""
        newest = self.live_rows(max_tokens)
        tokens_from_here = np.cumsum(self.store.rows["fill"][newest][::-1])[::-1]
        newest = newest[tokens_from_here <= max_tokens]
        by_output = newest[np.argsort(self.store.rows["output"][newest], kind="stable")]
        rows = self.store.rows[by_output]
        outputs, first_rows = np.unique(rows["output"], return_index=True)
        row_starts = np.concatenate([[0], np.cumsum(rows["fill"])])
        starts = row_starts[np.append(first_rows, len(rows))].astype(np.int32)
        tokens = self.index.text.reshape(-1, STRIDE)[by_output, DEPTH:][np.arange(WIDTH) < rows["fill"][:, None]]
        # The streams' numbers are negative, so that they are never taken for those that this worker publishes.
        return Updates(-outputs, rows["offset"][first_rows], starts, tokens, np.ones(len(outputs), bool))

    def _grow(self, lists_needed: int) -> None:
        table, lists = self.index.table, self.index.lists
        if self.sizes["entries"] > _MAX_LOAD * len(table):
            # A rehash holds up the engine, so they are few. But the last steps are small, to bound the memory.
            far_from_full = 3 * self.state["tokens"] < self.state["max_tokens"]
            table = np.zeros(2 * len(table) if far_from_full else len(table) * 4 // 3, ENTRY)
            rehash(self.index.table, table)
        if lists_needed > len(lists):
            lists, used = np.zeros((2 * lists_needed, 2), np.int32), self.sizes["lists_end"]
            lists[:used] = self.index.lists[:used]
        self.index = self.index._replace(table=table, lists=lists)

    def _sample_common(self) -> None:
        """The guesses of last resort change slowly, so they are recounted now and then, from the newest rows."""
        appended = int(self.state["appended"])
        self._next_sample = appended + min(appended // 2, int(self.state["max_tokens"]), 1 << 17)
        rows = self.live_rows(_SAMPLE_ROWS)
        text = self.index.text.reshape(-1, STRIDE)[rows]
        filled = np.arange(WIDTH) < self.store.rows["fill"][rows, None]
        _, kinds, frequencies = np.unique(text[:, DEPTH - 1 : -1][filled], return_inverse=True, return_counts=True)
        tokens, counts = np.unique(text[:, DEPTH:][filled][frequencies[kinds] <= _RARE], return_counts=True)
        best = np.argsort(-counts, kind="stable")[:COMMON]
        self.store.common[0] = counts.sum(), len(best)
        self.store.common[1 : 1 + len(best)] = np.stack([tokens[best], counts[best]], axis=1)
