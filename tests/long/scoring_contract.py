"""The contract for scoring, for a tiny checkpoint of every family, and on the Triton kernels."""

import pytest
import torch

from reprise_kernels.devices import standing_in
from tests.support.contract import HALF_BATCHES
from tests.support.families import FAMILIES, save_family
from tests.support.scoring import ScoringContract, check_random_scoring, check_scoring_contract


@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_cpu(tmp_path, family):
    check_scoring_contract(save_family(tmp_path, family))


@pytest.mark.parametrize("family", ["llama3", "mistral", "gemma4-small", "qwen3_5_text"])
def test_random_pairs_and_schedules_change_nothing(tmp_path, family):
    assert check_random_scoring(save_family(tmp_path, family), range(40))


@pytest.mark.parametrize("family", ["llama3", "gemma3", "qwen3_5_text"])
def test_on_the_triton_kernels(tmp_path, family):
    """Full attention, a window and a recurrence: on the GPU where there is one, and otherwise in the interpreter."""
    pytest.importorskip("triton")
    from reprise_kernels.gpu.device import open_gpu
    from tests.support.interpreter import InterpretedGpu

    with standing_in(open_gpu() if torch.cuda.is_available() else InterpretedGpu(architecture=90, processors=1)):
        sizes = {"prompt": 45, "output": 5, "lengths": (5, 1), "max_step_tokens": 128, "overlap": False}
        contract = ScoringContract(save_family(tmp_path, family), "cuda", **sizes)
        contract.holds(max_step_tokens=27, **HALF_BATCHES)
        assert contract.holds(max_step_tokens=128, preempt_every=1, prefix_cache=False, overlap=False).preemptions
