"""`exact`, with the right answers and the categories that it reads."""

import hashlib

import pyarrow.parquet as pq
import pytest

from pipeline.errors import UsageError
from pipeline.grading.columns import check_columns, right_answers, values_of
from pipeline.grading.grader_config import ExactConfig
from tests.support.forging import edit_json
from tests.support.grading import column, graded, stored_run, summary_of


def test_exact_compares_the_stripped_text(tmp_path):
    long = "x" * 5000
    rows = [({"Answer": "Paris"}, [" Paris\n", "paris", "", None]), ({"answer": long}, [long, long + "y", "é", "é"])]
    graded(stored_run(tmp_path, rows), ExactConfig())
    assert column(tmp_path, "score") == [1, 0, 0, None, 1, 0, 0, 0]
    extracted = column(tmp_path, "extracted")
    assert extracted[:4] == ["Paris", "paris", None, None]
    assert extracted[4] != extracted[5]
    assert len(extracted[4]) < 300
    assert summary_of(tmp_path)["ungraded_by_cause"] == {"row_error": 1}


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [(r"\d+", "5"), (r"is (\d+)", "4"), (r"was (\d+)|is (\d+)", "4"), (r"(?i)IT (?:IS)", "it is"), ("none", None)],
)
def test_the_last_match_counts(tmp_path, pattern, wanted):
    stored_run(tmp_path, [({"answer": 4}, ["It is 3. No, it is 4, not 5."])])
    graded(tmp_path, ExactConfig(extract=pattern))
    assert (column(tmp_path, "extracted"), column(tmp_path, "score")) == ([wanted], [float(wanted == "4")])


@pytest.mark.parametrize(
    ("cell", "wanted"),
    [
        ("0", ["0"]),
        ("100", ["100"]),
        ("1.10", ["1.10"]),
        ("18.0", ["18.0", "18"]),
        ("1e-05", ["0.00001"]),
        ("false", ["False", "false"]),
        ('"Half of 36 is 18.\\n#### 18"', ["18"]),
        ('"Half of 36 is 18.\\r\\n#### 18\\r\\n"', ["18"]),
        ('["NYC", " New York ", null]', ["NYC", "New York"]),
        ('"[1, 2]"', ["[1, 2]"]),
        *((nothing, []) for nothing in ("null", "NaN", '" "', "[]", '{"a": 1}')),
    ],
)
def test_right_answers_are_read_as_datasets_have_them(cell, wanted):
    assert right_answers(values_of(f'{{"meta": {{"gold": {cell}}}}}'), "meta.gold") == wanted


def test_a_parsed_run_is_graded_by_its_answers_and_not_by_its_reasoning(tmp_path):
    stored_run(tmp_path, [({"answer": 4}, ["<think>3</think>4", "<think>4"])])
    part = tmp_path / "data/part-00000000.parquet"
    pq.write_table(pq.read_table(part).append_column("answer", [["4", ""]]), part)
    sha256 = hashlib.sha256(part.read_bytes()).hexdigest()
    edit_json(tmp_path / "stats/part-00000000.json", lambda stats: stats.update(sha256=sha256))
    assert column(graded(tmp_path, ExactConfig(extract=r"\d")), "extracted") == ["4", None]


def test_a_row_without_a_right_answer_gets_null_scores(tmp_path):
    graded(stored_run(tmp_path, [({"category": "b"}, ["1"]), ({"answer": 1, "category": 7}, ["1"])]), ExactConfig())
    summary = summary_of(tmp_path)
    assert (column(tmp_path, "score"), summary["ungraded_by_cause"]) == ([None, 1], {"no_right_answer": 1})
    assert {name: group["mean"] for name, group in summary["by_category"].items()} == {"7": 1, "b": None}


@pytest.mark.parametrize("key", ["answer", "category"])
def test_a_column_that_no_row_fills_is_refused_with_those_that_there_are(key):
    rows = [{"question": "?", "answer": 1}, {"answer": 2, "gold": None}]
    with pytest.raises(UsageError, match=rf"grader.{key} names the column `gold`.*\(question, answer, gold\)"):
        check_columns(ExactConfig(**{key: "gold"}), rows)
    check_columns(ExactConfig(**{key: "gold"}), [*rows, {"gold": "x"}])
