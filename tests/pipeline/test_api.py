import inspect
import re

import pytest

from pipeline import api
from pipeline.data.store.parts import RECORD_COLUMNS
from tests.support.jobs import ROOT, Result
from tests.support.sources import user


def test_generate_gives_what_a_job_over_the_same_rows_stores(jobs, tmp_path, monkeypatch):
    row = {"turns": ["a", "b"], "sampling": {"seed": 4}}
    stored = jobs.run([{"prompt": "Hi"}, {"messages": [user("Ho")]}, row, {"prompt": ""}], "seed=3", expect=3).rows
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    keys = {"engine": {"device": "cpu"}}
    records = api.generate(["Hi", [user("Ho")], row, ""], model=jobs.model, seed=3, max_tokens=24, keys=keys)
    assert [record[: len(RECORD_COLUMNS)] for record in records] == [tuple(row.values())[:-1] for row in stored]
    assert not list((tmp_path / "empty").iterdir())
    assert api.generate([]) == []


def test_generate_runs_a_job_for_the_keys_that_need_one(tiny_model, tmp_path, monkeypatch):
    def generate(**keys):
        records = api.generate(["Hi", 7], model=tiny_model, max_tokens=6, keys={"engine.device": "cpu"} | keys)
        return [record[: len(RECORD_COLUMNS)] for record in records]

    monkeypatch.chdir(tmp_path)
    plain = generate()
    assert generate(output={"dir": "kept", "export": ["messages"]}) == plain
    assert [tuple(row.values())[:-1] for row in Result("kept").rows] == plain
    assert (tmp_path / "kept/exports/messages.jsonl").is_file()
    assert generate(output={"dir": None, "reuse": "kept"}) == plain
    assert Result(next(tmp_path.glob("outputs/*"))).summary["reused"] == 2


def test_generate_hands_on_the_executor(tiny_model, monkeypatch):
    def execute(job, executor, observer):
        raise api.JobError(f"{executor.workers} workers")

    monkeypatch.setattr("pipeline.job.launch.execute", execute)
    with pytest.raises(api.JobError, match="3 workers"):
        api.generate(["Hi"], model=tiny_model, keys={"executor": "ray", "executor.workers": 3})


def test_generate_refuses_bad_rows_before_it_looks_for_the_model(tmp_path):
    with pytest.raises(api.UsageError, match=r"the second is prompt 1\) have the same id"):
        api.generate([{"id": "a", "prompt": "Hi"}] * 2, model=tmp_path / "none")


def test_a_jobs_result_has_its_grades(jobs, tmp_path):
    rows = jobs.write([{"prompt": "Hi", "right": right} for right in ("yes", "yes", "yes", "no")])
    keys = {"dataset": "file", "dataset.path": rows, "model.name": jobs.model, "engine.device": "cpu"}
    keys |= {"executor": "local", "tracking": "none", "output.dir": tmp_path / "out", "sampling.choices": ["yes"]}
    assert api.run_job(keys).grades is None
    assert api.run_job(keys | {"grader": "exact", "grader.answer": "right"}).grades["mean"] == 0.75


def test_run_job_takes_a_job_file_and_keys_over_it(jobs, tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text(f"dataset: file\nmodel.name: {jobs.model}\nexecutor: local\ntracking: none\nengine.device: cpu")
    keys = {"job": file, "dataset.path": jobs.write([{"prompt": "Hi"}]), "output.dir": tmp_path / "out"}
    result = api.run_job(keys | {"sampling": {"n": 2, "choices": ("yes",)}})
    assert (result.folder, result.summary["completions"]) == (str(tmp_path / "out"), 2)
    assert [record.text for record in result.records()] == ["yes", "yes"]


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [("Hi", {}, "list of prompts"), ([b"Hi"], {}, "Prompt 0"), (["Hi"], {"temprature": 1}, "sampling.temperature")],
)
def test_a_bad_call_raises_a_usage_error(prompts, settings, message):
    with pytest.raises(api.UsageError, match=message):
        api.generate(prompts, **settings)


def test_the_public_surface_is_the_released_one_and_the_manual_names_all_of_it():
    def written(name):
        if name.endswith("Error"):
            return name
        signature = inspect.signature(getattr(api, name))
        bare = [parameter.replace(annotation=signature.empty) for parameter in signature.parameters.values()]
        return f"{name}{inspect.Signature(bare)}"

    released = [
        "LLM(model=None, *, keys=None, progress=True)",
        "JobError",
        "JobResult(folder, summary)",
        "Record(row, id, child, turn, seed, prompt, prompt_tokens, text, token_ids, logprobs, top_logprobs, "
        "finish_reason, error, prompt_token_ids=None, reasoning=None, tool_calls=None, answer=None)",
        "Score(token_ids, logprobs, greedy, error)",
        "UsageError",
        "generate(prompts, *, model=None, seed=0, keys=None, **sampling)",
        "run_job(keys)",
    ]
    assert list(map(written, api.__all__)) == released
    assert [name for name in dir(api.JobResult) if not name.startswith("_")] == ["grades", "records"]
    names, of_llm, *_ = re.split(r"^## .*", (ROOT / "docs/python.md").read_text(), flags=re.MULTILINE)
    assert sorted(re.findall(r"^\| `(.*?)` \|", names, re.MULTILINE)) == sorted(released)
    members = [name for name in dir(api.LLM) if not name.startswith("_")]
    assert sorted(re.findall(r"^\| `llm\.(\w+)", of_llm, re.MULTILINE)) == members


@pytest.mark.parametrize("keys", [{"dataset.path": "other.csv"}, {"dataset": "hub"}, {"seed": 5}])
def test_generate_refuses_a_key_that_its_own_arguments_would_overrule(keys):
    with pytest.raises(api.UsageError, match=next(iter(keys))):
        api.generate(["Hi"], seed=1, keys=keys)
