"""docs/configuration.md against the config classes."""

import json
import re

from pipeline.job.compose import choices_of, key_types
from pipeline.job.job_config import CHOICES, PLAIN_GROUPS, JobConfig, SamplingConfig
from tests.support.jobs import ROOT

PAGE = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
TYPES = {int: "integer", float: "number", bool: "boolean", str: "text", list: "list", dict: "object"}


def described(key, kind, key_type):
    name = key.rpartition(".")[2]
    default = SamplingConfig().params().as_json()[name] if kind is SamplingConfig else getattr(kind, name, None)
    shown = "" if default in (None, "", [], {}) else default if isinstance(default, str) else json.dumps(default)
    return TYPES[key_type.kind], shown


def test_the_reference_has_every_key_with_its_type_its_default_and_the_choices_that_have_it():
    expected = {key: (*described(key, JobConfig, kind), []) for key, kind in key_types({}).items()}
    for group, kinds in (CHOICES | {group: {"": kind} for group, kind in PLAIN_GROUPS.items()}).items():
        keys = {choice: key_types({group: kind}) for choice, kind in kinds.items()}
        for choice, kind in kinds.items():
            for key in keys[choice].keys() - key_types({}).keys():
                owners = [other for other in kinds if key in keys[other]]
                expected[key] = (*described(key, kind, keys[choice][key]), [] if owners == list(kinds) else owners)
    rows = re.findall(r"^\| `([\w.]+)` \| (\w+) \| `?(.*?)`? \| \S.*?\. \|(.*)$", PAGE, re.MULTILINE)
    assert {key: (kind, default, re.findall("`(.*?)`", only)) for key, kind, default, only in rows} == expected


def test_the_reference_has_every_choice():
    listed = re.findall(r"^## (\w+)\n\nChoices: (.*)$", PAGE, re.MULTILINE)
    assert {group: sorted(re.findall("`(.*?)`", names)) for group, names in listed} == {
        group: choices_of(group) for group in (*CHOICES, "model")
    }
