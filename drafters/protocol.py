"""What the engine asks of a drafter. Calls are for a whole batch, in flat arrays, to keep Python out of a step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


class DrafterError(Exception):
    """A drafter's checkpoint or source does not fit the job. The message names the mismatch."""


class Drafts(NamedTuple):
    """A path or a tree of guesses for each of S sequences, likeliest first.

    A parent comes before its children, siblings differ, and probabilities never rise along a row. So any first part
    of a row is a draft too, and the best of its size.
    """

    counts: Ints  # [S]
    tokens: Ints  # [S, W]
    parents: Ints  # [S, W] an index into the row, or -1 for a child of the sequence's last token
    probs: Floats  # [S, W] the drafter's estimate that the token and all its ancestors are accepted

    @staticmethod
    def empty(sequences: int, width: int) -> Drafts:
        shape = (sequences, width)
        return Drafts(
            np.zeros(sequences, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, "f4")
        )


class CacheUpdates(Protocol):
    """Tokens on their way from one worker's `OutputCache` to another's. They must pickle."""

    @property
    def token_count(self) -> int: ...

    @property
    def empty(self) -> bool:
        """Whether there is nothing to send. The end of an output is worth sending, and has no tokens."""

    def summarizer(self) -> Summarizer:
        """A new one for updates of this kind. The relay asks for it once there are more than a worker can take in."""


class Summary(Protocol):
    """What is most worth knowing of many workers' updates. It must pickle, and may be lost or late."""

    @property
    def token_count(self) -> int:
        """How much of a worker's allowance of tokens it uses."""


class Summarizer(Protocol):
    """Runs in the relay, in bounded memory."""

    def read(self, source: int, updates: Any) -> None:
        """Take note of a worker's `drain`. Some may be left out."""

    def summarize(self, max_tokens: int) -> Summary:
        """What all workers should be told next, given that they were told the earlier summaries."""


class OutputCache(Protocol):
    """A drafter's store of outputs, which earlier runs and other workers can add to."""

    def add(self, tokens: Ints) -> None:
        """Cache a whole finished output, such as one of an earlier run. It is not published."""

    def start_publishing(self) -> None:
        """From now on, keep this drafter's own outputs until they are drained."""

    def drain(self) -> CacheUpdates:
        """The tokens that this drafter's sequences gained since the last call, and which of them ended."""

    def snapshot(self, max_tokens: int) -> CacheUpdates:
        """The newest cached tokens, from every source and at most `max_tokens`, for a new worker to ingest."""

    def ingest(self, source: int, updates: Any, *, gap: bool = False) -> None:
        """Cache another worker's `drain` or `snapshot`. `gap`: earlier updates from that worker were dropped."""

    def ingest_summary(self, summary: Any) -> None:
        """Learn from what a `Summarizer` has made of all workers' updates."""


class Drafter(Protocol):
    """Hears of each sequence's start, new tokens and end, and guesses what follows.

    A sequence is known by its `seq_id`, a number below the engine's `max_sequences` that is reused after `finish`.
    """

    wants_hidden: bool = False

    @property
    def output_cache(self) -> OutputCache | None:
        """For a drafter that drafts from other outputs."""
        return None

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        """A sequence begins. `params` are its sampling parameters, for a drafter that samples as the target does."""

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: Tensor | None) -> None:
        """Sequence `seq_ids[i]` gained `tokens[starts[i]:starts[i + 1]]`, at least one.

        If `wants_hidden`, `hidden[i]` is the target's final, normed state from which the last of them was drawn.
        """

    def finish(self, seq_id: int) -> None:
        """A sequence ended, and all its tokens have been told."""

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        """Guess at most `limits[i]` tokens for `seq_ids[i]`, which has at least one output token.

        Tokens with a probability under `min_prob` will not be used, so need not be looked for.
        """
