"""What both devices need to overwrite some parts of a packed matrix, and keep the others.

A part that is to be kept is given as a tensor on torch's meta device, which has a shape and no values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

from torch import Tensor

from reprise_kernels.quantized import Weight


def is_kept(part: Weight) -> bool:
    return isinstance(part, Tensor) and part.is_meta


def parts_by_run(parts: Sequence[Weight], first_outputs: Sequence[int]) -> list[list[Weight]]:
    """A matrix's parts, cut as they were when it was packed. Its runs begin at these outputs."""
    runs: list[list[Weight]] = []
    first = 0
    for part in parts:
        if first in first_outputs:
            runs.append([])
        runs[-1].append(part)
        first += len(part)
    return runs


def completed(
    parts: Sequence[Weight],
    stored: Callable[[Weight], Weight],
    unpack: Callable[[], Weight],
    *,
    alternate: bool = False,
) -> list[Weight]:
    """The parts of one run, ready to pack: the new ones as `stored` gives them, and the kept ones read back.

    `unpack` gives the run as it is now, in which the parts' rows are stacked, or else alternate.
    """
    if not any(map(is_kept, parts)):
        return [stored(part) for part in parts]
    current, ends = unpack(), list(accumulate(map(len, parts)))
    whole = []
    for index, (part, end) in enumerate(zip(parts, ends, strict=True)):
        rows = slice(index, ends[-1], len(parts)) if alternate else slice(end - len(part), end)
        whole.append(current[rows] if is_kept(part) else stored(part))
    return whole
