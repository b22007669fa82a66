"""How much each kind of voter is trusted. A kind's weights are a table: the product of one factor for each axis."""

from __future__ import annotations

import itertools
import math
from functools import reduce

import numpy as np

from drafters.protocol import Floats

# Natural logarithms, from benchmarks/suffix_fit.py. docs/drafters.md says what they were fitted on.
FACTORS: dict[str, dict[str, list[float]]] = {
    "cache": {
        "level": [-1.2, -0.67, -0.14, 0.6, 0.99, 1.54],  # each of ORDERS
        "occurrences": [-1.94, -0.13, 0.42, 0.53, 0.75, 1.5],  # 1, 2, up to 4, 10, 40, more
        "variety": [1.69, 0.23, -0.05, -0.76],  # one successor; up to 1/3, 2/3, more of the occurrences
        "levels_above": [0.6, 0.25, 0.26],  # 0, 1, more that match too
    },
    "twin": {
        "rate": [0.11, 0.35, 1.88, 6.32],  # twins' recent hits: up to 0.6, 0.85, 0.97, more
        "length": [0.22, 0.9, 2.03, 2.46, 3.06],  # of the output: up to 2, 8, 24, 64, more
    },
    "own": {
        "length": [-2.54, -1.19, -0.82, -0.77, -0.28, 0.72, 1.2, 2.04, 3.14],  # from 1, 2, 3, 4, 5, 7, 10, 16, 32
        # up to 8, 40, 160, more back; in the output, then in the prompt
        "distance": [-0.18, 0.37, 0.17, -0.86, 0.0, 1.16, 0.3, 0.53],
        "matches": [0.93, 0.31, 0.26],  # 1, up to 3, more
        "outmatched": [0.75, -0.04, 0.47, 0.32],  # not, by an own match, by the cache, by both
    },
    "common": {
        "levels": [1.17, -0.09, -0.41, -0.13],  # 0, 1, 2, more that match
    },
}
# Of other workers' n-grams, from benchmarks/cluster/ngram_fit.py, which holds the factors above fixed.
NGRAM_FACTORS: dict[str, list[float]] = {
    "order": [-1.15, -0.34, 0.0, 1.16, 1.1],  # each of NGRAM_ORDERS
    "levels": [1.2, 0.3, 0.0, 0.11, -0.23, -0.61, 0.0],  # of the cache that match too, from 0
    "staleness": [0.56, 0.51, 0.4, 0.19, -0.88],  # its context's count has grown up to 1.5, 3, 6, 15, more times
    "probability": [  # each of PROBS
        *(-2.94, -2.34, -1.99, -1.74, -1.43, -0.99, -0.56, -0.23),
        *(0.17, 0.57, 1.28, 1.33, 1.84, 2.2, 2.61, 2.96),
    ],
    "count": [-1.29, -0.03, 0.24, 0.36, 0.37, 0.58, 0.32, 0.22],  # each of COUNTS
}
_KINDS = FACTORS | {"ngram": NGRAM_FACTORS}
SHAPES = {kind: tuple(map(len, axes.values())) for kind, axes in _KINDS.items()}
FIRST_CELL = dict(zip(SHAPES, itertools.accumulate(map(math.prod, SHAPES.values()), initial=0), strict=False))
WEIGHTS: Floats = np.exp(
    np.concatenate([np.ravel(reduce(np.add.outer, map(np.array, axes.values()))) for axes in _KINDS.values()])
).astype(np.float32)
