"""The numerics cpu-1 is these bits, on every CPU. A change that moves them needs a new name for the numerics."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.families import FAMILIES, save_family
from tests.support.golden import hashes

GOLDEN = {}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name in FAMILIES:
        save_family(folder / name, name)
    return folder


def test_this_cpu_gives_the_golden_bits(checkpoints):
    assert hashes(checkpoints) == GOLDEN


def test_a_generic_cpu_gives_the_golden_bits(checkpoints, pytestconfig):
    """No AVX, no fused multiply-add and no half conversion, in numba, torch or numpy."""
    plain = {"NUMBA_CPU_NAME": "generic", "ATEN_CPU_CAPABILITY": "default", "NPY_DISABLE_CPU_FEATURES": "X86_V3"}
    command = [sys.executable, "-m", "tests.support.golden", checkpoints]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=os.environ | plain)
    assert json.loads(printed) == GOLDEN
