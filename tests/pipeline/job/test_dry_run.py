import json
import shutil

import pytest
from transformers import AutoTokenizer

from tests.support.forging import edit_json
from tests.support.jobs import questions


def test_it_shows_the_prompts_and_the_counts_of_the_real_run_and_starts_nothing(jobs, capsys, monkeypatch):
    job = ([{"id": "esc", "prompt": "a\x1b[2J"}, *questions(4)], "sampling.n=2", "output.shard_rows=2")
    run = jobs.run(*job)
    capsys.readouterr()
    monkeypatch.setattr("pipeline.job.launch.execute", None)
    assert not jobs.run(*job, "dry_run=true", "tracking=mlflow").folder.exists()
    out = capsys.readouterr().out
    assert run.rows[2]["prompt"] in out
    assert "a\\x1b[2J" in out
    assert f"Rows: 5\nCompletions: 10\nPrompt tokens: {run.summary['prompt_tokens'] // 2} " in out
    assert "Output tokens: at most 240\nShards: 3 " in out
    files = run.files
    jobs.run(*job, "dry_run=true", "seed=1", folder=run.folder, expect=2)
    assert run.files == files


def test_it_names_the_rows_that_would_fail_wherever_they_are(jobs, capsys):
    bad = [{"prompt": "word " * 600}, {"prompt": None}, {"prompt": "a", "sampling": {"regex": "("}}]
    jobs.run([{"prompt": "a"}] * 1000 + bad, "dry_run=true", expect=3)
    out = capsys.readouterr().out
    for named in ("Errors: 3 ", "'1000': prompt_too_long", "'1001': empty_prompt", "'1002': bad_setting"):
        assert named in out


def test_it_names_a_row_with_a_token_that_the_model_lacks(jobs, tmp_path, capsys):
    model = shutil.copytree(jobs.model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    tokenizer.add_tokens([f"<extra {number}>" for number in range(vocabulary)])
    tokenizer.save_pretrained(model)
    rows = [{"prompt": "a"}, {"prompt": f"<extra {vocabulary - 1}>"}]
    jobs.run(rows, "dry_run=true", f"model.name={model}", expect=3)
    assert "Errors: 1 of the rows. The first:\n  id '1': unknown_token" in capsys.readouterr().out


def test_it_needs_no_weights(jobs, tmp_path):
    model = shutil.copytree(jobs.model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    jobs.run(questions(1), "dry_run=true", f"model.name={model}")
    jobs.run(questions(1), f"model.name={model}", expect=2)


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        (lambda: {"choices": list(map(str, range(100_001)))}, "sampling.choices has over 100,000 items"),
        (lambda: {"regex": "a" * 1_048_577}, "sampling.regex has over 1,048,576 characters"),
        (lambda: {"regex": "(" * 251 + "a" + ")" * 251}, "sampling.regex cannot be compiled: exceed the maximum"),
    ],
)
def test_a_constraint_past_a_limit_is_its_rows_error(jobs, capsys, sampling, message):
    jobs.run([{"prompt": "a", "sampling": sampling()}], "dry_run=true", expect=3)
    assert f"bad_setting: {message}" in capsys.readouterr().out


def test_it_runs_on_a_folder_from_before_scoring(jobs, capsys):
    run = jobs.run(questions(1))
    edit_json(run.folder / "manifest.json", lambda manifest: manifest["reading"].pop("continuations"))
    jobs.run(questions(1), "dry_run=true", folder=run.folder)
    assert "Output tokens: at most 24" in capsys.readouterr().out
