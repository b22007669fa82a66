import csv
import io

import pytest

from pipeline.errors import UsageError
from tests.support.sources import read_path

TABLE = [
    ["id", "Product name", "note"],
    ["007", "Grüße, €5; “tea”", "NA"],
    ["1e5", 'Two\nlines with "quotes"', "2026-01-02"],
    ["NA", "1e5", ""],
]
TEMPLATE = "{{ product_name }}/{{ note }}"


def sheet(rows=TABLE, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


SAVED = {
    "clean": sheet(),
    "BOM": "\ufeff" + sheet(),
    "semicolons": sheet(delimiter=";"),
    "pipes": sheet(delimiter="|"),
    "UTF-16 with tabs": sheet(delimiter="\t").encode("utf-16"),
    "Windows-1252": sheet(delimiter=";").encode("cp1252"),
    "Mac": sheet().replace("\n", "\r").encode("macroman"),
    "CRLF": sheet().replace("\n", "\r\n"),
    "all quoted": sheet(quoting=csv.QUOTE_ALL),
    "spaces after commas": sheet(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "sep line": "sep=;\n" + sheet(delimiter=";"),
    "title": "Our products, autumn\n\n" + sheet(delimiter=";"),
    "padded title": sheet([["Note", "", ""], *TABLE]),
    "export details": sheet([["Exported", "today"], ["By", "me"], *TABLE]),
    "empty rows": sheet([[], TABLE[0], ["", "", ""], *TABLE[1:3], [" "], TABLE[3], ["", "", ""]]),
    "trailing separators": sheet([[*row, *[""] * 16_000] for row in TABLE]),
    "header again": sheet(TABLE[:2]) + "\ufeff" + sheet([TABLE[0], *TABLE[2:]]),
    "code fence": f"```csv\n{sheet()}```\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_sheet_however_it_is_saved_gives_its_cells_as_they_are_written(read, way):
    found = read(SAVED[way], "a.csv", template=TEMPLATE)
    assert found.ids == ["007", "1e5", "NA"]
    assert found.prompts == [f"{name}/{note}" for _, name, note in TABLE[1:]]
    assert found.inputs == [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]


def test_a_single_column_keeps_its_separators(read):
    prompts = ["Hello, you; there", "text, question", "a\tb"]
    assert read("\n".join(["Prompt", *prompts, '"x, ""y"""']), "a.csv").prompts == [*prompts, 'x, "y"']


def test_a_tsv_without_quoting_keeps_its_quotes(read):
    assert read('id\tprompt\n1\t"Go", she said\n2\t"b"\n', "a.tsv").prompts == ['"Go", she said', '"b"']


def test_spaces_around_a_cell_stay_in_the_input_and_in_a_raw_prompt(read):
    found = read("id,prompt\n 1 , a \n", "a.csv")
    assert (found.ids, found.prompts, found.inputs) == (["1"], ["a"], [{"id": " 1 ", "prompt": " a "}])
    assert read("id,prompt\n1, a \n", "a.csv", chat=False).prompts == [" a "]


def test_cells_can_hold_a_chat_and_settings_as_json(read):
    rows = [["messages", "sampling"], ['[{"role": "user", "content": "a"}]', '{"seed": 5, "top_p": 0.5}'], ["[]", ""]]
    first, second = read(sheet(rows), "a.csv").samples
    assert (first.turns[0][0]["content"], first.seed, first.sampling) == ("a", 5, {"top_p": 0.5})
    assert second.error.startswith("empty_prompt")


def test_files_with_different_columns_get_one_type(tmp_path):
    (tmp_path / "a.csv").write_text(",prompt\n0,x\n")
    (tmp_path / "b.tsv").write_text("more\tprompt\nm\ty\n")
    assert read_path(tmp_path).inputs == [
        {"column_1": "0", "prompt": "x", "more": None},
        {"column_1": None, "prompt": "y", "more": "m"},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,prompt\n1,"a\nb"\n2,c,d\n', r"line 4 of .*a\.csv: it has 3 cells, and the header has 2"),
        ("id,prompt\n1,c,d\n2,e,f\n", "line 2 .* 3 cells"),
        ('id,prompt\n1,a\n2,"open\n3,c\n', "line 3 .* closing quote"),
        ("sep=;\nprompt\n1;a\n", "line 2 .* holds ';'"),
        ("prompt,prompt\na,b\n", "several columns named 'prompt'"),
        ("sku;body\n1;a, b, c\n", "It has: sku, body"),
        (",kind,body\n0,text,a\n1,text,b\n", "It has: column_1, kind, body"),
        ("kind,body\nimage,a\ntext,b\nimage,c\n", "It has: kind, body"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content, "a.csv")


@pytest.mark.parametrize(
    ("template", "prompts"), [(None, "xyz"), ("{{ row | list | join('') }}", ["promptn", "prompt", "nPrompt"])]
)
def test_rows_mean_the_same_from_their_stored_input_when_files_and_rows_lack_columns(tmp_path, template, prompts):
    (tmp_path / "a.csv").write_text("prompt,n\nx,1\ny\n")
    (tmp_path / "b.csv").write_text("Prompt,n\nz,2\n")
    assert read_path(tmp_path, template=template).prompts == list(prompts)  # which compares both readings
