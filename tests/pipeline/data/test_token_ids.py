import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data.reading import Reading
from pipeline.verify import main as verify
from tests.support.engines import opened
from tests.support.sources import read_path
from tests.support.tiny import VOCABULARY

NAN = float("nan")


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt_token_ids": [1, 4093]}, {}),
        ({"Prompt Token IDs": [1, 4093], "prompt": None}, {}),
        ({"prompt": [1, 4093]}, {}),
        ({"prompt": [1, 4093]}, {"chat": False}),
        ({"input_ids": [1, 4093]}, {"prompt": "input_ids"}),
        ({"tokens": [1.0, 4093.0, NAN, None]}, {"prompt": "tokens"}),
        ({"x": {"input_ids": "[1, 4093]"}}, {"prompt": "x.input_ids"}),
        ({"input_ids": [0, 1, 4093, 0], "attention_mask": [0, 1, 1, 0]}, {"prompt": "input_ids"}),
        ({"x": {"input_ids": [0, 1, 4093], "attention_mask": [0, 1, 1]}}, {"prompt": "x.input_ids"}),
        ({"prompt": "text", "prompt_token_ids": [1, 4093]}, {"prompt": "prompt_token_ids"}),
    ],
)
def test_they_are_read_from_json(read, row, keys):
    [sample] = read([row], **keys).samples
    assert (sample.token_ids, sample.turns, sample.text, sample.error) == ([1, 4093], [], None, None)


def test_they_are_read_from_a_sheet_and_from_parquet(read, tmp_path):
    assert read('id;prompt_token_ids\na;" [1, 4093]"\n', "rows.csv").samples[0].token_ids == [1, 4093]
    pq.write_table(pa.table({"prompt_token_ids": pa.array([[1, 4093]], pa.list_(pa.uint16()))}), tmp_path / "a.parquet")
    assert read_path(tmp_path / "a.parquet").samples[0].token_ids == [1, 4093]


@pytest.mark.parametrize(
    ("row", "keys", "error"),
    [
        ({"prompt_token_ids": []}, {}, "empty_prompt: "),
        ({"prompt_token_ids": "1 2"}, {}, "bad_prompt: prompt_token_ids must be a list"),
        ({"prompt_token_ids": [[1, 2]]}, {}, "its item 0 is [1, 2]"),
        ({"prompt_token_ids": [1, True]}, {}, "its item 1 is True"),
        ({"prompt_token_ids": [1, 2.5]}, {}, "its item 1 is 2.5"),
        ({"prompt": [1, None, 2]}, {}, "its item 1 is None"),
        ({"prompt": [1]}, {"system": "Be brief."}, "cannot take dataset.system"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, {"prompt": "input_ids"}, "for each of the 2 input_ids"),
    ],
)
def test_what_is_no_list_of_ids_is_the_rows_error(read, row, keys, error):
    assert error in read([row], **keys).samples[0].error


def test_what_was_text_stays_text(read):
    rows = [{"prompt": "a", "prompt_token_ids": [1]}, {"turns": [1, 2]}, {"prompt": "[1, 2]"}]
    assert read(rows).prompts == ["a", "1", "[1, 2]"]
    assert read([{"question": "a", "prompt_token_ids": [1]}]).prompts == ["a"]
    assert Reading(None, rules_version=1).sample(0, {"prompt_token_ids": [1]}).error.startswith("empty_prompt")


def test_a_job_continues_ids_as_it_does_their_text_and_verifies(jobs, caplog):
    _, tokenizer = opened(jobs.model)
    texts, words = ["the sea<|end|>", "tea é"], ("sampling.n=2", "sampling.logprobs=0")
    as_text = jobs.run([{"prompt": text} for text in texts], "dataset.chat=false", *words)
    rows = [{"prompt_token_ids": tokenizer.encode(texts[0])}, {"prompt": tokenizer.encode(texts[1])}]
    rows += [{"prompt": [5, bad]} for bad in (VOCABULARY, -1, 2**32 + 5, 10**30)]
    rows += [{"prompt": "a", "prompt_token_ids": [5]}]
    with caplog.at_level(logging.WARNING):
        run = jobs.run(rows, *words, expect=3)
    assert "`prompt_token_ids` is not used where a row has another prompt (rows: 1)" in caplog.text
    for found, expected in zip(run.rows, as_text.rows, strict=False):
        assert found | {"input": None} == expected | {"input": None, "prompt": "<|start|>" + expected["prompt"]}
    assert [row["error"].partition(":")[0] for row in run.rows[4:12]] == ["unknown_token"] * 8
    assert verify([str(run.folder)]) == 0


def test_other_ids_with_the_same_text_are_not_reused(jobs):
    _, tokenizer = opened(jobs.model)
    merged, apart = (
        [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)]
        for texts in (["th"], ["t", "h"])
    )
    first = jobs.run([{"prompt": merged}, {"prompt": merged}])
    second = jobs.run([{"prompt": merged}, {"prompt": apart}], f"output.reuse={first.folder}")
    assert [row["prompt"] for row in second.rows] == ["th", "th"]
    assert second.summary["reused"] == 1
