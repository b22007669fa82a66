import io
import json
import random

import pytest

from pipeline.data.limits import MAX_NESTING, MAX_ROW_CHARS
from pipeline.data.sources import json_rows
from pipeline.errors import UsageError

ROWS = [{"ID": "007", "Prompt": "Grüße\u2028🙂", "x": [1.5, None, True, -1e30]}, {"id": 8, "prompt": 'a\n"b"\\'}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
FORMS = {
    "lines": "\n".join(LINES),
    "blank lines and CRLF": "\r\n \r\n".join(LINES) + "\r\n",
    "CR": "\r".join(LINES),
    "appended files": "".join(f"\ufeff{line}\n" for line in LINES),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "trailing comma": f"[{LINES[0]},\n{LINES[1]},\n]",
    "comment and fence": "```json\n// rows [2]\n" + "\n".join(LINES) + "\n```",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_save_the_rows_gives_the_same(read, form, encoding):
    found = read(FORMS[form].encode(encoding))
    assert (found.ids, found.prompts) == (["007", "8"], ["Grüße\u2028🙂", 'a\n"b"\\'])
    assert list(map(json.loads, found.inputs)) == ROWS


@pytest.mark.parametrize("form", FORMS)
def test_a_chunk_may_end_anywhere(form, monkeypatch):
    text = FORMS[form].replace("\r", "\n")
    places = [row.place for row in json_rows.read_json(io.StringIO(text), "a")]
    for size in range(1, len(text) + 1):
        monkeypatch.setattr(json_rows, "_CHUNK_CHARS", size)
        rows = list(json_rows.read_json(io.StringIO(text), "a"))
        assert [(row.values, row.place) for row in rows] == list(zip(ROWS, places, strict=True))


def test_a_damaged_array_is_refused_or_read_as_json_reads_it():
    dice, text = random.Random(0), json.dumps(ROWS)
    for _ in range(2000):
        place = dice.randrange(1, len(text))
        damaged = text[:place] + dice.choice(["", '"', "}", "\\", "0"]) + text[place + dice.choice([1, 5, 999]) :]
        try:
            expected = json.loads(damaged)
        except ValueError:
            expected = None
        try:
            found = [row.values for row in json_rows.read_json(io.StringIO(damaged), "a")]
        except UsageError:
            found = None
        assert found == expected or (expected is None and found == ROWS), damaged


def test_numbers_reach_the_id_the_prompt_and_the_input_as_they_are_written(read):
    values = ["1.10", "1e5", '"007"', "7"]
    lines = [f'{{"id": {value},  "prompt": {value}}}' for value in values]
    found = read("\n".join(lines))
    assert found.ids == found.prompts == ["1.10", "1e5", "007", "7"]
    assert found.inputs == lines
    assert read("\n".join(lines), template="{{ prompt }}!").prompts == ["1.10!", "1e5!", "007!", "7!"]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (b'{"prompt": ', r"line 3 of .*rows\.jsonl as JSON"),
        (b'{"prompt": "a"\n{"prompt": "b"}', "line 3 .* in line 4"),
        (b"{'prompt': 'a'}", "line 3 .* double quotes"),
        (b"[1]", "line 3 .* must be an object"),
        (b'{"prompt": "\xff"}', "line 3 .* not UTF-8"),
        (b'{"x": ' + b"9" * 5000 + b"}", "line 3 .* thousands of digits"),
        (b'{"x": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", "line 3 .* nest up to 100"),
        (b'{"x": ' + b"[" * 100_000, "line 3 .* nest up to 100"),
        (b'{"x": "' + b"a" * MAX_ROW_CHARS + b'"}', "line 3 .* up to 16,777,216 characters"),
    ],
    ids=range(9),
)
def test_a_row_that_cannot_be_parsed_is_named_by_its_line(read, last, message):
    with pytest.raises(UsageError, match=message):
        read(b'{"prompt": "a"}\n\n' + last)


def test_an_array_that_was_cut_between_two_rows_is_refused(read):
    with pytest.raises(UsageError, match="ends before its array"):
        read('[{"prompt": "a"},\n')
