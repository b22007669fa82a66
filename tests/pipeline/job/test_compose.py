from functools import cache

import pytest

from pipeline.errors import UsageError
from pipeline.job import compose
from pipeline.job.compose import choices_of, compose_job
from pipeline.job.job_config import CHOICES, JobConfig, SamplingConfig
from pipeline.job.sweep import expand


@pytest.fixture(autouse=True, scope="module")
def _compose_each_choice_once():
    composed = cache(lambda picked, original=compose._compose_groups: original(dict(picked)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compose, "_compose_groups", lambda picked: tuple(map(dict, composed(tuple(picked.items())))))
        yield


def test_the_defaults_of_conf_are_those_of_the_classes():
    assert compose_job([]) == JobConfig()


def test_every_choice_has_a_file_and_every_file_composes():
    assert {group: choices_of(group) for group in CHOICES} == {group: sorted(CHOICES[group]) for group in CHOICES}
    names = {compose_job([f"model={preset}"]).model.name for preset in choices_of("model")}
    assert len(names) == len(choices_of("model"))


def test_the_job_has_every_sampling_key_of_the_engine():
    assert list(vars(SamplingConfig())) == list(vars(SamplingConfig().params()))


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
        ("sampling.logit_bias={7:-100}", {7: -100}),
        ("sampling.temperature=1", 1.0),
        ("+sampling.temperature=.5", 0.5),
        ("sampling.max_tokens=1_000", 1000),
        ("sampling.ignore_eos=True", True),
        ("model.template_args={enable_thinking:false}", {"enable_thinking": False}),
        ('model.template_args={"a": "${b}"}', {"a": "${b}"}),
        (r"drafter.warm_from=runs\new/dt=1", [r"runs\new/dt=1"]),
        ("seed=null", None),
    ],
)
def test_a_value_is_read_by_the_type_of_its_key(word, value):
    found = compose_job([word]).flat()[word.partition("=")[0].lstrip("+")]
    assert (found, type(found)) == (value, type(value))


def test_an_object_can_come_from_a_file_or_entry_by_entry(tmp_path):
    (tmp_path / "s.json").write_text('\ufeff{"type": "object"}')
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
        ("hydra.run.dir=x", "is not a key"),
        ("drafter=none drafter.tree=true", "is a key of drafter=suffix, but this job has drafter=none"),
        ("executor.workers=2 executor=local", "is a key of executor=ray"),
        ("drafter=eagle", "one of mlp, model, ngram, none, suffix"),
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
    ("word", "values"),
    [
        ("dataset.path=Grüße.csv,dt=1/b.csv", ["Grüße.csv", "dt=1/b.csv"]),
        ("dataset.system='a, b',it's", ["a, b", "it's"]),
        (r"dataset.system=a\,b", ["a,b"]),
        ('sampling.stop=["a,]","b"],[c]', ['["a,]","b"]', "[c]"]),
        ("seed=range(1,6,2)", ["1", "3", "5"]),
        ("drafter=glob(n*)", ["ngram", "none"]),
    ],
)
def test_a_sweep_splits_at_commas_outside_quotes_and_brackets(word, values):
    assert [variant.words[0].partition("=")[2] for variant in expand([word])] == values
