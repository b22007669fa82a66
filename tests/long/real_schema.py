"""Constrained output on the real model: `pytest -s tests/long/real_schema.py`, a minute or two."""

import json

import jsonschema

from pipeline.data.store.reader import open_run
from pipeline.run import main

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["calm", "curious", "cross"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
    },
    "required": ["name", "age", "mood", "hobbies"],
    "additionalProperties": False,
}


def test_two_hundred_completions_validate_and_do_not_depend_on_the_drafter(tmp_path):
    rows = tmp_path / "rows.jsonl"
    trades = ["baker", "sailor", "teacher", "painter", "farmer", "judge", "pilot", "nurse"]
    rows.write_text("".join(json.dumps({"prompt": f"Describe a {trade} as JSON."}) + "\n" for trade in trades))
    job = ["dataset=file", f"dataset.path={rows}", "executor=local", "tracking=none", "sampling.n=25"]
    job += ["sampling.temperature=1", "sampling.max_tokens=80", f"sampling.json_schema={json.dumps(SCHEMA)}"]
    for drafter in ("suffix", "none"):
        assert main([*job, f"drafter={drafter}", f"output.dir={tmp_path / drafter}"]) == 0
    drafted, plain = open_run(tmp_path / "suffix"), open_run(tmp_path / "none")
    assert drafted.summary["digest"] == plain.summary["digest"]
    assert drafted.summary["num_accepted_tokens"] > 0
    stopped = [row["text"] for row in drafted.completions() if row["finish_reason"] == "stop"]
    print(f"{len(stopped)} of {drafted.summary['completions']} ended with stop, such as {stopped[0]}")
    assert len(stopped) > 150
    for text in stopped:
        jsonschema.validate(json.loads(text), SCHEMA)
