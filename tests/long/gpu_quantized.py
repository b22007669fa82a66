"""Quantised weights on a GPU at length: machine code for real shapes and other GPUs, and the GPU check's jobs."""

import pytest
import torch

from benchmarks.gpu.exact import check_exact
from benchmarks.gpu.random_quantized import STORAGES, random_quantized
from benchmarks.gpu.shapes import EXACT_JOBS, LLAMA_8B
from reprise_kernels.gpu import invariance, tiling
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.interface import Rows
from tests.kernels.gpu.test_exact_ptx import HYBRID, LIMITS, check_exact_code, check_packed_product, exact_launches
from tests.kernels.gpu.test_gpu_check import SIZES, SMALL
from tests.long.family_shapes import shortened
from tests.support.compiler import A100, B200, H100, L4, RTX_5090, NotingGpu
from tests.support.interpreter import InterpretedGpu


@pytest.fixture
def nothing_runs(monkeypatch):
    for proof in ("prove_matmul", "prove_experts"):
        monkeypatch.setattr(invariance, proof, lambda *_: None)


@pytest.fixture
def few_stages(monkeypatch):
    """They change no arithmetic, and compile in a third of the time."""
    monkeypatch.setattr(tiling, "MOST_STAGES", 3)


@pytest.mark.parametrize("chip", [B200, RTX_5090], ids=lambda chip: f"sm_{chip.architecture}")
def test_exact_1_is_ieee_on_other_gpus(nothing_runs, few_stages, chip):
    gpu = NotingGpu(chip)
    check_exact_code(gpu, exact_launches(gpu, HYBRID, "int8", [(256, 256)]))


@pytest.mark.parametrize(
    ("chip", "name", "storage"),
    [(H100, "gpt-oss-20b", "MXFP4"), (A100, "gemma4-26b-a4b", "GPTQ in act-order"), (L4, None, "int8")],
    ids=["gpt-oss", "gemma4", "llama"],
)
def test_exact_1_is_ieee_at_real_shapes(nothing_runs, few_stages, chip, name, storage):
    gpu, config = NotingGpu(chip), shortened(name) if name else LLAMA_8B | {"num_hidden_layers": 2}
    config |= {key: 8 for key in ("num_experts", "num_local_experts") if key in config}
    check_exact_code(gpu, exact_launches(gpu, config, storage, [(16, 16)]))


@pytest.mark.parametrize("chip", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("storage", [name for name in STORAGES if name != "int4"])
def test_each_storages_tiles_fit_and_widen_in_registers(nothing_runs, chip, storage):
    gpu, exact = NotingGpu(chip), storage != "FP8"
    kernels = GpuKernels(gpu, "bfloat16", LIMITS, exact=exact)
    matrix = kernels.matrix([random_quantized(STORAGES[storage], 0, (4096, 4096), torch.device("meta"))])
    x, out = (kernels.buffer(Rows.TOKENS, 4096) for _ in range(2))
    for rows in (16, 64, 128, 256, 8192) if storage == "FP8" else (16, 8192):
        kernels._launch(lambda: kernels.linear(x, matrix, out), (rows, 0))
    if exact:
        check_exact_code(gpu, gpu.launches)
        return
    for launch in gpu.launches:
        compiled = gpu.compile(launch)
        check_packed_product(compiled, launch.settings)
        assert compiled.shared_bytes <= chip.shared_bytes
        assert {used.startswith("wgmma") for used in compiled.tensor_instructions} == {chip == H100}


class IgnoresTheOrder(InterpretedGpu):
    """It is wrong only for weights in act-order, which no probe has."""

    def _interpret(self, kernel, programs, named):
        if kernel.fn.__name__ == "round_kernel":
            named = named | {"order": None}
        super()._interpret(kernel, programs, named)


def small_jobs(*storages):
    sizes = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "num_hidden_layers": 1}
    own_sizes = [
        {},
        {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
        {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    ]
    jobs = zip(EXACT_JOBS, own_sizes, storages, strict=False)
    return SMALL._replace(exact_jobs=[(name, config | sizes | own, kinds) for (name, config, _), own, kinds in jobs])


def test_the_gpu_checks_exact_stage_passes_on_each_kind_of_model(capsys):
    assert check_exact(InterpretedGpu(architecture=80), small_jobs(["NVFP4", "FP8"], ["MXFP4"], [None])) == []
    assert capsys.readouterr().out.count("| equal |") == 4


def test_the_gpu_checks_exact_stage_fails_a_gpu_that_passes_the_probes():
    failures = check_exact(IgnoresTheOrder(), small_jobs(["GPTQ in act-order"]))
    assert failures == ["Dense with GPTQ in act-order weights has not the CPU's bits"]
