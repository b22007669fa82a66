import json
import shutil

import pytest

from pipeline import replay
from tests.support.jobs import Jobs

ROWS = [
    {"turns": ["the rain in spain, the rain in spain", "and then the rain?"]},
    {"prompt": "one two one two one two", "sampling": {"temperature": 1, "max_tokens": 9}},
    {"prompt": ""},
    {"prompt": "the rain in spain, the rain in spain", "sampling": {"stop_token_ids": list(range(100, 120))}},
    {"prompt": "q" * 135},  # the context ends this one
    {"prompt": "one two", "sampling": {"max_tokens": 1}},
    {"prompt": "one two one two", "sampling": {"stop": list("abcdefghij")}},
]
KEYS = {
    "ngram": ["drafter=ngram"],
    "suffix path": ["drafter.tree=false", "drafter.max_tokens=300"],
    "suffix tree": ["drafter.max_tokens=300"],
}
JOB = ["model.max_context=150", "sampling.n=2", "sampling.temperature=0", "sampling.max_tokens=40"]


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory, tiny_model):
    return Jobs(tiny_model, tmp_path_factory.mktemp("plain")).run(ROWS, *JOB, "drafter=none", expect=3).folder


@pytest.mark.parametrize(("drafter", "max_draft"), [("ngram", 3), ("suffix path", 5), ("suffix tree", 16)])
def test_replay_predicts_a_run_of_one_sequence_at_a_time_exactly(
    plain_run, tiny_model, tmp_path, capsys, drafter, max_draft
):
    assert replay.main([str(plain_run), "--json", "--max-tokens", "300", "--max-draft", str(max_draft)]) == 0
    (predicted,) = (
        line for line in map(json.loads, capsys.readouterr().out.splitlines()) if line["drafter"] == drafter
    )
    keys = ["engine.max_sequences=1", "drafter.adaptive=false", f"drafter.max_draft={max_draft}", "output.shard_rows=3"]
    summary = Jobs(tiny_model, tmp_path).run(ROWS, *JOB, *KEYS[drafter], *keys, expect=3).summary
    del predicted["drafter"], predicted["max_draft"]
    assert predicted == {key: summary[key] for key in predicted}
    assert predicted["num_accepted_tokens"] > 10
    assert summary["digest"] == json.loads((plain_run / "summary.json").read_text())["digest"]


def test_a_prompt_of_token_ids_is_replayed_as_it_was_given(tiny_model, tmp_path):
    prompt = [130, 200, 201, 202, 7]
    run = Jobs(tiny_model, tmp_path).run([{"prompt_token_ids": prompt}], "sampling.max_tokens=4")
    [(_, recorded)] = replay.read(str(run.folder))
    assert recorded.prompt.tolist() == prompt


def test_the_table_has_a_line_for_each_drafter_and_length(plain_run, capsys):
    assert replay.main([str(plain_run), "--max-draft", "1", "3", "--limit", "2"]) == 0
    header, *lines = capsys.readouterr().out.splitlines()
    assert "Tokens per step" in header
    assert [line[:22].split() for line in lines] == [[*name.split(), n] for name in KEYS for n in "13"]


def test_a_run_whose_model_has_moved_needs_only_its_tokenizer(tiny_model, tmp_path, capsys):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    folder = str(Jobs(model, tmp_path).run([{"prompt": "the rain", "sampling": {"choices": ["yes", "no"]}}]).folder)
    moved = model.rename(tmp_path / "moved")
    (moved / "model.safetensors").unlink()
    assert replay.main([folder]) == 2
    assert "--model" in capsys.readouterr().err
    assert replay.main([folder, "--model", str(moved)]) == 0
    assert "grammar" in capsys.readouterr().err

    tokenizer = json.loads((moved / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = []
    (moved / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert replay.main([folder, "--model", str(moved)]) == 2
    assert "is not the run's" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("remove", "options", "message"),
    [
        ("manifest.json", [], "not a run folder"),
        ("summary.json", [], "not finished"),
        ("data/part-00000000.parquet", [], "missing or damaged"),
        (None, ["--max-draft", "0"], "from 1 to 64"),
        (None, ["--limit", "-1"], "--limit"),
    ],
)
def test_bad_input_gets_exit_2_and_its_cause(plain_run, tmp_path, capsys, remove, options, message):
    folder = shutil.copytree(plain_run, tmp_path / "copy")
    if remove:
        (folder / remove).unlink()
    assert replay.main([str(folder), *options]) == 2
    assert message in capsys.readouterr().err
