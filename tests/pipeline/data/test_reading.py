import pytest

from tests.support.sources import assistant, user

SYSTEM = {"role": "system", "content": "s"}
CHAT = [SYSTEM, user("q1"), assistant("old 1"), user("q2"), assistant("old 2")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[message["role"]], "value": message["content"]} for message in CHAT]


@pytest.mark.parametrize("row", [{"messages": CHAT}, {"conversations": SHAREGPT}, {"messages": CHAT[:-1]}])
def test_a_chats_last_answer_is_made_anew_or_all_of_them(read, row):
    assert read([row]).samples[0].turns == [CHAT[:-1]]
    assert read([row], regenerate="all").samples[0].turns == [[SYSTEM, user("q1")], [user("q2")]]
    assert read([row], regenerate="all", turns=1, system="unused").samples[0].turns == [[SYSTEM, user("q1")]]


def test_a_greeting_before_the_first_question_is_kept(read):
    chat = [assistant("Hello"), user("q1")]
    assert read([{"messages": chat}], regenerate="all").samples[0].turns == [chat]


def test_a_tool_call_is_kept_as_history_and_cannot_be_made_anew(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    rows = [{"messages": [user("q"), call, {"role": "tool", "content": "42"}]}]
    assert read(rows).samples[0].turns[0][1] == call | {"content": ""}
    assert read(rows, regenerate="all").prompts == ["bad_chat"]


def test_a_column_stored_whole_is_not_taken_for_one_conversation(read):
    assert read([{"text": ["a", "b"]}]).prompts == ["bad_prompt"]


def test_a_number_that_was_saved_as_text_is_that_number_where_a_setting_wants_one(read):
    (sample,) = read([{"prompt": "a", "sampling": {"n": "2", "top_p": "0.5", "stop": "7", "top_k": "1,5"}}]).samples
    assert sample.sampling == {"n": 2, "top_p": 0.5, "stop": "7", "top_k": "1,5"}


def test_turns_and_system(read):
    (sample,) = read([{"turns": ["a", "b", "c"]}], turns=2, system="s").samples
    assert sample.turns == [[SYSTEM, user("a")], [user("b")]]


def test_without_chat_a_prompt_is_raw_and_a_conversation_is_an_error(read):
    raw, *talks = read([{"prompt": " a"}, {"turns": ["a", "b"]}, {"messages": CHAT}], chat=False).samples
    assert (raw.text, raw.turns) == (" a", [])
    assert all("dataset.chat is false" in talk.error for talk in talks)


@pytest.mark.parametrize(
    ("row", "outcome"),
    [
        ({"messages": [user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])]}, "a\nb"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, "unsupported"),
        ({"messages": [user(None)]}, "bad_prompt"),
        ({"messages": ["a"]}, "bad_prompt"),
        ({"messages": "a"}, "bad_prompt"),
        ({"messages": [SYSTEM, assistant("a")]}, "empty_prompt"),
        ({"conversations": [{"from": "Alice", "value": "a"}]}, "bad_prompt"),
        ({"prompt": "a", "turns": ["b"]}, "bad_prompt"),
        ({"prompt": "a", "sampling": 5}, "bad_setting"),
    ],
)
def test_an_odd_row_is_read_or_holds_an_error(read, row, outcome):
    assert read([{"prompt": "fine"}, row]).prompts == ["fine", outcome]
