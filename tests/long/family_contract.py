"""The contract, for a tiny checkpoint of every family. A family joins by its entry in `FAMILIES`."""

import pytest
import torch

from pipeline.verify import main as verify
from reprise_kernels.devices import standing_in
from tests.support.contract import check_contract, check_contract_briefly
from tests.support.families import FAMILIES, save_family
from tests.support.jobs import Jobs, questions
from tests.support.schedules import check_random_schedule

# The interpreter is slow, and these run no kernel or option that the others leave out.
CPU_ONLY = {"llama2", "llama3", "smollm2", "mistral", "qwen2", "qwen3", "phi3", "phi4", "gemma3", "smollm3", "granite"}


@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_cpu(tmp_path, family):
    model = save_family(tmp_path / "model", family)
    check_contract(model)
    for seed in range(2):
        check_random_schedule(model, seed)
    jobs = Jobs(model, tmp_path)
    run = jobs.run(questions(3, turns=2), "sampling.n=2", "sampling.logprobs=1", "sampling.temperature=2")
    assert verify([str(run.folder)]) == 0


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in CPU_ONLY])
def test_on_the_triton_kernels(tmp_path, family):
    """On the GPU where there is one, and otherwise in the interpreter."""
    pytest.importorskip("triton")
    from reprise_kernels.gpu.device import open_gpu
    from tests.support.interpreter import InterpretedGpu

    with standing_in(open_gpu() if torch.cuda.is_available() else InterpretedGpu(architecture=90, processors=1)):
        check_contract_briefly(save_family(tmp_path, family), "cuda")
