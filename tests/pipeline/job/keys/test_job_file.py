import datetime

import pytest

from pipeline.errors import UsageError
from pipeline.job.keys.overrides import compose_keys
from tests.support.keys import compose_job


@pytest.fixture
def compose(tmp_path):
    def compose(text, *words):
        (tmp_path / "job.yaml").write_text(text, encoding="utf-8")
        return compose_job([*words, f"job={tmp_path / 'job.yaml'}"]).flat()

    return compose


@pytest.mark.parametrize(
    "text",
    [
        "dataset: file\ndataset.path: a.csv\nsampling.n: 2",
        "\ufeffdataset: file\r\ndataset:\r\n  path: a.csv\r\nsampling: {n: 2}\r\n",
        "defaults:\n- override /dataset: file\n- _self_\ndataset:\n  path: a.csv\nsampling:\n  n: 2",
    ],
)
def test_keys_are_dotted_or_nested_and_mean_what_they_do_on_the_command_line(compose, text):
    assert compose(text) | {"job": None} == compose_job(["dataset=file", "dataset.path=a.csv", "sampling.n=2"]).flat()


def test_a_value_is_read_by_its_keys_type_and_not_by_yamls_guess(compose):
    expected = {
        "output.dir": ("2026_12_25", "2026_12_25"),
        "dataset.system": ("${x} {date}", "${x} {date}"),
        "model.revision": ("0123", "0123"),
        "tracking.experiment": ("???", "???"),
        "dataset.id": (r"\${oc.env:HOME}", r"\${oc.env:HOME}"),
        "sampling.bad_words": ("[yes, no, 007, 1.50]", ["yes", "no", "007", "1.50"]),
        "sampling.stop": (r'"[END]\n"', ["[END]\n"]),
        "sampling.min_p": ("1e-3", 0.001),
        "sampling.ignore_eos": ("no", False),
        "sampling.json_schema": ("{enum: [no, '1', 1, null]}", {"enum": ["no", "1", 1, None]}),
        "model.template_args": ("{now: 2026-01-02, think: false}", {"now": "2026-01-02", "think": False}),
        "seed": ("null", None),
    }
    job = compose("\n".join(f"{key}: {text}" for key, (text, _) in expected.items()))
    assert {key: job[key] for key in expected} == {key: value for key, (_, value) in expected.items()}


def test_the_command_line_overrides_the_file_and_another_choice_drops_the_old_ones_keys(compose):
    text = "sampling: {n: 2, top_k: 3}\nexecutor: {workers: 8, hang_s: many}\ndrafter: {tree: no, max_draft: 4}"
    job = compose(text, "sampling.n=5", "~sampling.top_k", "executor=local", "drafter=ngram")
    assert [job[key] for key in ("sampling.n", "sampling.top_k", "executor", "drafter.max_draft")] == [
        5,
        None,
        "local",
        4,
    ]


def test_the_date_fills_the_paths_and_is_today_unless_it_is_given(compose):
    text = "output:\n  dir: runs/{date}\n  reuse: ['old/{date}']"
    job = compose(text, "date=2026-01-02")
    assert (job["output.dir"], job["output.reuse"]) == ("runs/2026-01-02", ["old/2026-01-02"])
    before = datetime.date.today()
    job = compose_keys({"job": job["job"]})
    assert job.output.dir in {f"runs/{before}", f"runs/{datetime.date.today()}"}


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("seed: 1\nsampling:\n  temprature: 1", [], r"line 3 of .*job\.yaml: .* Did you mean sampling\.temperature"),
        ("sampling.n: many", [], "line 1 .* must be an integer"),
        ("sampling.n: 1\nsampling: {n: 2}", [], "set in line 1 .* and in line 2"),
        ("dataset.template: {{ text }}", [], "in quotes"),
        ("executor: local\nexecutor.workers: 2", [], "is a key of executor=ray"),
        ("executor.workers: 2", ["+experiment=smoke"], "line 1 .* is a key of executor=ray"),
        ("defaults: [other]", [], "takes only choices"),
        ("experiment: smoke", [], "line 1 .* experiment is not a key"),
        ("a: [", [], "line 1 .* as YAML"),
        ("", [], "must hold keys"),
        pytest.param("a: " + "[" * 401 + "]" * 401, [], "nests over 400 levels", id="deep"),
        pytest.param("seed: 1\n" + "#" * (16 << 20), [], "has over 16,777,216 bytes", id="large"),
        pytest.param("model.template_args: " + "{a: " * 101 + "}" * 101, [], "up to 100 levels", id="deep value"),
        ("job: other.yaml", [], "only on the command line"),
        ("sampling.json_schema: &a {items: *a}", [], "refers to itself"),
        ("seed: 1", ["date=2026-01-02"], "this job has none"),
        ("output.dir: a/{date}", ["date=../x"], "date must be"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(compose, text, words, message):
    with pytest.raises(UsageError, match=message):
        compose(text, *words)
