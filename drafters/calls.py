"""Checks on a drafter's arguments. Compiled code checks no bounds, so nothing reaches it without these."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from drafters.protocol import Ints

MAX_LIMIT = 1024  # drafted tokens for one sequence in one call


def as_ints(name: str, values: ArrayLike) -> Ints:
    """The one array type that the compiled code is built for. Negative values are left for the caller to refuse."""
    array = np.asarray(values)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise ValueError(f"{name} must be a flat list of integers, not {array.dtype} of shape {array.shape}.")
    if array.dtype == np.int32 and array.flags.carray:
        return array
    ints = array.astype(np.int32)
    if (ints != array).any():
        raise ValueError(f"{name} must fit in 32 bits, and {array[ints != array][0]} does not.")
    return ints


def as_tokens(name: str, values: ArrayLike) -> Ints:
    tokens = as_ints(name, values)
    if tokens.size and tokens.min() < 0:
        raise ValueError(f"{name} must be token ids from 0, not {tokens.min()}.")
    return tokens


def as_limits(limits: ArrayLike, sequences: int, min_prob: float) -> tuple[Ints, int]:
    """The limits of a call to `propose`, and the greatest of them."""
    ints = as_ints("limits", limits)
    if len(ints) != sequences:
        raise ValueError(f"There are {len(ints)} limits for {sequences} sequences. Give one for each.")
    width = int(ints.view(np.uint32).max(initial=0))  # as unsigned, a negative limit is too large as well
    if width > MAX_LIMIT:
        raise ValueError(f"limits must be from 0 to {MAX_LIMIT}, not from {ints.min()} to {ints.max()}.")
    if not min_prob >= 0:
        raise ValueError(f"min_prob must be 0 or more, not {min_prob}.")
    return ints, width
