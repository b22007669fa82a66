"""TRL's trainers take a step on the `sft` and `dpo` exports, loaded as its manual loads a file."""

import math

import pytest
import torch
import transformers

from tests.support.jobs import Jobs
from tests.support.sources import user
from tests.support.tiny import TEMPLATE, save_tiny

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
HEADER = "{% if tools %}{{ tools[0].function.name }}{% endif %}{{ tone | default('') }}"
# The rows differ in their columns, in the types of those, and in what they give the chat template.
ROWS = [
    {"messages": [user("1 + 1?")], "answer": 2},
    {"messages": [user("One and one?")], "answer": "2", "tools": [TOOL], "meta": {"level": 1}},
    {"messages": [user("2 * 1?")], "answer": ["2"], "chat_template_kwargs": {"tone": "dry"}},
]


@pytest.fixture
def trl(monkeypatch):
    """TRL and `datasets` would each tell the hub of their use."""
    import datasets
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    import trl

    return trl


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The model's folder, and its run."""
    folder = tmp_path_factory.mktemp("trl")
    model = save_tiny(folder / "model")
    (model / "chat_template.jinja").write_text(HEADER + TEMPLATE)
    words = "sampling.n=8", "sampling.temperature=50", "sampling.choices=[2,3]", "grader=math"
    return model, Jobs(model, folder).run(ROWS, *words, "output.export=[sft,dpo]")


@pytest.mark.parametrize("format", ["sft", "dpo"])
def test_a_trainer_sees_the_prompts_that_were_answered_and_takes_a_step(trl, job, format, tmp_path):
    import datasets

    folder, run = job
    file = str(run.folder / f"exports/{format}.jsonl")
    dataset = datasets.load_dataset("json", data_files=file, split="train", cache_dir=str(tmp_path))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    before = model.lm_head.weight.detach().clone()
    trainer_class, config = (trl.SFTTrainer, trl.SFTConfig) if format == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    arguments = config(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    trainer = trainer_class(model, args=arguments, train_dataset=dataset, processing_class=tokenizer)

    prompts = [row["prompt"] for row in run.rows if row["child"] == 0]
    if format == "sft":
        assert tokenizer.decode(list(trainer.train_dataset["input_ids"])) == [f"{prompt}2<|end|>" for prompt in prompts]
    else:
        seen = [
            tokenizer.decode(list(trainer.train_dataset[f"{part}_ids"])) for part in ("prompt", "chosen", "rejected")
        ]
        assert seen == [prompts, ["2<|end|>"] * 3, ["3<|end|>"] * 3]
    result = trainer.train()
    assert result.global_step == 1
    assert 0 < result.training_loss < math.inf
    assert not torch.equal(model.lm_head.weight, before)
