"""What a command line means. The expected values are those of the first release."""

import json
import random

import pytest

from pipeline.errors import UsageError
from pipeline.job.keys.overrides import compose_keys
from tests.support.keys import compose_job

PIECES = ["${x}", "${", "\\", "\\\\", "'", '"', "???", *",=:[]{}() \n\t@$#~", "ü", "😀", "007", "null", "1e5", "a"]


@pytest.mark.parametrize(
    "text",
    ["Grüße.csv", "dt=2026-12-25", "a,b", "{{ text }}", "2026_12_25", "${x}", "007", "null", "'q'", r"\n", "???"],
)
def test_a_text_key_takes_its_value_as_it_is(text):
    assert compose_job([f"dataset.system={text}"]).dataset.system == text


@pytest.mark.parametrize(
    ("word", "value"),
    [
        (r'sampling.stop=["\n\n"]', ["\n\n"]),
        (r"sampling.stop=[\n\n]", ["\n\n"]),
        (r"sampling.stop=\nQ:", ["\nQ:"]),
        (r'sampling.stop=["\\n"]', ["\\n"]),
        ("sampling.stop=</s>", ["</s>"]),
        ("sampling.stop=a,b", ["a,b"]),
        ("sampling.stop={}", ["{}"]),
        ("sampling.stop=@", ["@"]),
        ("sampling.stop=[]", []),
        ("sampling.stop=null", None),
        ("sampling.choices=[yes, 'no, never', it's]", ["yes", "no, never", "it's"]),
        ("sampling.choices=[007,1e5,Grüße]", ["007", "1e5", "Grüße"]),
        ("sampling.choices=[1.50,true,null]", ["1.50", "true", "null"]),
        ("sampling.stop_token_ids=7", [7]),
        ("sampling.stop_token_ids=[7,8]", [7, 8]),
        ('sampling.logit_bias={"7": -1.5}', {"7": -1.5}),
        ("sampling.logit_bias={7:-100}", {"7": -100}),
        ("sampling.temperature=1", 1.0),
        ("+sampling.temperature=.5", 0.5),
        ("sampling.max_tokens=1_000", 1000),
        ("sampling.ignore_eos=True", True),
        ("model.template_args={enable_thinking:false}", {"enable_thinking": False}),
        ('model.template_args={"a": "${b}"}', {"a": "${b}"}),
        (r"drafter.warm_from=runs\new/dt=1", [r"runs\new/dt=1"]),
        ("seed=null", None),
        ("model.adapter=null", None),
    ],
)
def test_a_value_is_read_by_the_type_of_its_key(word, value):
    found = compose_job([word]).flat()[word.partition("=")[0].lstrip("+")]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_object_can_come_from_a_file_or_entry_by_entry(tmp_path, encoding):
    (tmp_path / "s.json").write_text('{"type": "object"}', encoding)
    words = ["+model.template_args.enable_thinking=False", "model.template_args.date_string=1 Jan 2027"]
    job = compose_job([f"sampling.json_schema=@{tmp_path / 's.json'}", *words])
    assert job.sampling.json_schema == {"type": "object"}
    assert job.model.template_args == {"enable_thinking": False, "date_string": "1 Jan 2027"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("+sampling.beams=2", "sampling.beams is not a key"),
        ("++nothing=2", "nothing is not a key"),
        ("temperature=2", "Did you mean sampling.temperature"),
        ("hydra.nothing=x", "Could not override 'hydra.nothing'"),
        ("dataset.kind=hub", "dataset.kind is not a key"),
        ("~nothing", "nothing is not a key"),
        ("drafter=", "one of eagle3, mlp"),
        ("+experiment=nothing", "Could not find 'experiment/nothing'"),
        (
            "drafter=none drafter.tree=true",
            "is a key of drafter=suffix or mtp or eagle3, but this job has drafter=none",
        ),
        ("executor.workers=2 executor=local", "is a key of executor=ray"),
        ("drafter=eagle", "one of eagle3, mlp, model, mtp, ngram, none, suffix"),
        ("model=Qwen/Qwen3", "use model.name"),
        ("dataset=file", "needs dataset.path"),
        ("sampling.n=1.5", "sampling.n must be an integer"),
        ("sampling.n=true", "sampling.n must be an integer"),
        ("sampling.n=1,2", "sampling.n must be an integer"),
        ("sampling.temperature=nan", "must be a number"),
        ("sampling.stop_token_ids=[a]", "Each item of sampling.stop_token_ids must be an integer"),
        ('sampling.stop=["a"', "does not end as one"),
        ('sampling.json_schema={"a":', "must be a JSON object"),
        ("sampling.json_schema=@missing.json", "cannot be read"),
        ("engine.prefix_cache=null", "true or false"),
        ("executor.workers=0", "from 1 to"),
        ("output.shard_rows=0", "from 1 to"),
        ("seed=-1", "seed=null"),
        ("--fast", "key=value"),
    ],
)
def test_a_bad_word_is_refused_by_name(words, message):
    with pytest.raises(UsageError, match=message):
        compose_job(words.split())


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("seed=1 ++seed=2", "seed", 2),
        ("seed=1 ~seed", "seed", 0),
        ("~sampling.n", "sampling.n", None),
        ("~seed=1 seed=2", "seed", 2),
        ("model=qwen3-8b ~model.name", "model.name", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("drafter=eagle +drafter=ngram", "drafter", "ngram"),
        ("drafter=none ~drafter", "drafter", "suffix"),
        ("executor.wait_s=inf", "executor.wait_s", float("inf")),
        ("model.template_args.a=1 model.template_args={b:2}", "model.template_args", {"b": 2}),
        ("model.template_args={a:1,b:2} ~model.template_args.a", "model.template_args", {"b": 2}),
        ("model.template_args.größe=007 model.template_args.7=[1]", "model.template_args", {"größe": "007", "7": [1]}),
    ],
)
def test_the_later_word_holds_and_a_tilde_restores_the_default(words, key, value):
    assert compose_job(words.split()).flat()[key] == value


@pytest.mark.parametrize("seed", range(4))
def test_any_text_and_any_json_come_through_hydra_unchanged(seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 4)))

    texts = [*PIECES, *(text() for _ in range(50))]
    flat = {"a": text(), "B.c": 1e22, "d": None, "e": True, "f": "???"}
    nested = {"$defs": {text(): [text(), {"1": 1.0, "true": text()}] for _ in range(20)}}
    expected = {"sampling.bad_words": texts, "model.template_args": flat, "sampling.json_schema": nested}
    system = text()
    words = [f"{key}={json.dumps(value)}" for key, value in expected.items()]
    expected["dataset.system"] = system
    for job in (compose_job([*words, f"dataset.system={system}"]), compose_keys(expected)):
        assert json.dumps([job.flat()[key] for key in expected]) == json.dumps(list(expected.values()))


def test_a_python_value_that_is_not_json_is_refused():
    with pytest.raises(UsageError, match=r"model\.template_args must hold JSON values"):
        compose_keys({"model.template_args": {"a": {1, 2}}})
