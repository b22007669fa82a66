"""Which tile, how many stages and how many parts of k a matmul takes. Only the parts can change a bit."""

from __future__ import annotations

from typing import NamedTuple

from reprise_kernels.gpu.device import Chip, Gpu
from reprise_kernels.gpu.quantized_storage import BITS
from reprise_kernels.gpu.storage import DEPTH, Buffer, Matrix, Quantization

WIDE = 12_288  # from this many outputs on, tiles of 128 outputs fill a GPU even for one row
MOST_STAGES = 9
BUSY = 0.7  # the share of the processors that a tile must have programs for
MOST_PARTS = 4  # of a split k
SHORTEST_PART = 512
SPLIT_OUTPUTS = 16_384  # the most that a weight's parts have in all: a tile of 128 for each processor


class Tile(NamedTuple):
    """The outputs that one program owns, its warps, and how many stretches of k it loads ahead."""

    height: int
    width: int
    warps: int
    stages: int = 0
    spread: bool = False  # each part of a split k has a program of its own


_LARGEST = Tile(128, 256, 8)
FOLDING = Tile(128, 128, 8)  # the largest with registers for a part's sum and the total of the parts
# Outputs are the first dimension of a quantised product's instructions, so on sm_90 all of these compile to wgmma.
_QUANTIZED_TILES = [Tile(16, 64, 4), Tile(32, 64, 4), Tile(64, 64, 4), Tile(64, 128, 8)]


def count_programs(tile: Tile, rows: int, outputs: int, parts: int = 1) -> int:
    return -(-rows // tile.height) * -(-outputs // tile.width) * (parts if tile.spread else 1)


def takes_integers(matrix: Matrix) -> bool:
    """Whether its product is that of `exact-1`."""
    return matrix.quantization is not None and matrix.quantization.kind != "fp8"


def stretches_in_a_stage(stored: Quantization, tile: Tile) -> int:
    """The shortest tile is bound by latency, so it takes two. With smaller groups that compiles too slowly."""
    return 2 if (tile.height, stored.group) == (_QUANTIZED_TILES[0].height, DEPTH) else 1


def parts_of_k(gpu: Gpu, matrix: Matrix) -> int:
    """They set the order of the sum, so they follow from the weight's shape and never from the rows."""
    depth, parts = matrix.panels.shape[1], MOST_PARTS if gpu.variants.split_k and not matrix.quantization else 1
    while parts > 1 and (
        depth % (parts * DEPTH) or depth < parts * SHORTEST_PART or parts * matrix.outputs > SPLIT_OUTPUTS
    ):
        parts //= 2
    return parts


def _candidates(gpu: Gpu, outputs: int) -> list[Tile]:
    """The tiles that may serve one weight, smallest first. They all compile to one kind of instruction."""
    if outputs >= WIDE:
        warps, shapes = 8, [(16, 128), (64, 128), (128, 128)]
    else:
        warps, shapes = 4, [(16, 32), (64, 32), (64, 64), (64, 128), (128, 128)]
    tiles = [Tile(height, width, warps) for height, width in shapes if height >= 64 or not gpu.chip.tall_instructions]
    if gpu.chip.shared_bytes >= 150_000 and (outputs >= WIDE or gpu.variants.wide_tiles):
        tiles.append(_LARGEST)
    return tiles


def quantized_tiles(stored: Quantization) -> list[Tile]:
    """Smallest first. With several groups in a stretch, the largest would run out of registers."""
    return [*_QUANTIZED_TILES, FOLDING] if stored.group == DEPTH else _QUANTIZED_TILES


def stages_for(chip: Chip, tile: Tile, programs: int, input_bytes: int, matrix: Matrix) -> int:
    """Loads run as far ahead as shared memory allows: all of it, or half where two programs share a processor."""
    stage = DEPTH * tile.height * input_bytes
    if stored := matrix.quantization:
        stage += DEPTH * tile.width * BITS[stored.kind] // 8
        stage += DEPTH // stored.group * 4 * (tile.height + 2 * tile.width)  # a word for each scale and zero
        stage *= stretches_in_a_stage(stored, tile)
    else:
        stage += DEPTH * tile.width * 2
    room = chip.shared_bytes - (input_bytes - 2) * DEPTH * tile.height  # float32 rows are converted in there too
    in_registers = not chip.tall_instructions  # the stage in use, which then needs no buffer
    whole, half = room // stage + in_registers, room // 2 // stage + in_registers
    return min(half if programs > chip.processors and half >= 3 else whole, MOST_STAGES)


def choose_tile(gpu: Gpu, rows: int, x: Buffer, matrix: Matrix) -> Tile:
    """The largest tile that still keeps most processors busy. A split k is spread unless folding it does so."""
    chip, outputs, parts = gpu.chip, matrix.outputs, parts_of_k(gpu, matrix)
    input_bytes = 2 if takes_integers(matrix) else x.values.itemsize
    if parts > 1 and count_programs(FOLDING, rows, outputs) >= BUSY * chip.processors:
        # Two such programs cannot share a processor's registers.
        return FOLDING._replace(stages=stages_for(chip, FOLDING, 1, input_bytes, matrix))
    tiles = quantized_tiles(matrix.quantization) if matrix.quantization else _candidates(gpu, outputs)
    chosen, *larger = (tile._replace(spread=parts > 1) for tile in tiles)
    tallest = max(rows, chosen.height)
    for tile in larger:
        if tile.height <= tallest and count_programs(tile, rows, outputs, parts) >= BUSY * chip.processors:
            chosen = tile
    return chosen._replace(
        stages=stages_for(chip, chosen, count_programs(chosen, rows, outputs, parts), input_bytes, matrix)
    )
