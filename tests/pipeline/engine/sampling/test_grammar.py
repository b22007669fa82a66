import json
import re

import jsonschema
import pytest

from pipeline.engine.speculation.drafter_config import NgramConfig
from tests.support.engines import content, generate, make_engine, plainly, request

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "grün"]}, "size": {"type": "integer", "minimum": 3, "maximum": 99}},
    "required": ["colour", "size"],
    "additionalProperties": False,
}
CHOICES = ["a.b", 'say "hi"\\', "naïve 😀\n", "a.b|c*", "/x/ <|end|"]


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [
        ({"json_schema": SCHEMA}, lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))),
        ({"regex": r"id-[0-9]{2,4}/(left|right)"}, lambda text: re.fullmatch(r"id-[0-9]{2,4}/(left|right)", text)),
        ({"choices": CHOICES}, CHOICES.__contains__),
    ],
)
def test_outputs_keep_their_constraint_and_forced_tokens_are_drafted(tiny_model, constraint, holds):
    requests = [request([5, 6], seed, temperature=50, max_tokens=80, **constraint) for seed in range(60)]
    engine = make_engine(tiny_model, NgramConfig())
    found = generate(engine, requests)
    assert content(found) == plainly(tiny_model, requests)
    assert all(one.finish_reason == "stop" and holds(one.text) for one in found)
    assert len({one.text for one in found}) >= 5
    assert engine.counters.accepted_tokens > 0.4 * engine.counters.output_tokens
