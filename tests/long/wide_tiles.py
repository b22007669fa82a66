"""The golden bits with AVX-512's tiles, on any processor: LLVM splits the vectors. It compiles every kernel anew."""

import json
import os
import subprocess
import sys

from tests.kernels.cpu.test_golden import GOLDEN
from tests.support.families import FAMILIES, save_family

PROGRAM = """
import runpy
from reprise_kernels.cpu import simd
simd.host_features = lambda: "+avx512bw"
from reprise_kernels.cpu import tile
assert (tile.HEIGHT, tile.PANELS) == (12, 2)
runpy.run_module("tests.support.golden", run_name="__main__")
"""


def test_the_wide_tiles_give_the_golden_bits(tmp_path, pytestconfig):
    for name in FAMILIES:
        save_family(tmp_path / "models" / name, name)
    command, cache = [sys.executable, "-c", PROGRAM, tmp_path / "models"], {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, env=os.environ | cache)) == GOLDEN
