"""The machine code of exact-1, which the interpreter cannot show: only IEEE operations, and only those written."""

import importlib
import pkgutil
import re
import subprocess
from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl

import reprise_kernels.gpu
from benchmarks.gpu.random_model import ExactModel
from benchmarks.gpu.shapes import LLAMA_8B, QWEN3_5_08B
from pipeline.model.decoder import Decoder
from reprise_kernels.gpu import invariance, tiling
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.interface import DeviceError, Limits, Rows
from tests.kernels.gpu.test_compiled import launches_by_bucket
from tests.support import ptx
from tests.support.compiler import A100, B200, H100, NotingGpu, disassemble

LIMITS = Limits(tokens=8192, outputs=1024, sequences=256, context=4096)
ONLY_16_BITS = {"attend_kernel", "merge_kernel", "add_parts_kernel"}
HYBRID = QWEN3_5_08B | {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}
HYBRID |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "hidden_size": 256}
HYBRID |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "vocab_size": 4096}
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}


@pytest.fixture(autouse=True)
def nothing_runs(monkeypatch):
    for proof in ("prove_matmul", "prove_experts", "prove_attention"):
        monkeypatch.setattr(invariance, proof, lambda *_: None)


def exact_launches(gpu, config, storage, buckets):
    """Of a decoder's pass in each bucket, and of a soft cap."""
    model, kernels = ExactModel(config, gpu.device, 4096, storage), GpuKernels(gpu, "bfloat16", LIMITS, exact=True)

    def weights(name, shape):
        return torch.ones(shape) if name.endswith("layer_scalar") else model.draw(name, shape)

    decoder = Decoder(model.architecture, weights, "bfloat16", kernels)
    decoder.allocate_cache(2**15)
    gpu.launches = []
    for bucket in buckets:
        kernels._launch(decoder._forward, bucket)
    kernels._launch(lambda: kernels.soft_cap(kernels.buffer(Rows.TOKENS, 256), 30.0), buckets[0])
    return gpu.launches


def check_exact_code(gpu, launches):
    """Compile the launches, and return the names of their kernels."""
    for launch in {(launch.name, str(launch.settings)): launch for launch in launches}.values():
        compiled, what = gpu.compile(launch), (launch.name, launch.settings)
        assert not ptx.inexact(compiled.ptx), what
        assert compiled.shared_bytes <= gpu.chip.shared_bytes, what
        if launch.name.endswith("matmul_kernel"):
            check_packed_product(compiled, what)
        else:
            assert not re.search("mma", compiled.ptx), "a tensor core's sums are exact only for small integers"
    return {launch.name for launch in launches}


def check_packed_product(compiled, what):
    assert compiled.tensor_instructions or "tcgen05.mma" in compiled.ptx, what
    assert all(re.search(r"\.f32\.b?f16\.b?f16", used) for used in compiled.tensor_instructions), what
    assert compiled.spilled_bytes <= 32, what
    assert re.search(r"cp\.async\.wait_group\s+[1-9]", compiled.ptx), "loads are in flight during the sums"
    if compiled.tensor_instructions:
        loop = next(loop for loop in ptx.loops(compiled.ptx) if "mma" in loop)
        assert not re.search(r"\b(st\.shared|stmatrix)", loop), ("weights are widened in registers", what)
        assert "ld.global" not in loop, ("scales are loaded ahead too", what)


@pytest.mark.parametrize("chip", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.long
def test_no_kernel_of_exact_1_approximates_flushes_or_fuses_unasked(monkeypatch, chip):
    monkeypatch.setattr(tiling, "MOST_STAGES", 3)  # quicker to compile; tests/long has the jobs' own
    gpu = NotingGpu(chip)
    modules = pkgutil.iter_modules(reprise_kernels.gpu.__path__, "reprise_kernels.gpu.")
    every = {
        name for module in modules for name in vars(importlib.import_module(module.name)) if name.endswith("_kernel")
    }
    assert check_exact_code(gpu, exact_launches(gpu, HYBRID, "int8", [(256, 256)])) == every - ONLY_16_BITS


def test_the_16_bit_kernels_fail_that_reading():
    gpu = NotingGpu(H100)
    launches = launches_by_bucket(gpu, LLAMA_8B)[16, 16]
    gated = next(launch for launch in launches if launch.options.get("ACTIVATION"))
    norm = next(launch for launch in launches if launch.name == "add_norm_kernel")
    faults = {fault[:2] for launch in (gated, norm) for fault in ptx.inexact(gpu.compile(launch).ptx)}
    assert {("approximate", "div.full.f32"), ("flushing", "rsqrt.approx.ftz.f32")} <= faults
    assert any(opcode.startswith("ex2.approx") for _, opcode in faults)


@triton.jit
def product_and_sum_kernel(x):
    cells = x + tl.arange(0, 1024)
    tl.store(cells, tl.load(cells) * tl.load(cells + 1024) + tl.load(cells + 2048))
    tl.store(cells + 1024, tl.load(cells + 3072) * 3.0)


@pytest.mark.parametrize("chip", [A100, H100], ids=["sm_80", "sm_90"])
def test_only_the_launchs_option_keeps_a_product_and_a_sum_apart_down_to_the_machine_code(chip):
    gpu = NotingGpu(chip)
    gpu.launch(product_and_sum_kernel, (1,), torch.empty(4096, device="meta"), num_warps=4)
    [launch] = gpu.launches
    ours = gpu.compile(launch)
    assert not ptx.inexact(ours.ptx)
    assert "FMUL" in disassemble(ours.cubin)
    assert not re.search(r"\bFFMA", disassemble(ours.cubin))
    default = gpu.compile(launch._replace(options=launch.options | {"enable_fp_fusion": True}))
    assert {fault for fault, _, _ in ptx.inexact(default.ptx)} == {"fused unasked", "free to be fused"}
    assert re.search(r"\bFFMA", disassemble(default.cubin))


PAIRS = """
.version 8.7
.target sm_100a
.address_size 64
.visible .entry pairs(.param .u64 cells) {
    .reg .b64 %r<6>;
    ld.param.u64 %r0, [cells];
    ld.global.b64 %r1, [%r0];
    ld.global.b64 %r2, [%r0 + 8];
    ld.global.b64 %r3, [%r0 + 16];
    mul.rn.f32x2 %r4, %r1, %r2;
    add.rn.f32x2 %r5, %r4, %r3;
    st.global.b64 [%r0], %r5;
    ret;
}
"""


@pytest.mark.parametrize("tool", ["ptxas", "ptxas_blackwell"])
def test_an_assembler_is_refused_for_sm_100_exactly_if_it_fuses_pairs(tmp_path, monkeypatch, tool):
    assembler, source, binary = getattr(triton.knobs.nvidia, tool), tmp_path / "pairs.ptx", tmp_path / "pairs.cubin"
    source.write_text(PAIRS)
    subprocess.run([assembler.path, "--fmad=false", "--gpu-name=sm_100a", source, "-o", binary], check=True)
    monkeypatch.setattr(invariance, "get_ptxas", lambda architecture: assembler)
    fuses = "FFMA" in disassemble(binary.read_bytes())
    with pytest.raises(DeviceError, match="fuse products with sums") if fuses else nullcontext():
        GpuKernels(NotingGpu(B200), "bfloat16", LIMITS, exact=True)
