"""Gated DeltaNet at its real heads, in Triton's interpreter, and compiled at real shapes."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.contract import check_contract
from benchmarks.gpu.shapes import QWEN3_5_08B
from reprise_kernels.devices import standing_in
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.interface import DeltaHeads, DeltaWeights, Limits, Rows
from tests.kernels.gpu.test_gpu_check import SIZES, SMALL
from tests.support.compiler import A100, H100, NotingGpu
from tests.support.families import QWEN3_5, logits_of, save_family
from tests.support.interpreter import InterpretedGpu
from tests.support.schedules import check_random_schedule
from tests.support.tiny import save_tiny


def test_heads_of_the_real_size_and_yarn_match_transformers_over_500_tokens(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    config = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 6, "head_dim": 256}
    config["rope_parameters"] = QWEN3_5["rope_parameters"] | yarn
    folder, tokens = save_tiny(tmp_path, "qwen3_5_text", **QWEN3_5 | config), [5 + i * i % 281 for i in range(500)]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    assert (logits_of(folder, tokens).log_softmax(1) - expected.log_softmax(1)).abs().max() < 0.02


def test_the_interpreter_holds_the_contract_and_is_close_to_the_cpu(tmp_path):
    model, tokens = save_family(tmp_path, "qwen3_5_moe_text"), list(range(5, 17))
    with standing_in(InterpretedGpu()):
        found = logits_of(model, tokens, "cuda", dtype="float16")
        counters = check_random_schedule(model, 1, device="cuda", count=4, max_tokens=8, max_prompt=20)
    assert 0 < counters.accepted_tokens < counters.draft_tokens
    assert (found.log_softmax(1) - logits_of(model, tokens).log_softmax(1)).abs().max() < 0.1


def test_the_gpu_checks_contract_stage_passes_on_delta_net(capsys):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "full_attention_interval": 2}
    heads |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    heads |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    assert check_contract(InterpretedGpu(), SMALL._replace(config=QWEN3_5_08B | SIZES | heads)) == []
    assert "no graphs: equal" in capsys.readouterr().out


@pytest.mark.parametrize("chip", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("value_heads", [16, 32, 48, 64], ids=["0.8B", "35B", "27B", "397B"])
def test_the_kernels_compile_at_the_real_shapes(chip, value_heads):
    gpu, heads = NotingGpu(chip), DeltaHeads(16, value_heads, 128, 128, 4)
    kernels = GpuKernels(gpu, "bfloat16", Limits(tokens=8192, outputs=1024, sequences=256, context=8192))
    shapes = (heads.taps, heads.channels), (heads.value,), (heads.value,), (heads.value_size,)
    recurrence = kernels.recurrence(heads, DeltaWeights(*(torch.empty(shape, device="meta") for shape in shapes)))
    states = kernels.recurrent_states(768, heads)
    out, gate = (kernels.buffer(Rows.TOKENS, heads.value * heads.value_size) for _ in range(2))
    x = kernels.buffer(Rows.TOKENS, heads.inputs + out.width)
    for bucket in ((16, 16), (8192, 0)):
        kernels._launch(lambda: kernels.delta_net(x, recurrence, states, 1e-6, out), bucket)
        kernels.apply_gate(gate, "sigmoid", out)
    binaries = {(launch.name, gpu.compile(launch)) for launch in gpu.launches}
    assert len(binaries) == len(dict(binaries)) == 4, "one binary of each kernel serves all steps, and replays too"
    for name, compiled in binaries:
        assert compiled.spilled_bytes == 0, name
        assert not re.search(r"\b(atom|red)\.", compiled.ptx), "atomics have no fixed order"
    # A thread holds 64 elements of the state, and updates each once.
    assert dict(binaries)["recur_kernel"].ptx.count("fma.rn.f32") == 64
