"""The golden bits as other processors compute them. Each test compiles every kernel anew."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.cpu.test_golden import GOLDEN
from tests.support.families import FAMILIES, save_family

WITH_WIDE_TILES = """
import runpy
from reprise_kernels.cpu import simd
simd.host_features = lambda: "+avx512bw"
from reprise_kernels.cpu import tile
assert (tile.HEIGHT, tile.PANELS) == (12, 2)
runpy.run_module("tests.support.golden", run_name="__main__")
"""


@pytest.fixture
def hashes_from(tmp_path, pytestconfig):
    for name in FAMILIES:
        save_family(tmp_path / "models" / name, name)

    def run(*arguments, **variables):
        environment = os.environ | variables | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, *arguments, tmp_path / "models"]
        return json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment))

    return run


def test_the_wide_tiles_give_the_golden_bits(hashes_from):
    """AVX-512's tiles run on any processor, since LLVM splits the vectors."""
    assert hashes_from("-c", WITH_WIDE_TILES) == GOLDEN


def test_a_generic_cpu_gives_the_golden_bits(hashes_from):
    """No AVX, no fused multiply-add and no half conversion, in numba, torch or numpy."""
    plain = {"NUMBA_CPU_NAME": "generic", "ATEN_CPU_CAPABILITY": "default", "NPY_DISABLE_CPU_FEATURES": "X86_V3"}
    assert hashes_from("-m", "tests.support.golden", **plain) == GOLDEN
