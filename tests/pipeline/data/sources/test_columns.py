import pytest

from pipeline.errors import UsageError
from tests.support.sources import assistant, user


@pytest.mark.parametrize(
    ("row", "name", "prompt", "said"),
    [
        ({"PROMPT": "a", "text": "b", "Id": 4}, "4", "a", "`PROMPT`, and ids from `Id`"),
        ({"Question": "a", "text": "b", "Question ID": "q"}, "q", "a", "`Question`, and ids from `Question ID`"),
        ({"text": "a", "custom_id": "c", "seed": 1}, "c", "a", "`text`, and ids from `custom_id`"),
        ({"Instruction": "a", "Input": "b", "output": "c", "text": "d"}, "0", "a\n\nb", "`Instruction` with `input`"),
        ({"instruction": "a", "input": ""}, "0", "a", "ids from the rows' numbers"),
        ({"conversations": [{"from": "human", "value": "a"}]}, "0", "a", "`conversations`"),
        ({"prompt": [user("a")]}, "0", "a", "`prompt`"),
        ({"prompt": "a", "messages": [user("a"), assistant("b"), user("c")]}, "0", "c", "`messages`"),
    ],
)
def test_columns_are_found_by_their_usual_names_and_named(read, caplog, row, name, prompt, said):
    caplog.set_level("INFO", "pipeline")
    found = read([row])
    assert (found.ids, found.prompts, found.samples[0].seed) == ([name], [prompt], None)
    assert said in caplog.text


def test_a_row_without_its_prompt_does_not_fall_back_on_another_column(read):
    assert read([{"prompt": "a"}, {"prompt": None, "text": "b"}]).prompts == ["a", "empty_prompt"]


def test_nested_fields_can_be_named(read):
    found = read([{"meta": {"Key": 7}, "problem": {"text": "a"}}], id="meta.key", prompt="problem.text")
    assert (found.ids, found.prompts) == (["7"], ["a"])


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([{"body": "a", "sku": 1}], {}, "It has: body, sku. Name the column with dataset.prompt"),
        ([{"prompt": "a", "turns": ["b"]}], {}, "names do not tell. It has: prompt, turns"),
        ([{"custom_id": "a", "body": {}}], {}, "dataset=openai-batch"),
        ([{"prompt": "a"}], {"prompt": "body"}, "dataset.prompt names 'body'.* It has: prompt"),
        ([{"id": 1, "prompt": "a"}, {"prompt": "b"}], {}, "dataset.id=none"),
    ],
)
def test_when_it_cannot_tell_it_lists_the_columns(read, rows, keys, message):
    with pytest.raises(UsageError, match=message):
        read(rows, **keys)
