"""Quantised weights on the host, in the one form that every device packs from, and the rounding to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

# How a code is stored. int8 and int4 are in two's complement. The integers of fp4 are twice E2M1's values.
# fp8 is E4M3, and is the one kind that has no integers.
Kind = Literal["int8", "int4", "fp4", "fp8"]

FP4_INTEGERS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # by their four bits
GROUPS = (64, 32, 16)
LARGEST_WEIGHT = 127
LARGEST_ACTIVATION = 2047
SMALLEST_SCALE = 2.0**-126  # the least normal float32. The inverse of a smaller one may be infinite.
_ELEMENTS_AT_ONCE = 1 << 18  # so that the float32 copies stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix [N, K], whose element is `(code - zero) * (scale * row_scale)`, with the second product in float32.

    A row has a scale and a zero for each `group` of codes. The last group may be short. An integer group's sum of
    products must stay below 2**24, so int8 with `zeros` has groups of at most 32.
    """

    kind: Kind
    codes: Tensor  # [N, K] int8, or for fp8 float8_e4m3fn
    group: int  # one of GROUPS
    scales: Tensor  # [N, groups] float32, float16 or bfloat16; devices keep that width
    zeros: Tensor | None = None  # [N, groups] int8, in the range of the codes; for int8 and int4 only
    row_scales: Tensor | None = None  # [N] float32
    order: Tensor | None = None  # [K] int32: the input that each column of `codes` multiplies

    def __post_init__(self) -> None:
        rows, columns = self.codes.shape
        if self.group not in GROUPS or self.scales.shape != (rows, -(-columns // self.group)):
            raise ValueError(f"Codes {self.shape} in groups of {self.group} have scales {tuple(self.scales.shape)}.")
        if self.zeros is not None and (self.kind not in ("int8", "int4") or (self.kind, self.group) == ("int8", 64)):
            raise ValueError(f"{self.kind} in groups of {self.group} cannot have zero points.")

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> Quantized:
        return replace(
            self,
            codes=self.codes.view(torch.int8)[rows].view(self.codes.dtype),
            scales=self.scales[rows],
            zeros=None if self.zeros is None else self.zeros[rows],
            row_scales=None if self.row_scales is None else self.row_scales[rows],
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def per_column(self, of_groups: Tensor) -> Tensor:
        """[N, groups] repeated to the shape of the codes."""
        return of_groups.repeat_interleave(self.group, 1)[:, : self.shape[1]]

    def values(self) -> Tensor:
        """[N, K] float32: the codes less their zeros."""
        return self.codes.float() if self.zeros is None else self.codes.float() - self.per_column(self.zeros)

    def whole_scales(self) -> Tensor:
        """[N, groups] float32."""
        return self.scales.float() if self.row_scales is None else self.scales.float() * self.row_scales[:, None]

    def dequantized(self) -> Tensor:
        """In float32, with the columns in the order of the inputs."""
        weights = self.values() * self.per_column(self.whole_scales())
        return weights if self.order is None else weights[:, self.order.argsort()]


Weight = Tensor | Quantized  # a tensor is 16-bit


def round_groups(x: Tensor, group: int, largest: int) -> tuple[Tensor, Tensor]:
    """Rows as whole numbers within ±`largest`, and a scale for each group. Both are float32.

    A group of tiny numbers has the scale 0, and one with a NaN or an infinity has NaN. The integers of both are 0.
    """
    groups = functional.pad(x.float(), (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    # Tensors on both sides: with a number on either, torch may multiply by a reciprocal.
    highest = groups.abs().amax(2)
    scales = highest / torch.full_like(highest, largest)
    scales = torch.where(scales < SMALLEST_SCALE, 0, torch.where(scales.isfinite(), scales, torch.nan))
    inverses = torch.where(scales > 0, torch.ones_like(scales) / scales, 0)
    integers = (groups * inverses[:, :, None]).round_().nan_to_num_(0)
    return integers.flatten(1)[:, : x.shape[1]], scales


def as_integers(weight: Weight) -> Quantized:
    """The weight under `exact-1`. Integers are kept, and all else is rounded to int8 in groups of 64."""
    if isinstance(weight, Quantized) and weight.kind != "fp8":
        return weight
    (rows, columns), group = weight.shape, GROUPS[0]
    codes, scales = torch.empty((rows, columns), dtype=torch.int8), torch.empty((rows, -(-columns // group)))
    height = max(_ELEMENTS_AT_ONCE // columns, 1)
    for first in range(0, rows, height):
        some = slice(first, first + height)
        part = weight[some]
        floats = part.dequantized() if isinstance(part, Quantized) else part
        codes[some], scales[some] = round_groups(floats, group, LARGEST_WEIGHT)
    return Quantized("int8", codes, group, scales)


def as_stored(weight: Weight, *, exact: bool) -> Weight:
    """The weight as a back end keeps it: under `exact-1`, or else under its 16-bit numerics."""
    if exact:
        return as_integers(weight)
    if isinstance(weight, Quantized) and (weight.kind != "fp8" or weight.order is not None):
        raise ValueError(f"This {weight.kind} weight has integers or an order, so it runs only under exact-1.")
    return weight


def stored_alike(a: Weight, b: Weight) -> bool:
    """Whether one packed matrix can hold the rows of both."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor)
    formats = [
        (one.kind, one.group, one.scales.dtype, one.zeros is None, one.row_scales is None, one.order is None)
        for one in (a, b)
    ]
    return formats[0] == formats[1] and (a.order is None or b.order is None or torch.equal(a.order, b.order))


def runs(parts: Sequence[Weight]) -> list[list[Weight]]:
    """A matrix's parts, cut where their storage changes. A checkpoint may quantise some parts and not others."""
    found = [[parts[0]]]
    for part in parts[1:]:
        if stored_alike(found[-1][0], part):
            found[-1].append(part)
        else:
            found.append([part])
    return found


def stacked(parts: Sequence[Quantized]) -> Quantized:
    """Parts that are stored alike, one under the other."""

    def joined(field: str) -> Tensor | None:
        return None if getattr(parts[0], field) is None else torch.cat([getattr(part, field) for part in parts])

    if len(parts) == 1:
        return parts[0]
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    return replace(parts[0], codes=codes, scales=scales, zeros=joined("zeros"), row_scales=joined("row_scales"))


def nibbles(kind: Kind, codes: Tensor) -> Tensor:
    """The four bits of each int4 or fp4 code, as uint8."""
    if kind == "int4":
        return codes.view(torch.uint8) & 15
    size = codes.abs().view(torch.uint8)
    index = size - (size >= 6).byte() - (size >= 8).byte() - 3 * (size == 12).byte()
    return index | ((codes < 0).byte() << 3)
