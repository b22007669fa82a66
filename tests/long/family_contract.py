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
# Those with experts or a recurrence, at a temperature that is low enough for the suffix drafter to be right at times.
TEMPERATURES = {"granitemoe": 1, "mixtral": 0.1, "qwen3_moe": 0.1}
TEMPERATURES |= dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], 0.5)


@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_cpu(tmp_path, family):
    model = save_family(tmp_path / "model", family)
    check_contract(model)
    for seed in range(2):
        check_random_schedule(model, seed)
    jobs = Jobs(model, tmp_path)
    run = jobs.run(questions(3, turns=2), "sampling.n=2", "sampling.logprobs=1", "sampling.temperature=2")
    assert verify([str(run.folder)]) == 0


@pytest.mark.parametrize("family", TEMPERATURES)
def test_random_settings_schedules_and_lying_drafts_change_nothing(tmp_path, family):
    model = save_family(tmp_path, family)
    counters = [check_random_schedule(model, seed) for seed in range(10)]
    # The cache is sized by the longest prompt. With short prompts, outputs outgrow it and are preempted.
    counters += [check_random_schedule(model, seed, max_prompt=8) for seed in range(16)]
    assert sum(one.preemptions > 0 for one in counters) >= 2
    assert sum(0 < one.accepted_tokens < one.draft_tokens for one in counters) >= 10


@pytest.mark.parametrize(("family", "temperature"), TEMPERATURES.items())
def test_children_and_turns_write_the_same_bytes_however_the_job_runs_and_verify_passes(tmp_path, family, temperature):
    jobs = Jobs(save_family(tmp_path / "model", family), tmp_path)
    job = (questions(6, turns=2), "sampling.n=3", "sampling.logprobs=1", f"sampling.temperature={temperature}")
    plain = jobs.run(*job, "drafter=none", "engine.max_sequences=1", "engine.prefix_cache=false", "engine.threads=1")
    trees = jobs.run(*job, "drafter.adaptive=false", "drafter.tree=true", "engine.max_sequences=4", "engine.threads=2")
    paths = jobs.run(*job, "drafter.adaptive=false", "drafter.tree=false", "engine.max_step_tokens=7")
    assert 0 < trees.summary["num_accepted_tokens"] < trees.summary["num_draft_tokens"]
    assert trees.parts == paths.parts == plain.parts
    assert verify([str(trees.folder)]) == 0


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in CPU_ONLY])
def test_on_the_triton_kernels(tmp_path, family):
    """On the GPU where there is one, and otherwise in the interpreter."""
    pytest.importorskip("triton")
    from reprise_kernels.gpu.device import open_gpu
    from tests.support.interpreter import InterpretedGpu

    with standing_in(open_gpu() if torch.cuda.is_available() else InterpretedGpu(architecture=90, processors=1)):
        temperature = 12 if family == "gemma3-vision" else 4  # its logits are so peaked that children would be alike
        check_contract_briefly(save_family(tmp_path, family), "cuda", temperature)
