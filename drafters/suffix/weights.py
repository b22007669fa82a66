"""How much each kind of voter is trusted. A kind's weights are a table: the product of one factor for each axis."""

from __future__ import annotations

import itertools
import math
from functools import reduce

import numpy as np

from drafters.protocol import Floats

# Natural logarithms.
FACTORS: dict[str, dict[str, list[float]]] = {
    "cache": {
        "level": [-1.5, -1.0, -0.7, -0.5, -0.2, 0.2, 0.6, 1.0],
        "occurrences": [-0.5, 0.0, 0.3, 0.6, 0.9, 1.0],
        "variety": [0.5, 0.3, 0.0, -0.5],
        "levels_above": [0.0, 0.0, 0.0],
    },
    "twin": {"rate": [-1.0, 0.0, 1.5, 4.0], "length": [0.0, 0.5, 1.0, 2.0, 3.0]},
    "own": {
        "length": [-2.5, -1.5, -1.0, -0.5, 0.0, 0.3, 0.6, 1.0, 2.0],
        "place": [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0],
        "matches": [0.0, -0.2, -0.5],
        "outmatched": [0.0, 0.0, 0.0, 0.0],
    },
    "common": {"levels": [0.0, -0.5, -1.0, -1.0]},
}
SHAPES = {kind: tuple(map(len, axes.values())) for kind, axes in FACTORS.items()}
FIRST_CELL = dict(zip(SHAPES, itertools.accumulate(map(math.prod, SHAPES.values()), initial=0), strict=False))
WEIGHTS: Floats = np.exp(
    np.concatenate([np.ravel(reduce(np.add.outer, map(np.array, axes.values()))) for axes in FACTORS.values()])
).astype(np.float32)
