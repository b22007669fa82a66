"""A model's matrices, whichever way each is stored: packing them, and recording their products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from reprise_kernels.cpu.program import Program
from reprise_kernels.cpu.simd import LANES
from reprise_kernels.cpu.storage import Activations, Arena, round_up
from reprise_kernels.cpu.units import UNIT_COLUMNS, Product, describe
from reprise_kernels.interface import Activation, ClampedGate
from reprise_kernels.overwriting import completed, is_kept, parts_by_run
from reprise_kernels.quantized import Quantized, Weight, as_stored, runs, stored_alike


class Packed(Protocol):
    """Weights of one storage, as panels of 16 outputs."""

    kernel: Any  # of its `Product`
    units: int  # across it
    nbytes: int

    def fill(self, parts: Sequence[Any], panels: slice) -> None:
        """Write host weights, stacked along N, into these panels."""

    def unpack(self) -> Weight:
        """A copy of its weights on the host, with the rows that pad them."""

    def fields(self) -> dict[str, Any]:
        """Its own, of a `Product`."""

    def scratch_floats(self, op: Product) -> int: ...

    def record_embed(self, program: Program, scale: float, out: Activations) -> None: ...


class Run(NamedTuple):
    """Those of a matrix's outputs that are stored alike."""

    packed: Packed
    bias: np.ndarray | None = None  # in the order of the panels
    first_output: int = 0

    def product(self, x: Activations, activation: Activation | ClampedGate | None, out: Activations) -> Product:
        op = describe(x, activation, out, across=self.packed.units, **self.packed.fields())
        op = op._replace(out=out.data[:, self.first_output :])
        return op if self.bias is None else op._replace(biased=True, bias=self.bias)


class Packer:
    def __init__(self, *, exact: bool) -> None:
        self._arena, self._exact = Arena(), exact

    def stored(self, weight: Weight) -> Weight:
        """As these numerics keep it."""
        return as_stored(weight, exact=self._exact)

    def allocate(self, like: Weight, outputs: int) -> Packed:
        """Zeros, for whole units. To import a storage's kernels compiles them, so only those in use are."""
        panels = round_up(outputs, UNIT_COLUMNS) // LANES
        if isinstance(like, Quantized):
            from reprise_kernels.cpu.codes import PackedCodes

            return PackedCodes(self._arena, like, panels)
        from reprise_kernels.cpu.matmul import PackedHalves

        return PackedHalves(self._arena, like, panels)

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None) -> list[Run]:
        matrix, first = [], 0
        for run in runs([self.stored(part) for part in parts]):
            outputs = sum(map(len, run))
            packed = self.allocate(run[0], outputs)
            packed.fill(run, slice(None))
            own_bias = None if bias is None else np.pad(bias.numpy()[first : first + outputs], (0, UNIT_COLUMNS))
            matrix.append(Run(packed, own_bias, first))
            first += outputs
        return matrix

    def gated_matrix(self, gate: Weight, up: Weight) -> list[Run]:
        gate, up = self.stored(gate), self.stored(up)
        if not stored_alike(gate, up):
            raise ValueError("A gate and its partner must be stored alike.")
        packed = self.allocate(gate, 2 * round_up(len(gate), LANES))
        self.fill_gated(packed, gate, up)
        return [Run(packed)]

    def fill_gated(self, packed: Packed, gate: Weight, up: Weight, first_panel: int = 0) -> None:
        """The panels of the two alternate."""
        self.fill(packed, gate, slice(first_panel, None, 2))
        self.fill(packed, up, slice(first_panel + 1, None, 2))

    def fill(self, packed: Packed, weight: Weight, panels: slice) -> None:
        """Write a weight that has these panels to itself, unless it is to be kept."""
        if not is_kept(weight):
            packed.fill([self.stored(weight)], panels)

    def overwrite_matrix(self, matrix: list[Run], parts: Sequence[Weight], bias: Tensor | None) -> None:
        for run, own in zip(matrix, parts_by_run(parts, [run.first_output for run in matrix]), strict=True):
            if not all(map(is_kept, own)):
                run.packed.fill(completed(own, self.stored, run.packed.unpack), slice(None))
            if run.bias is not None and bias is not None:
                outputs = sum(map(len, own))
                run.bias[:outputs] = bias.numpy()[run.first_output : run.first_output + outputs]


def record_product(
    program: Program, x: Activations, matrix: list[Run], activation: Activation | None, out: Activations
) -> None:
    """A run writes whole units, and so past its last output. The next run then overwrites that."""
    for run in matrix:
        op = run.product(x, activation, out)
        program.add(run.packed.kernel, op, op.rows, op.grain, op.across, run.packed.scratch_floats(op))
