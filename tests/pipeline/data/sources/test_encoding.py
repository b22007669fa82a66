# ruff: noqa: RUF001
import pytest

from pipeline.data.sources import streams
from pipeline.errors import UsageError

ENGLISH = [f"Name {number} things that a traveller should pack for a week in the mountains." for number in range(400)]
WESTERN = [
    *("Café", "à bientôt", "Perché è così?", "£20", "5 µm", "© 2020", "It’s “fine” – really…", "O fluxo já está aí"),
    *("Grüße aus München für 5 €", "¿Dónde está el niño?", "\x1b[32mZoë\x1b[0m", "Zoë\0", "5 °C or 9 °C"),
    *("Traduis «\xa0été\xa0» en anglais.", "Brand™®©", "¡¡¡Hola!!!", "É só isso “…”", "Größe ¿“Él” o “el”?"),
]
OTHERS = [
    ("cp1251", "Привет"),
    ("cp1251", "Почему небо синее? Объясни это ребёнку."),
    ("koi8-r", "Почему небо синее? Объясни это ребёнку."),
    ("cp932", "こんにちは"),
    ("cp932", "空はなぜ青いのですか。子供にも分かるように説明してください。"),
    ("gb18030", "天空为什么是蓝色的？请用孩子能听懂的话解释。"),
    ("cp949", "하늘은 왜 파란가요? 아이에게 설명해 주세요."),
    ("cp1253", "Γιατί είναι μπλε ο ουρανός;"),
]
SURROUNDINGS = pytest.mark.parametrize("before", [[], ENGLISH], ids=["alone", "after English rows"])


def sheet(prompts, line_end="\r\n"):
    return line_end.join(["id,prompt", *(f"{number},{prompt}" for number, prompt in enumerate(prompts)), ""])


@SURROUNDINGS
@pytest.mark.parametrize(("encoding", "line_end"), [("cp1252", "\r\n"), ("cp1252", "\n"), ("mac-roman", "\r")])
def test_western_text_is_read_with_a_warning(read, caplog, encoding, line_end, before):
    for text in WESTERN:
        assert read(sheet([*before, text], line_end).encode(encoding), "a.csv").prompts == [*before, text]
    assert caplog.text.count(f"is read as {encoding}. If it is not, set dataset.encoding") == len(WESTERN)


@SURROUNDINGS
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_read_without_a_warning_whatever_it_holds(read, caplog, encoding, before):
    misleading = ['<meta charset="windows-1251">', '<meta charset="windows-1251"> é', "\x1b$B", "Ã©", "上不🙂ß"]
    for text in [*WESTERN, *(text for _, text in OTHERS), *misleading]:
        assert read("\n".join([*before, text]).encode(encoding), "a.txt").prompts == [*before, text]
    assert "dataset.encoding" not in caplog.text


@SURROUNDINGS
@pytest.mark.parametrize(("encoding", "text"), OTHERS)
def test_another_encoding_is_refused_with_the_key_that_reads_it(read, encoding, text, before):
    content = sheet([*before, text]).encode(encoding)
    for name in ("a.csv", "a.txt"):
        with pytest.raises(UsageError, match=rf"{name} is not UTF-8.* set dataset\.encoding={encoding}\."):
            read(content, name)
    assert read(content, "a.csv", encoding=encoding).prompts == [*before, text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_encoding_is_found_wherever_the_head_of_the_file_ends(read, monkeypatch, encoding):
    for size in range(8, 60):
        monkeypatch.setattr(streams, "HEAD_BYTES", size)
        assert read(("text\n" + "é🙂\n" * 20).encode(encoding), "a.csv").prompts == ["é🙂"] * 20


def test_a_byte_past_the_head_that_is_not_utf_8_is_refused_by_its_line(read, monkeypatch):
    monkeypatch.setattr(streams, "HEAD_BYTES", 64)
    with pytest.raises(UsageError, match=r"line 402 of .*dataset\.encoding"):
        read(sheet([*ENGLISH, "Café"]).encode("cp1252"), "a.csv")
