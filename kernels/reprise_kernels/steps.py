"""Plain steps and sampling settings, for the start-up probe, tests and benchmarks, and as the engine's defaults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from reprise_kernels.interface import NO_STATE_SLOTS, SamplingMetadata, StateSlots, Step


class Piece(NamedTuple):
    """One sequence's part of a step."""

    tokens: Sequence[int]
    blocks: Sequence[int] = (0,)
    cached: int = 0
    parents: Sequence[int] | None = None  # within the piece; None is a chain
    state: int = 0  # the slot of its recurrent state, which it advances in place
    drafted: int = 0  # so many of its last tokens leave that state as it is


def plain_sampling(rows: int, **given: Any) -> SamplingMetadata:
    """Greedy sampling, but for the fields that are given. A single number stands for every row."""
    sampling = SamplingMetadata(
        seeds=np.zeros(rows, np.int64),
        indices=np.zeros(rows, np.int32),
        temperature=np.zeros(rows, np.float32),
        top_k=np.zeros(rows, np.int32),
        top_p=np.ones(rows, np.float32),
        min_p=np.zeros(rows, np.float32),
        logprobs=np.full(rows, -1, np.int32),
        edit_starts=np.zeros(rows + 1, np.int32),
        edit_tokens=np.zeros(0, np.int32),
        edit_values=np.zeros((0, 3), np.float32),
        mask_rows=np.full(rows, -1, np.int32),
        masks=np.zeros((0, 0), np.int32),
    )
    arrays: dict[str, Any] = {
        name: np.array(value if np.ndim(value) else [value] * rows, getattr(sampling, name).dtype)
        for name, value in given.items()
    }
    return sampling._replace(**arrays)


def _state_slots(pieces: Sequence[Piece]) -> StateSlots:
    writes: list[int] = []
    for piece in pieces:
        known = len(piece.tokens) - piece.drafted
        writes += [-1] * (known - 1) + [piece.state] + [-1] * piece.drafted
    reads = [piece.state if piece.cached else -1 for piece in pieces]
    return NO_STATE_SLOTS._replace(reads=np.array(reads, np.int32), writes=np.array(writes, np.int32))


def plain_step(
    pieces: Sequence[Piece],
    outputs: Sequence[int] | None = None,
    copies: Sequence[tuple[int, int]] = (),
    groups: int = 1,
    **sampling: Any,
) -> Step:
    """A step of these pieces that samples from the given rows, or from all.

    With several KV groups, group `g` has the cache's block `b * groups + g` for a piece's block `b`. The copies are
    between slots of the first group.
    """
    positions: list[int] = []
    parents: list[int] = []
    blocks = np.zeros((len(pieces), max(len(piece.blocks) for piece in pieces)), np.int32)
    for piece, table in zip(pieces, blocks, strict=True):
        table[: len(piece.blocks)] = piece.blocks
        first = len(parents)
        for parent in range(-1, len(piece.tokens) - 1) if piece.parents is None else piece.parents:
            parents.append(-1 if parent < 0 else first + parent)
            positions.append(piece.cached if parent < 0 else positions[first + parent] + 1)
    rows = np.array(range(len(parents)) if outputs is None else outputs, np.int32)
    return Step(
        tokens=np.array([token for piece in pieces for token in piece.tokens], np.int32),
        positions=np.array(positions, np.int32),
        parents=np.array(parents, np.int32),
        starts=np.cumsum([0, *(len(piece.tokens) for piece in pieces)], dtype=np.int32),
        cached=np.array([piece.cached for piece in pieces], np.int32),
        blocks=blocks[:, None] * groups + np.arange(groups, dtype=np.int32)[:, None],
        outputs=rows,
        copies=np.array([(0, *copy) for copy in copies], np.int32).reshape(-1, 3),
        sampling=plain_sampling(len(rows), **sampling),
        states=_state_slots(pieces),
    )
