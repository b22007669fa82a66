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
        "level": [-0.81, -0.89, -0.18, 0.43, 0.96, 1.05],
        "occurrences": [-2.06, -0.32, -0.17, 0.42, 0.75, 1.94],
        "variety": [1.28, 0.4, -0.32, -0.8],
        "levels_above": [0.65, 0.12, -0.22],
    },
    "twin": {"rate": [0.31, 0.4, 3.17, 5.98], "length": [0.5, 0.92, 2.35, 2.9, 3.2]},
    "own": {
        "length": [-2.82, -1.36, -1.18, -0.24, -0.32, 0.22, 1.48, 2.39, 4.38],
        "place": [-0.1, 0.39, -0.04, -0.23, 0.42, 1.18, 0.25, 0.68],
        "matches": [1.27, 0.63, 0.65],
        "outmatched": [0.87, 0.4, 0.79, 0.49],
    },
    "common": {"levels": [1.39, 0.22, -0.34, -0.01]},
}
SHAPES = {kind: tuple(map(len, axes.values())) for kind, axes in FACTORS.items()}
FIRST_CELL = dict(zip(SHAPES, itertools.accumulate(map(math.prod, SHAPES.values()), initial=0), strict=False))
WEIGHTS: Floats = np.exp(
    np.concatenate([np.ravel(reduce(np.add.outer, map(np.array, axes.values()))) for axes in FACTORS.values()])
).astype(np.float32)
