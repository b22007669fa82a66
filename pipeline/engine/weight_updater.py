"""Replaces the weights of an engine that stays loaded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pipeline.engine.engine import Engine
from pipeline.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor


class WeightUpdater:
    """Make one for each engine, right after it has loaded `checkpoint`."""

    def __init__(self, engine: Engine, checkpoint: Checkpoint) -> None:
        self._engine = engine
        self._loaded = checkpoint.fingerprint()

    def load(self, weights: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]) -> None:
        """Replace all of these tensors or none. The engine must be idle."""
        raise NotImplementedError

    def check_whole(self) -> None:
        """Raises UsageError if a `load` was cut short, and its tensors have not been loaded since."""

    def fingerprint(self) -> dict[str, Any]:
        """As `Checkpoint.fingerprint`, of the weights that the engine has now."""
        return self._loaded
