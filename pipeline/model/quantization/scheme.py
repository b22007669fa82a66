"""What a matrix's codes mean, whatever the format that stores them, and the memory that they take on a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.errors import UsageError

if TYPE_CHECKING:
    from reprise_kernels.quantized import Kind

WHOLE = 0  # as a block's height or width: all of the matrix's
_DEVICE_GROUPS = (64, 32, 16)  # `quantized.GROUPS`, whose module imports torch
INTEGERS: dict[int, Kind] = {4: "int4", 8: "int8"}  # by their bits


@dataclass(frozen=True)
class Scheme:
    kind: Kind
    height: int  # of the block of weights that share a scale
    width: int
    zeros: bool = False  # a block has a zero point too
    ordered: bool = False  # act-order: `g_idx` gives each column's block

    def __post_init__(self) -> None:
        if self.width % _DEVICE_GROUPS[-1]:
            raise UsageError(f"groups of {self.width} weights are not implemented; multiples of 16 are.")

    @property
    def bits(self) -> int:
        return 8 if self.kind in ("int8", "fp8") else 4

    @property
    def group(self) -> int:
        """On a device: the longest that lies within a block. 8 bits less a zero point need shorter sums."""
        longest = 32 if self.kind == "int8" and self.zeros else 64
        return next(group for group in _DEVICE_GROUPS if group <= longest and self.width % group == 0)

    def blocks(self, rows: int, columns: int) -> tuple[int, int]:
        """Down and across. The last of each may be short."""
        return -(-rows // (self.height or rows)), -(-columns // (self.width or columns))

    def words(self, codes: int) -> int:
        """The int32s that hold so many."""
        return -(-codes * self.bits // 32)

    def device_bytes(self, rows: int, columns: int, scale_bytes: int) -> int:
        groups = -(-columns // self.group)
        return rows * (columns * self.bits // 8 + groups * (scale_bytes + self.zeros))


ROUNDED = Scheme("int8", 1, 64)  # what exact-1 makes of a weight that is not stored as integers, with float32 scales


def integer_kind(field: str, bits: Any) -> Kind:
    if type(bits) is not int or bits not in INTEGERS:
        raise UsageError(f"{field}={bits!r} is not implemented; 4 and 8 are.")
    return INTEGERS[bits]


def group_width(size: Any) -> int:
    """From a `group_size`, in which -1 is the whole row."""
    if type(size) is not int or (size < 1 and size != -1):
        raise UsageError(f"group_size must be a positive integer or -1, not {size!r}.")
    return WHOLE if size == -1 else size


def block_size(field: str, size: Any) -> tuple[int, int]:
    if not isinstance(size, list) or len(size) != 2 or any(type(side) is not int or side < 1 for side in size):
        raise UsageError(f"{field} must be two positive integers, not {size!r}.")
    return size[0], size[1]
