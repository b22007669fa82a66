import inspect
import re

import pytest

from pipeline import api
from tests.support.jobs import ROOT
from tests.support.sources import user


def test_generate_gives_what_a_job_over_the_same_rows_stores(jobs, tmp_path, monkeypatch):
    row = {"turns": ["a", "b"], "sampling": {"seed": 4}}
    stored = jobs.run([{"prompt": "Hi"}, {"messages": [user("Ho")]}, row, {"prompt": ""}], "seed=3", expect=3).rows
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    keys = {"engine": {"device": "cpu"}}
    records = api.generate(["Hi", [user("Ho")], row, ""], model=jobs.model, seed=3, max_tokens=24, keys=keys)
    assert records == [tuple(row.values())[:-1] for row in stored]
    assert not list((tmp_path / "empty").iterdir())
    assert api.generate([]) == []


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
        "JobError",
        "JobResult(folder, summary)",
        "Record(row, id, child, turn, seed, prompt, prompt_tokens, text, token_ids, logprobs, top_logprobs, "
        "finish_reason, error)",
        "UsageError",
        "generate(prompts, *, model=None, seed=0, keys=None, **sampling)",
        "run_job(keys)",
    ]
    assert list(map(written, api.__all__)) == released
    assert [name for name in dir(api.JobResult) if not name.startswith("_")] == ["records"]
    assert sorted(re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/python.md").read_text(), re.MULTILINE)) == released


@pytest.mark.parametrize("keys", [{"dataset.path": "other.csv"}, {"dataset": "hub"}, {"seed": 5}])
def test_generate_refuses_a_key_that_its_own_arguments_would_overrule(keys):
    with pytest.raises(api.UsageError, match=next(iter(keys))):
        api.generate(["Hi"], seed=1, keys=keys)
