import pytest

from pipeline.errors import UsageError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (" a", [" a"]),
        ('["a", "b"]', ['["a", "b"]']),
        (4, ["4"]),
        ([" a", 2, [5, 6], "", None], [" a", "2", [5, 6], "", ""]),
        ([0.5, 1.5], ["0.5", "1.5"]),
    ],
)
def test_json_gives_one_or_a_list(read, value, expected):
    assert read([{"prompt": "q", "c": value}], continuations="c").samples[0].continuations == expected


def test_a_cell_keeps_its_spaces_and_may_hold_a_json_list(read):
    sheet = 'prompt,c\nq, a \nq,"["" a"", ""b""]"\nq,"{""a"": 1}"\nq,[sic]\n'
    found = [sample.continuations for sample in read(sheet, "rows.csv", continuations="c").samples]
    assert found == [[" a "], [" a", "b"], ['{"a": 1}'], ["[sic]"]]
    assert "as Python prints it" in read("prompt,c\nq,['a' 'b']\n", "rows.csv", continuations="c").samples[0].error


def test_numbers_are_token_ids_only_in_a_column_that_says_so(read):
    rows = [{"prompt": "q", "token_ids": [5, 6], "choices": {"text": [5, 6]}}]
    assert read(rows, continuations="token_ids").samples[0].continuations == [[5, 6]]
    assert "may be token ids or answers" in read(rows, continuations="choices.text").samples[0].error


@pytest.mark.parametrize(
    ("row", "code"),
    [
        ({"prompt": "q", "c": None}, "empty_continuation"),
        ({"prompt": "q", "c": []}, "empty_continuation"),
        ({"prompt": "q", "c": {"text": ["a"]}}, "bad_prompt"),
        ({"prompt": "q", "c": ["a", True]}, "bad_prompt"),
        ({"prompt": "q", "c": [["a"]]}, "bad_prompt"),
        ({"turns": ["q", "r"], "c": "a"}, "bad_prompt"),
    ],
)
def test_what_cannot_be_scored_is_the_rows_error(read, row, code):
    assert read([row], continuations="c").prompts == [code]


def test_all_rows_may_share_one_prompt_also_in_a_sheet_with_a_title(read):
    [sample] = read("Essays\nid;text\na;b, c\n", "rows.csv", continuations="text", template="<s>", chat=False).samples
    assert (sample.id, sample.text, sample.continuations) == ("a", "<s>", ["b, c"])


def test_the_column_must_exist_and_is_not_taken_for_the_prompt(read):
    with pytest.raises(UsageError, match=r"dataset\.continuations names 'c', but .* has no such column"):
        read([{"prompt": "q"}], continuations="c")
    with pytest.raises(UsageError, match=r"has no column named prompt, .*question, prompt_token_ids"):
        read([{"text": "a"}], continuations="text")
