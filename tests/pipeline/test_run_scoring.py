"""A job with `dataset.continuations`."""

import json
import logging

import pytest
import torch
import transformers

from pipeline import cli
from pipeline.verify import main as verify
from tests.support.engines import opened
from tests.support.forging import forge
from tests.support.jobs import questions
from tests.support.stopping import generating
from tests.support.tiny import VOCABULARY

SCORE = "dataset.continuations=choices"


def quiz(rows):
    choices = ["A", "these trees", "B", "x" * 40]
    return [{"id": f"q{i}", "prompt": f"Question {i}?", "choices": choices[: 2 + i % 3]} for i in range(rows)]


def test_it_stores_what_transformers_gives_for_each_answer_to_a_chat(jobs):
    rows = quiz(3)
    run = jobs.run(rows, SCORE)
    model = transformers.AutoModelForCausalLM.from_pretrained(jobs.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(jobs.model)
    asked = [(row, child, text) for row in rows for child, text in enumerate(row["choices"])]
    for stored, (row, child, text) in zip(run.rows, asked, strict=True):
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        answer = tokenizer.encode(text, add_special_tokens=False)
        logprobs = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert stored["logprobs"] == pytest.approx(logprobs[range(len(answer)), answer].tolist(), abs=0.03)
        expected = {"id": row["id"], "child": child, "text": text, "token_ids": answer, "prompt_tokens": len(prompt)}
        assert stored.items() >= (expected | {"finish_reason": "scored", "top_logprobs": None}).items()
    assert run.summary["output_tokens"] == sum(len(stored["token_ids"]) for stored in run.rows)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_the_score_of_a_generated_answer_has_the_bits_that_its_job_stored(jobs, quantize):
    rows, words = questions(3), ("sampling.logprobs=2", f"model.quantize={quantize}")
    generated = jobs.run(rows, *words, "sampling.n=2", "sampling.temperature=2").rows
    for row in rows:
        row["choices"] = [stored["token_ids"] for stored in generated if stored["id"] == row["id"]]
    scored = jobs.run(rows, SCORE, *words).rows
    for column in ("prompt", "token_ids", "logprobs", "top_logprobs"):
        assert [stored[column] for stored in scored] == [stored[column] for stored in generated]


def test_it_resumes_to_the_same_bytes_and_scores_nothing_twice(jobs, capsys):
    rows, words, folder = quiz(12), (SCORE, "output.shard_rows=5"), jobs.new_folder()
    plain = jobs.run(rows, *words, "engine.max_sequences=1", "engine.prefix_cache=false", "drafter=none")
    with generating(stop_after=7) as before:
        jobs.run(rows, *words, "engine.max_sequences=3", folder=folder, expect=143)
    capsys.readouterr()
    assert cli.main(["status", str(folder), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["total"], status["saved"]) == ("stopped", 36, len(before))
    with generating() as after:
        resumed = jobs.run(rows, *words, "engine.max_step_tokens=9", folder=folder)
    assert len(before + after) == len({*before, *after}) == 36
    assert resumed.parts == plain.parts
    jobs.run(rows, folder=folder, expect=2)


def test_verify_passes_it_and_finds_a_changed_score_or_token(jobs, capsys):
    run = jobs.run(quiz(3), SCORE)
    assert verify([str(run.folder)]) == 0

    def change(rows):
        rows[1]["logprobs"][2] += 1e-5
        rows[2]["token_ids"][0] += 1

    forge(run.folder, 0, change)
    assert verify([str(run.folder)]) == 1
    out = capsys.readouterr().out
    assert "id 'q0', child 1, turn 0: log-probability 2 is" in out
    assert "id 'q1', child 0, turn 0: token 0 is" in out


def test_a_score_is_reused_wherever_its_pair_stands(jobs):
    first = jobs.run([{"prompt": "a", "choices": ["x", "yy", "y" * 1100]}], SCORE, expect=3)
    rows = [{"prompt": "b", "choices": "x"}, {"prompt": "a", "choices": ["yy", "z", "x"]}]
    reusing = jobs.run(rows, SCORE, "seed=5", f"output.reuse={first.folder}")
    assert reusing.summary["reused"] == 2
    assert reusing.parts == jobs.run(rows, SCORE, "seed=5").parts
    assert jobs.run(rows, "sampling.logprobs=0", f"output.reuse={first.folder}").summary["reused"] == 0


def test_a_bad_continuation_fails_alone_and_a_dry_run_foresees_it(jobs, capsys):
    rows = [
        {"prompt": "a", "choices": ["", "x", [VOCABULARY], "y" * 600, "\ud800"]},
        {"prompt": "", "choices": ["x", "y"]},
        {"prompt": "a", "choices": [], "sampling": {"n": 3}},
        {"prompt": "a", "choices": "yy"},
    ]
    run = jobs.run(rows, SCORE, expect=3)
    codes = [stored["error"] and stored["error"].partition(":")[0] for stored in run.rows]
    assert codes[:5] == ["empty_continuation", None, "unknown_token", "continuation_too_long", "bad_prompt"]
    assert codes[5:] == ["empty_prompt", "empty_prompt", "empty_continuation", None]
    assert verify([str(run.folder)]) == 0
    capsys.readouterr()
    jobs.run(rows, SCORE, "dry_run=true", expect=3)
    out = capsys.readouterr().out
    for line in ("Its first continuation: 'x'", "Completions: 9", "Scored tokens: 3", "Errors: 3 of the rows"):
        assert line in out


def test_sampling_keys_are_warned_of_and_change_nothing(jobs, caplog):
    rows = [{"prompt": "a", "choices": "xy"}, {"prompt": "a", "choices": "xy", "sampling": {"regex": "b", "n": 2}}]
    with caplog.at_level(logging.WARNING):
        first, second = jobs.run(rows, SCORE, "sampling.temperature=3").rows
    assert "sampling.max_tokens, sampling.n, sampling.regex, sampling.temperature will have no effect" in caplog.text
    assert "leave out" not in caplog.text
    assert first["logprobs"] == second["logprobs"]


def test_whole_documents_are_scored_after_a_start_token(jobs):
    keys = ("dataset.chat=false", "dataset.continuations=text", "dataset.template=<|start|>")
    [stored] = jobs.run([{"text": "these trees"}], *keys).rows
    assert [0, *stored["token_ids"]] == opened(jobs.model)[1].encode("these trees")
    assert stored["prompt_tokens"] == 1
