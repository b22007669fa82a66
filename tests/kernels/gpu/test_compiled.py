"""What a real GPU would be given, seen without one: the launches of a full-sized decoder, and their machine code."""

import re
from collections import defaultdict

import pytest
import torch

from benchmarks.gpu.shapes import LLAMA_8B
from pipeline.model.architecture import read_architecture
from pipeline.model.decoder import Decoder
from reprise_kernels.gpu import invariance
from reprise_kernels.gpu.backend import GpuKernels, buckets
from reprise_kernels.interface import Heads, KVGroup, Limits, Rows
from tests.support.compiler import A100, H100, L4, NotingGpu

LIMITS = Limits(tokens=8192, outputs=8192, sequences=256, context=8192)
GEMMA = {"model_type": "gemma3_text", "hidden_size": 1152, "head_dim": 256, "num_attention_heads": 4}
GEMMA |= {"num_key_value_heads": 1, "intermediate_size": 6912, "vocab_size": 262_144}
PHI = {"model_type": "phi3", "hidden_size": 3072, "num_attention_heads": 32, "intermediate_size": 8192}
PHI |= {"vocab_size": 32_064, "partial_rotary_factor": 0.75}
QWEN = {"model_type": "qwen2", "hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2}
QWEN |= {"intermediate_size": 4864, "vocab_size": 151_665}


@pytest.fixture(autouse=True)
def _nothing_runs(monkeypatch):
    monkeypatch.setattr(invariance, "prove_matmul", lambda *_: None)
    monkeypatch.setattr(invariance, "prove_experts", lambda *_: None)
    monkeypatch.setattr(invariance, "prove_attention", lambda *_: None)


def launches_by_bucket(gpu, config, dtype="bfloat16"):
    model = read_architecture(config | {"num_hidden_layers": 2}, 4096)
    kernels = GpuKernels(gpu, dtype, LIMITS)
    decoder = Decoder(model, lambda name, shape: torch.empty(shape, device="meta"), dtype, kernels)
    decoder.allocate_cache(2**15)
    found = {}
    for bucket in buckets(LIMITS):
        gpu.launches = found[bucket] = []
        kernels._launch(decoder._forward, bucket)
    return found


def compile_each(gpu, launches):
    distinct = {str(launch.settings): launch for launch in launches}
    for launch in distinct.values():
        compiled = gpu.compile(launch)
        assert compiled.shared_bytes <= gpu.chip.shared_bytes, launch.settings
        # The largest tiles spill a few words, nearly all outside their inner loops.
        assert compiled.spilled_bytes <= (128 if launch.name == "attend_kernel" else 32), launch.settings
        assert launch.options["enable_fp_fusion"] is False
        assert not re.search(r"\b(atom|red)\.", compiled.ptx), "atomics have no fixed order"
        if launch.name in ("matmul_kernel", "expert_matmul_kernel", "attend_kernel"):
            assert compiled.tensor_instructions, launch.settings
        if launch.options.get("TMA"):
            assert "cp.async.bulk.tensor" in compiled.ptx
            assert "cp.async.cg" not in compiled.ptx
        elif compiled.tensor_instructions:
            assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", compiled.ptx), "loads are asynchronous vectors"
            assert re.search(r"cp\.async\.wait_group\s+[1-9]", compiled.ptx), "loads are in flight during the sums"
        yield launch, compiled


@pytest.mark.parametrize("chip", [A100, H100, L4], ids=lambda chip: chip.name)
@pytest.mark.parametrize("config", [LLAMA_8B, GEMMA], ids=["llama", "gemma"])
def test_no_reductions_tile_split_or_warps_depend_on_the_row_count(chip, config):
    """Only a matmul differs between buckets at all: in who owns which outputs, and in how far ahead it loads."""
    seen = defaultdict(set)
    for (_, outputs), launches in launches_by_bucket(NotingGpu(chip), config).items():
        for place, launch in enumerate(launches):
            free = ("HEIGHT", "WIDTH", "num_warps", "num_stages") if launch.name == "matmul_kernel" else ()
            if outputs:
                seen[place].add(str({name: value for name, value in launch.settings.items() if name not in free}))
    assert len(seen) > 20
    assert {len(settings) for settings in seen.values()} == {1}


def test_layers_with_any_window_sinks_or_parts_run_the_attention_that_start_up_proves():
    gpu, heads = NotingGpu(A100), Heads(8, 2, 256)
    kernels = GpuKernels(gpu, "bfloat16", LIMITS)
    cache, out = kernels.cache([KVGroup(1, heads)], 64), kernels.buffer(Rows.TOKENS, heads.query * heads.size)
    sinks = kernels.table(torch.empty(heads.query, device="meta"))
    kernels._bucket = (16, 16)
    for kv_parts, window, own_sinks in ((2, 0, None), (1, 128, sinks), (0, 513, None)):
        qkv = kernels.buffer(Rows.TOKENS, (heads.query + kv_parts * heads.kv) * heads.size)
        kernels.attend(qkv, cache, 0, 1.0, window, out, own_sinks)
    launches = [launch for launch in gpu.launches if launch.name == "attend_kernel"]
    # Triton compiles a kernel anew for other constants, and by whether an integer is a multiple of 16.
    assert len({(str(launch.options), launch.settings["qkv_stride"] % 16) for launch in launches}) == 1


@pytest.mark.parametrize(
    ("chip", "instruction"),
    [
        pytest.param(A100, r"mma\.sync\.aligned\.m16n8k16\.row\.col", marks=pytest.mark.long),
        (H100, r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16"),
    ],
    ids=["sm_80", "sm_90"],
)
def test_every_launch_of_an_8b_model_compiles_and_all_tiles_use_one_instruction(chip, instruction):
    gpu = NotingGpu(chip)
    launches = [launch for step in launches_by_bucket(gpu, LLAMA_8B).values() for launch in step]
    names = set()
    for launch, compiled in compile_each(gpu, launches):
        names.add(launch.name.removesuffix("_kernel"))
        for used in compiled.tensor_instructions:
            assert re.match(instruction + r"\.f32\.bf16\.bf16", used), launch.settings
        if launch.name == "attend_kernel":
            assert 2 * (compiled.shared_bytes + 1024) <= chip.shared_bytes + 1024, "two programs share a processor"
    assert names == {"copy_slots", "embed", "add_norm", "matmul", "rotate_store", "attend", "merge", "take", "sample"}


@pytest.mark.parametrize(
    ("chip", "config", "dtype"),
    [(L4, GEMMA, "bfloat16"), (H100, PHI, "float16"), (A100, QWEN, "float16")],
    ids=["gemma", "phi", "qwen"],
)
@pytest.mark.long
def test_the_other_families_kernels_compile(chip, config, dtype):
    gpu = NotingGpu(chip)
    # Their plain matmuls are the same kernel as the 8B model's, so the first, with its bias, stands for all.
    launches = launches_by_bucket(gpu, config, dtype)[16, 16]
    plain = [one for one in launches if one.name == "matmul_kernel" and not one.options["ACTIVATION"]][1:]
    launches = [one for one in launches if not any(one is other for other in plain)]
    compiled = {launch.name: code for launch, code in compile_each(gpu, launches)}
    assert all((".bf16" in used) == (dtype == "bfloat16") for used in compiled["attend_kernel"].tensor_instructions)
