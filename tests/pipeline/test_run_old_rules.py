"""A run that began under version 1 of the rules keeps the outputs that they give."""

import json

import pytest
from safetensors.torch import load_file, save_file

from pipeline import cli
from pipeline.job import prepare
from pipeline.rules import RULES_BY_VERSION
from tests.support.jobs import Jobs
from tests.support.tiny import END, VOCABULARY, save_tiny, tiny_tokenizer

ROWS = [
    {"prompt": "a", "sampling": {"regex": "<think>[a-z]</think>"}},
    {"prompt": "b", "sampling": {"choices": ["yes", "no"], "min_tokens": 6}},
    {"prompt": "c", "sampling": {"json_schema": {"type": "string", "format": "path", "maxLength": 2}}},
    {"prompt": "d", "sampling": {"logit_bias": {END: 100}}},
    {"prompt": "e", "sampling": {"regex": "<?[a-z<>]{9}", "logit_bias": {VOCABULARY: 100}}},
    {"prompt": "f"},
]


@pytest.fixture
def jobs(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(save_tiny(tmp_path / "model", vocab_size=VOCABULARY + 2))
    return Jobs(tmp_path / "model", tmp_path)


def begin(jobs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "CURRENT_RULES", RULES_BY_VERSION[1])
        return jobs.run(ROWS, "output.shard_rows=5", "drafter=none", expect=3)


def spoil(model):
    """A head of its own under a tied config, another end token than the tokenizer's, and an adapter."""
    for name in ("config.json", "generation_config.json"):
        config = json.loads((model / name).read_text()) | {"eos_token_id": 0}
        (model / name).write_text(
            json.dumps(config | {"tie_word_embeddings": True} if name == "config.json" else config)
        )
    save_file(load_file(model / "model.safetensors"), model / "adapter_model.safetensors")


def test_it_resumes_and_verifies_with_its_faults_and_warns_of_them(jobs, capsys):
    spoil(jobs.model)
    old = begin(jobs)
    digest, codes = old.summary["digest"], [(row["error"] or "").partition(":")[0] for row in old.rows]
    assert codes[:3] == ["constraint_failed", "no_token_allowed", "bad_setting"]
    assert old.rows[3]["token_ids"] == [END] * 24
    for name in ("summary.json", "data/part-00000000.parquet", "stats/part-00000000.json"):
        (old.folder / name).unlink()
    capsys.readouterr()
    assert jobs.run(ROWS, "drafter=none", folder=old.folder, expect=3).summary["digest"] == digest
    assert cli.main(["verify", str(old.folder)]) == 0
    warnings = capsys.readouterr().err
    assert warnings.count("ignore the adapter and the stored lm_head and the tokenizer's end token") == 2
    assert "has failed constraints" in warnings


def test_reuse_copies_only_what_todays_rules_give_too(jobs):
    old, fresh = begin(jobs), jobs.run(ROWS)
    again = jobs.run(ROWS, f"output.reuse={old.folder}")
    assert old.rows[4]["token_ids"] != fresh.rows[4]["token_ids"]
    assert (again.parts, again.summary["reused"]) == (fresh.parts, 2)
