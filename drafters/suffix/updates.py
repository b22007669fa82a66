"""What one worker's cache tells another."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.calls import as_ints, as_tokens
from drafters.history import Histories
from drafters.protocol import Ints
from drafters.suffix.ngram_counter import NgramCounter

BACKLOG = 1 << 18  # tokens of finished outputs that wait to be drained; the oldest are dropped
_PIECE_COST = 32  # what a waiting piece takes beside its tokens, in tokens

_Piece = tuple[int, int, Ints, bool]  # stream, offset, tokens, ended


class Updates(NamedTuple):
    """Pieces of N outputs. Piece `i` is `tokens[starts[i]:starts[i + 1]]`, and no output has two."""

    streams: NDArray[np.int64]  # [N] the sender's number for the output
    offsets: Ints  # [N] how many of the output's tokens come before the piece
    starts: Ints  # [N + 1]
    tokens: Ints
    ended: NDArray[np.bool_]  # [N] nothing follows the piece

    @property
    def token_count(self) -> int:
        return len(self.tokens)

    @property
    def empty(self) -> bool:
        """No tokens, and no ends either."""
        return not len(self.streams)

    def summarizer(self) -> NgramCounter:
        return NgramCounter()

    @staticmethod
    def of(pieces: Sequence[_Piece]) -> Updates:
        return Updates(
            np.array([piece[0] for piece in pieces], np.int64),
            np.array([piece[1] for piece in pieces], np.int32),
            np.cumsum([0] + [len(piece[2]) for piece in pieces], dtype=np.int32),
            np.concatenate([np.zeros(0, np.int32)] + [piece[2] for piece in pieces]),
            np.array([piece[3] for piece in pieces], bool),
        )

    def checked(self) -> Updates:
        offsets, starts = as_ints("offsets", self.offsets), as_ints("starts", self.starts)
        tokens = as_tokens("tokens", self.tokens)
        if not len(self.streams) == len(offsets) == len(self.ended) == len(starts) - 1:
            raise ValueError("The updates must have an offset, a start and an end flag for each stream.")
        if starts[0] != 0 or starts[-1] != len(tokens) or (starts[1:] < starts[:-1]).any() or (offsets < 0).any():
            raise ValueError("The updates' starts must rise from 0 to the number of tokens, and no offset be negative.")
        if len(np.unique(self.streams)) != len(self.streams):
            raise ValueError("The updates hold two pieces of one stream. Ingest them one after the other.")
        return self._replace(offsets=offsets, starts=starts, tokens=tokens)


class Outbox:
    """The tokens that have not been drained. A running sequence's are read from its history when asked for."""

    def __init__(self, histories: Histories) -> None:
        self.publishing = False
        self._histories = histories
        self._running: dict[int, tuple[int, int]] = {}  # seq_id: stream, tokens drained
        self._streams = 0
        self._finished: deque[_Piece] = deque()
        self._backlog = 0

    @property
    def memory_bytes(self) -> int:
        return 4 * self._backlog

    def start(self, seq_id: int) -> None:
        self._running[seq_id] = (self._streams, 0)
        self._streams += 1

    def finish(self, seq_id: int) -> None:
        stream, drained = self._running.pop(seq_id)
        if self.publishing:
            tokens = self._histories.output(seq_id)[drained:].copy()
            self._finished.append((stream, drained, tokens, True))
            self._backlog += len(tokens) + _PIECE_COST
            while self._backlog > BACKLOG:
                self._backlog -= len(self._finished.popleft()[2]) + _PIECE_COST

    def drain(self) -> Updates:
        if not self.publishing:
            raise ValueError("Nothing is kept to be drained before start_publishing() is called.")
        pieces = list(self._finished)
        self._finished.clear()
        self._backlog = 0
        for seq_id, (stream, drained) in self._running.items():
            output = self._histories.output(seq_id)
            if len(output) > drained:
                pieces.append((stream, drained, output[drained:], False))
                self._running[seq_id] = (stream, len(output))
        return Updates.of(pieces)
