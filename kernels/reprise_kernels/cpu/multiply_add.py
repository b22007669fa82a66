"""Each processor's best way to add products of 16-bit integers to 16 sums of 32 bits.

Left to itself, LLVM regroups the additions until the sums no longer fit in the registers, and for Intel's processors it
takes `vpdpwssd` apart again. So the x86 instructions are written out, and the portable form is pinned in its place.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from reprise_kernels.cpu.simd import LANES, call, read, repeat, shuffle, wide

_WORD = ir.IntType(32)
_WORDS, _FLOATS = wide(_WORD), wide(ir.FloatType())

llvm.initialize_native_asmparser()


def _join(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        pairs = zip(parts[0::2], parts[1::2], strict=True)
        parts = [shuffle(builder, low, high, list(range(2 * low.type.count))) for low, high in pairs]
    return parts[0]


def _split(builder: Any, vector: Any, lanes: int) -> list[Any]:
    return [shuffle(builder, vector, vector, list(range(first, first + lanes))) for first in range(0, LANES, lanes)]


class PairsOnX86(NamedTuple):
    """A lane takes two values of k at once."""

    lanes: int  # of a register
    fused: str | None  # the mnemonic of VNNI's instruction, if there is one
    k_at_once: int = 2

    def weights(self, builder: Any, line: Any, k: int) -> Any:
        return builder.bitcast(line, _WORDS)

    def factor(self, builder: Any, x: Any) -> Any:
        return _split(builder, repeat(builder, read(builder, x, _WORD)), self.lanes)[0]

    def add(self, builder: Any, sums: Any, weights: Any, factor: Any) -> Any:
        kind, register = wide(_WORD, self.lanes), "v" if self.lanes == LANES else "x"
        added = []
        for own in zip(_split(builder, sums, self.lanes), _split(builder, weights, self.lanes), strict=True):
            if self.fused:
                text, constraints, result = f"{self.fused} $3, $2, $0", "=r,0,r,r", kind
            else:
                text, constraints = "vpmaddwd $4, $3, $1; vpaddd $1, $0, $0", "=r,=&r,0,r,r"
                result = ir.LiteralStructType([kind, kind])
            signature = ir.FunctionType(result, [kind] * 3)
            value = builder.asm(signature, text, constraints.replace("r", register), [*own, factor], side_effect=True)
            added.append(value if self.fused else builder.extract_value(value, 0))
        return _join(builder, added)


class Widening(NamedTuple):
    """One value of k at a time, in plain vector arithmetic. On NEON that is `smlal`."""

    k_at_once: int = 1

    def weights(self, builder: Any, line: Any, k: int) -> Any:
        return builder.sext(shuffle(builder, line, line, list(range(k % 2, 2 * LANES, 2))), _WORDS)

    def factor(self, builder: Any, x: Any) -> Any:
        return builder.sext(repeat(builder, builder.load(x)), _WORDS)

    def add(self, builder: Any, sums: Any, weights: Any, factor: Any) -> Any:
        added = builder.bitcast(builder.add(sums, builder.mul(weights, factor)), _FLOATS)
        return builder.bitcast(call(builder, f"llvm.arithmetic.fence.v{LANES}f32", _FLOATS, added), _WORDS)


def multiply_add_for(features: str) -> PairsOnX86 | Widening:
    has = set(features.split(","))
    if "+avx2" not in has:
        return Widening()
    if "+avx512bw" in has:
        return PairsOnX86(LANES, "vpdpwssd" if "+avx512vnni" in has else None)
    return PairsOnX86(LANES // 2, "{vex} vpdpwssd" if "+avxvnni" in has else None)
