"""A draft head on disk, checked and described, with no weights loaded."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.model.checkpoint import Checkpoint
from pipeline.model.heads.draft_head import DraftHead
from pipeline.model.weights import Weights


class StoredHead(NamedTuple):
    head: DraftHead
    weights: Weights
    token_ids: np.ndarray | None = None  # with a draft vocabulary, the target's id for each of its logits

    def attached_to(self, target: Checkpoint) -> Checkpoint:
        """The target, such that its decoder keeps the states that the head reads, and its KV cache has room for it."""
        return replace(target, architecture=replace(target.architecture, draft_head=self.head))
