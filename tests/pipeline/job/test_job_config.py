"""The config classes, against conf/ and against docs/configuration.md."""

import json
import re

import pytest
import yaml

from pipeline.job.job_config import KINDS, JobConfig, SamplingConfig, presets
from pipeline.job.keys.composed import written_keys
from pipeline.job.keys.composer import Composer
from pipeline.job.keys.schema import kinds_with_key
from pipeline.model.model_config import ModelConfig
from tests.support.jobs import ROOT
from tests.support.keys import compose_job, schema_for

PAGE = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
TYPES = {int: "integer", float: "number", bool: "boolean", str: "text", list: "list", dict: "object"}
EACH_KIND = [(group, kind) for group in KINDS for kind in KINDS[group]]


@pytest.mark.parametrize(("group", "kind"), EACH_KIND)
def test_conf_lists_every_key_with_the_default_of_its_class(group, kind):
    schema = schema_for(group, kind)
    kinds = {f"{group}.kind": kind for group, kind in schema.kinds.items()}
    assert written_keys(Composer().compose([f"{group}={kind}"])) == schema.defaults | kinds


def test_every_file_of_a_group_is_a_choice_of_its_own():
    assert {group: presets(group) for group in KINDS} == {group: sorted(KINDS[group]) for group in KINDS}
    models = [yaml.safe_load(file.read_text()) for file in ROOT.glob("conf/model/*.yaml")]
    assert len({ModelConfig(**keys).name for keys in models}) == len(presets("model"))
    assert compose_job(["model=qwen3-8b"]).model.name == "Qwen/Qwen3-8B"
    assert compose_job([]) == JobConfig()


def test_the_job_has_every_sampling_key_of_the_engine():
    assert list(vars(SamplingConfig())) == list(vars(SamplingConfig().params()))


def test_the_reference_has_every_key_with_its_type_its_default_and_the_choices_that_have_it():
    sampling = {f"sampling.{key}": value for key, value in SamplingConfig().params().as_json().items()}
    expected = {}
    for schema in (schema_for(group, kind) for group, kind in EACH_KIND):
        for key, value in (schema.defaults | sampling).items():
            shown = "" if value in (None, "", [], {}) else value if isinstance(value, str) else json.dumps(value)
            group, _, name = key.partition(".")
            owners = kinds_with_key(group, name)
            expected[key] = TYPES[schema.types[key].type], shown, [] if owners == list(KINDS.get(group, [])) else owners
    rows = re.findall(r"^\| `([\w.]+)` \| (\w+) \| `?(.*?)`? \| \S.*?\. \|(.*)$", PAGE, re.MULTILINE)
    assert {key: (kind, default, re.findall("`(.*?)`", only)) for key, kind, default, only in rows} == expected


def test_the_reference_has_every_choice():
    listed = re.findall(r"^## (\w+)\n\nChoices: (.*)$", PAGE, re.MULTILINE)
    assert {group: sorted(re.findall("`(.*?)`", names)) for group, names in listed} == {
        group: presets(group) for group in (*KINDS, "model")
    }
