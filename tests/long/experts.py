"""The expert families in Triton's interpreter, and their kernels compiled at real shapes."""

import re

import pytest
import torch

from benchmarks.gpu.contract import check_contract
from benchmarks.gpu.shapes import QWEN3_30B_A3B
from reprise_kernels.devices import standing_in
from reprise_kernels.gpu import invariance
from reprise_kernels.gpu.backend import GpuKernels, buckets
from reprise_kernels.interface import ClampedGate, ExpertWeights, Limits, Mixture, Rows
from tests.kernels.gpu.test_compiled import compile_each
from tests.kernels.gpu.test_gpu_check import SIZES, SMALL
from tests.support.compiler import A100, H100, NotingGpu
from tests.support.families import logits_of, save_family
from tests.support.interpreter import InterpretedGpu
from tests.support.schedules import check_random_schedule

LIMITS = Limits(tokens=8192, outputs=1024, sequences=256, context=8192)
REAL_SHAPES = {
    "Granite-3.1-1B-A400M": Mixture(32, 8, 1024, 512, "silu", True),
    "Qwen3-30B-A3B": Mixture(128, 8, 2048, 768, "silu", True),
    "Mixtral-8x7B": Mixture(8, 2, 4096, 14_336, "silu", True),
    "Qwen3.5-35B-A3B": Mixture(256, 8, 2048, 512, "silu", True),
    "Gemma-4-26B-A4B": Mixture(128, 8, 2816, 704, "gelu_tanh", True),
    "gpt-oss-20b": Mixture(32, 4, 2880, 2880, ClampedGate(1.702, 7.0), True),
}


@pytest.fixture(scope="module", params=["granitemoe", "mixtral", "qwen3_moe"])
def model(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp(request.param), request.param)


def test_the_interpreter_holds_the_contract_and_is_close_to_the_cpu(model):
    tokens = list(range(5, 35))
    with standing_in(InterpretedGpu()):
        found = logits_of(model, tokens, "cuda", dtype="float16")
        counters = check_random_schedule(model, 1, device="cuda", count=4, max_tokens=8, max_prompt=20)
    assert 0 < counters.accepted_tokens < counters.draft_tokens
    assert (found.log_softmax(1) - logits_of(model, tokens).log_softmax(1)).abs().max() < 0.05


def test_the_gpu_checks_contract_stage_passes_on_experts(capsys):
    small = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}
    config = QWEN3_30B_A3B | SIZES | small | {"num_attention_heads": 2, "num_key_value_heads": 1}
    assert check_contract(InterpretedGpu(), SMALL._replace(config=config)) == []
    assert "no graphs: equal" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("chip", "instruction"),
    [(A100, r"mma\.sync\.aligned\.m16n8k16\.row\.col"), (H100, r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16")],
    ids=["sm_80", "sm_90"],
)
@pytest.mark.parametrize("name", REAL_SHAPES)
def test_every_launch_compiles_at_the_real_shapes(monkeypatch, chip, instruction, name):
    monkeypatch.setattr(invariance, "prove_experts", lambda *_: None)
    gpu, mixture = NotingGpu(chip), REAL_SHAPES[name]
    kernels, has_shared = GpuKernels(gpu, "bfloat16", LIMITS), name.startswith("Qwen3.5")
    gate, down = (torch.empty(mixture.inner, mixture.width, device="meta") for _ in range(2))
    biases = (gate[:, 0], gate[:, 0], gate[0]) if name.startswith("gpt-oss") else None
    experts = kernels.experts(mixture, [ExpertWeights(gate, gate, down.T, biases)] * mixture.experts)
    x, shared, out = (kernels.buffer(Rows.TOKENS, mixture.width) for _ in range(3))
    logits = kernels.buffer(Rows.TOKENS, mixture.experts + has_shared, float32=True)
    for bucket in buckets(LIMITS):
        kernels._launch(lambda: kernels.mix_experts(x, logits, experts, shared if has_shared else None, out), bucket)

    names = []
    for launch, compiled in compile_each(gpu, gpu.launches):
        names.append(launch.name)
        for used in compiled.tensor_instructions:
            assert re.match(instruction + r"\.f32\.bf16\.bf16", used), launch.settings
    others = sorted(name for name in names if name != "expert_matmul_kernel")
    assert others == ["combine_kernel", "group_kernel", "route_kernel"], "one binary of each serves all steps"
