"""Rival ways to do the same work, between which only a GPU can decide. `make gpu-check` times each both ways."""

from __future__ import annotations

from typing import NamedTuple

_MOVE_BITS = ("split_k", "short_attention")


class Variants(NamedTuple):
    """Jobs run the defaults. The check takes the fields in order, so those that are likeliest to fault come last."""

    skip_merges: bool = True  # a decoding step whose attention splits no task launches no merge
    wide_tiles: bool = True  # narrow weights, too, have tiles of 128 x 256 when there are enough rows
    split_k: bool = False  # a narrow weight's k is summed in parts, so that few rows fill the GPU with large tiles
    short_attention: bool = False  # decoding steps attend in tiles of 16 lanes
    tma: bool = False  # from sm_90 on, the matmul loads through the tensor memory accelerator

    @property
    def numerics(self) -> str:
        """What they add to the name of the numerics."""
        return "".join(f"-{name}" for name in _MOVE_BITS if getattr(self, name))

    def flipped(self, *names: str) -> Variants:
        return self._replace(**{name: not getattr(self, name) for name in names})
