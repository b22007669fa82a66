"""The command: its settings, its refusals, its exit codes and what it prints."""

import json
import shutil
import sys

import pyarrow.parquet as pq
import pytest

from pipeline.run import main
from tests.support.jobs import Result, questions
from tests.support.tiny import save_tiny

HELLO = [{"prompt": "Hello"}]


def test_it_prints_the_digest_and_the_folder_on_stdout_and_the_columns_and_kernels_on_stderr(jobs, capsys):
    run = jobs.run(HELLO)
    out, err = capsys.readouterr()
    assert out.splitlines()[1:] == [f"Digest: {run.summary['digest']}", f"Folder: {run.folder}"]
    columns, worker = err.splitlines()[:2]
    assert "`prompt`" in columns
    assert "kernels" in worker


def test_a_terminal_gets_a_bar_with_the_speed_and_the_time_left(jobs, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jobs.run(questions(3))
    last = capsys.readouterr().err.rpartition("\r")[2]
    assert last.startswith("100%|")
    assert "3/3" in last
    assert "tokens/s, 00:00 left" in last


def test_without_output_dir_each_job_gets_a_new_folder(jobs, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    jobs.run(HELLO, "~output.dir")
    jobs.run(HELLO, "output.dir=null")
    assert len(list(tmp_path.glob("outputs/20*/summary.json"))) == 2


def test_a_setting_comes_from_the_row_then_the_command_line_then_the_protocol(jobs):
    def tokens(category, *words, **settings):
        row = {"question_id": 81, "category": category, "turns": ["Hi"], "sampling": settings}
        return jobs.run([row], *words).rows[0]["token_ids"]

    at = {value: tokens("", f"sampling.temperature={value}") for value in (0, 0.7, 1, 5)}
    assert len(set(map(tuple, at.values()))) == 4
    assert tokens("writing") == at[1]
    assert tokens("writing", "dataset=mt-bench") == at[0.7]
    assert tokens("math", "dataset=mt-bench") == at[0]
    assert tokens("math", "dataset=mt-bench", "sampling.temperature=1") == at[1]
    assert tokens("math", "dataset=mt-bench", "sampling.temperature=1", temperature=5) == at[5]


def test_settings_of_every_type_reach_the_engine(jobs):
    rows = [
        {"prompt": "Hi"},
        {"prompt": "Hi", "sampling": {"choices": ["yes", "no"], "n": 2}},
        {"prompt": "Hi", "sampling": {"logit_bias": {"1": 100}, "regex": "(ab)*"}},
    ]
    run = jobs.run(rows, r"sampling.regex=ab\n\ncd", r'sampling.stop=["\n\n"]')
    texts = [row["text"] for row in run.rows]
    assert (texts[0], texts[3]) == ("ab", "")
    assert set(texts[1:3]) <= {"yes", "no"}
    assert {row["finish_reason"] for row in run.rows} == {"stop"}
    assert "grammar_library" in run.manifest["identity"]


def test_text_that_looks_like_a_template_reaches_the_model_as_it_is(jobs, tmp_path):
    text = "${oc.env:HOME} {{ 7*7 }} {0}, %s"
    file = tmp_path / "in/date=2026-12-25/a b,Grüße.jsonl"
    file.parent.mkdir(parents=True)
    shutil.copy(jobs.write([{"prompt": text}]), file)
    run = jobs.run(file, f"dataset.system={text}", folder=tmp_path / "out/${x} dt=2026_12_25")
    prompt = pq.ParquetFile(run.folder / "data/part-00000000.parquet").read()["prompt"][0].as_py()
    assert prompt == f"<|start|><|system|>{text}<|end|><|user|>{text}<|end|><|assistant|>"


def test_bad_rows_hold_errors_and_harm_no_others(jobs, capsys):
    good = questions(4, turns=2)
    bad = {
        "long": ({"turns": ["word " * 600, "Next"]}, ["prompt_too_long", "earlier_turn"]),
        "long later": ({"turns": ["Hi", "word " * 600]}, ["", "prompt_too_long"]),
        "empty": ({"prompt": ""}, ["empty_prompt"]),
        "null": ({"prompt": None}, ["empty_prompt"]),
        "list": ({"prompt": [1.5]}, ["bad_prompt"]),
        "half": ({"prompt": "\ud83d"}, ["bad_prompt"]),
        "top_p": ({"prompt": "Hi", "sampling": {"top_p": 0, "n": 2}}, ["bad_setting"] * 2),
        "unknown": ({"prompt": "Hi", "sampling": {"temp\ud83d": 0}}, ["bad_setting"]),
        "token": ({"prompt": "Hi", "sampling": {"stop_token_ids": [10**6]}}, ["bad_setting"]),
    }
    run = jobs.run([{"id": name} | row for name, (row, _) in bad.items()] + good, "output.shard_rows=1", expect=3)
    assert "id 'long': prompt_too_long: " in capsys.readouterr().out
    for name, (_, codes) in bad.items():
        assert [(row["error"] or "").partition(":")[0] for row in run.rows if row["id"] == name] == codes
    assert all((row["finish_reason"] == "error") == bool(row["error"]) for row in run.rows)
    assert run.summary["errors"] == 11
    assert jobs.run(good).outputs().items() <= run.outputs().items()
    assert len({pq.read_schema(part) for part in (run.folder / "data").iterdir()}) == 1


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("sampling.temprature=1", "Did you mean sampling.temperature?"),
        ("sampling.top_p=0", "sampling.top_p must be"),
        ("sampling.min_tokens=99", "sampling.min_tokens is 99, above max_tokens"),
        ("sampling.stop_token_ids=99999", "sampling.stop_token_ids"),
        ("sampling.regex=(", "sampling.regex"),
        ("dataset.path=missing.jsonl", "missing.jsonl, which does not exist"),
        ("dataset.id=key", "has no such column. It has: prompt"),
        ("model.name=./missing", "missing"),
        ("model.template_args.now=yesterday", "must be a date"),
        ("drafter.warm_from=.", "is not a run folder"),
    ],
)
def test_a_bad_job_is_refused_with_one_message_before_ray_or_the_folder(jobs, capsys, monkeypatch, word, message):
    monkeypatch.setattr("pipeline.cluster.attempt.open_pool", None)
    run = jobs.run(HELLO, "executor=ray", word, expect=2)
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("Error: "), "Traceback" in err) == ("", 1, False)
    assert not run.folder.exists()


