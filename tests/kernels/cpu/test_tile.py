"""The tiles of processors that may not be at hand: their bits when run here, and their code when compiled for there."""

import re

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
import torch
from numba import types

from reprise_kernels.cpu import halves
from reprise_kernels.cpu.simd import data_of
from reprise_kernels.cpu.storage import Arena, pack
from reprise_kernels.cpu.tile import panel_product, shape_for

FEATURES = {"avx512": "+avx2,+avx512bw,+avx512f,+avx512vl,+f16c,+fma", "avx2": "+avx2,+f16c,+fma", "neon": "+neon"}
DEPTH = 48


def tile_function(features, monkeypatch):
    multiply, long = panel_product(halves.read_bfloat16, shape_for(features)), types.int64
    floats, shorts = types.CPointer(types.float32), types.CPointer(types.uint16)
    monkeypatch.setattr(halves, "host_features", lambda: features)

    @numba.njit(types.void(long, floats, long, floats, long, shorts, long, long), no_cpython_wrapper=True)
    def tile(rows, out, stride, x, strips, panel, plane, pace):
        multiply(rows, out, stride, x, strips, panel, plane, panel, pace)

    return tile


@numba.njit
def run(tile, rows, out, x, planes, pace):
    tile(rows, data_of(out), out.shape[1], data_of(x), DEPTH // 16, data_of(planes), planes.shape[1], pace)


@pytest.fixture(scope="module")
def tiles():
    with pytest.MonkeyPatch.context() as patch:
        return {name: tile_function(features, patch) for name, features in FEATURES.items()}


@pytest.mark.parametrize("pace", [0, 1])
@pytest.mark.parametrize("name", FEATURES)
def test_every_height_gives_one_chain_of_fused_multiply_adds(tiles, name, pace):
    random, (height, count, _) = np.random.default_rng(0), shape_for(FEATURES[name])
    weights = torch.from_numpy(random.normal(size=(16 * count, DEPTH))).bfloat16()
    panels = Arena().panels(count, DEPTH)
    pack([weights], panels)
    for rows in range(1, height + 1):
        x, out = random.normal(size=(rows, DEPTH)).astype("f4"), np.zeros((rows, 16 * count), "f4")
        strips = x.reshape(rows, -1, 16).transpose(1, 0, 2).ravel()
        run(tiles[name], rows, out, strips, panels.reshape(len(panels), -1), pace)
        expected = np.zeros_like(out)
        for k in range(DEPTH):  # a float64 holds each product exactly
            expected = (np.outer(x[:, k], weights[:, k].double().numpy()) + expected).astype("f4")
        assert np.array_equal(out, expected)


@pytest.mark.parametrize(
    ("name", "triple", "processor", "fma", "count", "spill"),
    [
        ("avx2", "x86_64-linux-gnu", "haswell", r"vfmadd\w+\s.*%ymm", 12, r"%ymm.*\(%rsp\)|\(%rsp\).*%ymm"),
        ("avx512", "x86_64-linux-gnu", "icelake-server", r"vfmadd\w+\s.*%zmm", 24, r"%zmm.*\(%rsp\)|\(%rsp\).*%zmm"),
        ("neon", "aarch64-linux-gnu", "neoverse-n1", r"fmla\s+v\d+\.4s", 24, r"\bq\d+, \[sp"),
    ],
)
def test_every_height_keeps_its_sums_in_the_widest_registers(tiles, name, triple, processor, fma, count, spill):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(processor, opt=3)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    code = tiles[name].inspect_llvm(tiles[name].signatures[0])
    module = llvm.parse_assembly(code)
    module.triple, module.data_layout = triple, str(machine.target_data)
    blocks = re.split(r"^\.LBB\w+:", machine.emit_assembly(module), flags=re.MULTILINE)
    largest = max(blocks, key=lambda block: len(re.findall(fma, block)))
    assert len(re.findall(fma, largest)) == 16 * count
    loops = [re.split(r"\tj\w+\t|\tb\.\w+\t", block)[0] for block in blocks]
    spills = max(len(re.findall(spill, loop)) for loop in loops if len(re.findall(fma, loop)) >= 16)
    assert not spills, "twenty spills in a strip cost a seventh of the speed"
