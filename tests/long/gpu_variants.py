"""The kernels' variants that jobs do not run by default: their machine code, and the engine on all of them."""

import pytest

from benchmarks.gpu.shapes import LLAMA_8B
from reprise_kernels.devices import standing_in
from reprise_kernels.gpu import invariance, tiling
from reprise_kernels.gpu.variants import Variants
from tests.kernels.gpu.test_compiled import compile_each, launches_by_bucket
from tests.support import schedules
from tests.support.compiler import A100, H100, NotingGpu
from tests.support.interpreter import InterpretedGpu

ALL = Variants(split_k=True, short_attention=True, tma=True)


@pytest.mark.parametrize("chip", [A100, H100], ids=["sm_80", "sm_90"])
def test_they_compile_at_an_8b_models_shapes(monkeypatch, chip):
    for proof in ("prove_matmul", "prove_attention"):
        monkeypatch.setattr(invariance, proof, lambda *_: None)
    gpu = NotingGpu(chip)
    gpu.variants = ALL
    steps = launches_by_bucket(gpu, LLAMA_8B)
    launches = [*steps[16, 16], *steps[256, 256], *steps[8192, 0]]
    changed = [one for one in launches if one.name in ("matmul_kernel", "add_parts_kernel", "attend_kernel")]
    compiled = {(launch.name, launch.options.get("LANES")): code for launch, code in compile_each(gpu, changed)}
    assert len(compiled) == 4
    short = compiled["attend_kernel", 16]
    assert short.spilled_bytes == 0
    assert (3 if chip == H100 else 2) * (short.shared_bytes + 1024) <= chip.shared_bytes + 1024


def test_a_random_schedule_gives_the_plain_runs_output(monkeypatch, tiny_model):
    monkeypatch.setattr(tiling, "SHORTEST_PART", 64)
    gpu = InterpretedGpu(processors=4)
    gpu.variants = ALL
    with standing_in(gpu):
        schedules.check_random_schedule(tiny_model, 1, device="cuda", count=3, max_tokens=6, max_prompt=30)