def test_cuda_without_a_gpu_is_refused(jobs, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    jobs.run(HELLO, "executor=ray", "engine.device=cuda", expect=2)
    assert "sees no GPU" in capsys.readouterr().err


def test_a_model_that_does_not_fit_is_refused_and_leaves_no_file(jobs, capsys):
    assert not jobs.run(HELLO, "engine.kv_cache_gb=1000000", expect=2).files
    assert "engine.kv_cache_gb" in capsys.readouterr().err


def test_a_cache_too_small_for_one_row_stops_the_job_and_stores_no_error(jobs, capsys):
    rows = [{"prompt": "word " * 80}]
    stopped = jobs.run(rows, "engine.kv_cache_gb=0.00004", expect=1)
    assert "To resume: " in capsys.readouterr().err
    assert jobs.run(rows, folder=stopped.folder).summary["errors"] == 0


def test_repeated_ids_are_refused_with_the_way_out(jobs, capsys):
    rows = [{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "b"}, {"id": "1", "prompt": "c"}]
    jobs.run(rows, expect=2)
    err = capsys.readouterr().err
    assert "Rows 0 and 2" in err
    assert "dataset.id=none" in err
    assert [row["id"] for row in jobs.run(rows, "dataset.id=none").rows] == ["0", "1", "2"]


def test_another_job_is_refused_by_name_and_the_folder_is_untouched(jobs, capsys, tmp_path):
    run = jobs.run(HELLO)
    files = run.files
    for rows, words, named in [
        (HELLO, ["sampling.top_k=4"], "sampling.top_k: was 0, is now 4"),
        (HELLO, ["seed=null"], "seed: was 0, is now null"),
        (HELLO, ["dataset.system=Be brief"], 'dataset.system: was null, is now "Be brief"'),
        (HELLO, ["model.max_context=100"], "model.max_context: was 512, is now 100"),
        (HELLO, [f"model.name={save_tiny(tmp_path / 'other', seed=1)}"], "model.weights"),
        ([{"prompt": "Hello", "note": 1}], [], "input.sha256"),
    ]:
        jobs.run(rows, *words, folder=run.folder, expect=2)
        assert named in capsys.readouterr().err
    assert run.files == files


def test_a_finished_job_ends_at_once_with_the_code_that_it_had(jobs, monkeypatch, tmp_path):
    rows = [*HELLO, {"prompt": ""}]
    run = jobs.run(rows, expect=3)
    files = run.files
    monkeypatch.setattr("pipeline.cluster.attempt.open_pool", None)
    moved = shutil.copytree(jobs.model, tmp_path / "moved")
    jobs.run(
        rows, "executor=ray", "drafter=ngram", "sampling.top_p=1", f"model.name={moved}", folder=run.folder, expect=3
    )
    assert run.files == files


def test_a_folder_with_other_data_or_a_newer_format_is_refused(jobs, capsys):
    run = jobs.run(HELLO)
    (run.folder / "manifest.json").write_text(json.dumps({"format": 2}))
    jobs.run(HELLO, folder=run.folder, expect=2)
    assert "format 2" in capsys.readouterr().err
    (run.folder / "manifest.json").unlink()
    jobs.run(HELLO, folder=run.folder, expect=2)
    assert "has no manifest.json" in capsys.readouterr().err


def test_a_sweep_gives_each_job_a_subfolder_and_goes_on_past_rows_with_errors(jobs):
    root = jobs.run([*HELLO, {"prompt": ""}], "--multirun", "drafter=none,suffix", "seed=range(2)", expect=3).folder
    digests = {folder.name: Result(folder).summary["digest"] for folder in root.iterdir()}
    assert digests["0-drafter-none-seed-0"] == digests["2-drafter-suffix-seed-0"]
    assert digests["1-drafter-none-seed-1"] == digests["3-drafter-suffix-seed-1"] != digests["0-drafter-none-seed-0"]


def test_a_sweep_with_one_bad_value_starts_no_job(jobs):
    assert not jobs.run(HELLO, "-m", "sampling.top_p=0.5,0", expect=2).folder.exists()


def test_help_gives_every_key_a_meaning(capsys):
    assert main(["--help"]) == 0
    options, _, keys = capsys.readouterr().out.partition("\nseed=0")
    assert "--config-dir" in options
    keys = [line.split(maxsplit=1) for line in keys.splitlines() if line.startswith("  ")]
    assert len(keys) > 45
    assert all(len(key) == 2 and not key[1].startswith("[") for key in keys)
