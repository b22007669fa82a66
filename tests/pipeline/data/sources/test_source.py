import pytest

from pipeline.data.config import FileConfig
from pipeline.data.sources.source import open_source
from pipeline.errors import UsageError


@pytest.fixture
def read(tmp_path):
    def read(content, **keys):
        (tmp_path / "rows.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        source = open_source(FileConfig(path=str(tmp_path / "rows.jsonl"), **keys))
        return [source.reading.sample(number, row.values) for number, row in enumerate(source.rows)]

    return read


def user(text):
    return {"role": "user", "content": text}


def test_ids_keep_their_spelling_through_a_bom_blank_lines_and_crlf(read):
    lines = [f'{{"id": {name}, "prompt": "a\u2028b"}}' for name in ("1.10", "1e5", '"007"', "7")]
    samples = read("\ufeff" + "\r\n\r\n".join(lines))
    assert [sample.id for sample in samples] == ["1.10", "1e5", "007", "7"]
    assert samples[0].turns == [[user("a\u2028b")]]


def test_limit_turns_and_system(read):
    (sample,) = read('{"turns": ["a", "b", "c"]}\nnot reached', limit=1, turns=2, system="s")
    assert sample.turns == [[{"role": "system", "content": "s"}, user("a")], [user("b")]]


def test_a_chats_old_last_answer_is_dropped(read):
    (sample,) = read('{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}')
    assert sample.turns == [[user("a")]]


def test_without_chat_a_prompt_is_raw_and_a_conversation_is_an_error(read):
    raw, talk = read('{"prompt": " a"}\n{"turns": ["a", "b"]}', chat=False)
    assert (raw.text, raw.turns) == (" a", [])
    assert "dataset.chat is false" in talk.error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n\n{"prompt": ', r"line 3 of .*rows.jsonl as JSON"),
        ('{"prompt": "a"}\n[1]', "line 2 .* must be an object"),
        (b'{"prompt": "\xff"}', "line 1 .* not UTF-8"),
        ("\n", "has no rows"),
        ('{"body": "a"}', "It has: body"),
        ('{"id": 1, "prompt": "a"}\n{"prompt": "b"}', "dataset.id=none"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_its_place(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)
