"""The quantised products as other processors compute them. Each test compiles the kernels anew."""

import os
import subprocess
import sys

import pytest

from reprise_kernels.cpu.simd import host_features

AVX2 = "+avx,+avx2,+f16c,+fma"
PROCESSORS = {
    "generic": "",
    "haswell": AVX2,
    "alderlake": AVX2 + ",+avxvnni",
    "skylake-avx512": AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq",
}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_its_instructions_give_the_specified_bits(processor, tmp_path, pytestconfig):
    features = PROCESSORS[processor]
    if features and not set(features.split(",")) <= set(host_features().split(",")):
        pytest.skip(f"this machine cannot run the code of {processor}")
    variables = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels/cpu/test_quantized_matmul.py"]
    subprocess.run(command, cwd=pytestconfig.rootpath, env=os.environ | variables, check=True)
