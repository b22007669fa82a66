"""MLP speculators in the layout of IBM's accelerators. Checking one imports no torch; only `MlpDrafter` does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from drafters.mlp.config import check

if TYPE_CHECKING:
    from drafters.mlp.drafter import MlpDrafter
else:

    def __getattr__(name: str) -> type:
        if name != "MlpDrafter":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from drafters.mlp.drafter import MlpDrafter

        return MlpDrafter


__all__ = ["MlpDrafter", "check"]
