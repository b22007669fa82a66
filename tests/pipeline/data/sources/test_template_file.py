import pytest

from pipeline import verify
from pipeline.errors import UsageError
from tests.support.sources import read_path


@pytest.fixture
def read(tmp_path):
    (tmp_path / "rows.csv").write_text("Report\n\nword\ntea\n")  # the template's columns tell which line is the header

    def read(content, **keys):
        if content is not None:
            (tmp_path / "prompt.jinja").write_bytes(content)
        return read_path(tmp_path / "rows.csv", template_file=str(tmp_path / "prompt.jinja"), **keys)

    return read


@pytest.mark.parametrize("content", ["Café:\n{{ word }}", "Café:\n{{ word }}\n", "\ufeffCafé:\r\n{{ word }}\r\n"])
def test_the_prompt_is_the_same_whichever_editor_saved_the_file(read, content):
    assert read(content.encode()).prompts == ["Café:\ntea"]


def test_only_the_last_line_break_is_dropped(read):
    assert read(b"{{ word }}\n\n").prompts == ["tea\n"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"prompt\.jinja, which does not exist"),
        ("Café {{ word }}".encode("cp1252"), "Save it as UTF-8"),
        (b"\n{{ word", r"prompt\.jinja: dataset\.template is broken at line 2"),
        (b"", r"dataset\.template names no column"),
    ],
)
def test_a_bad_file_is_refused_by_name(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize("key", ["prompt", "template"])
def test_another_key_for_the_prompt_is_refused(read, key):
    with pytest.raises(UsageError, match=rf"dataset\.{key} and dataset\.template_file each say"):
        read(b"{{ word }}", **{key: "word"})


def test_a_run_keeps_the_text_and_is_the_same_job_as_with_the_text_itself(jobs, tmp_path, capsys):
    rows, file = jobs.write([{"word": "tea"}]), tmp_path / "prompt.jinja"
    file.write_text("Say {{ word }}\n")
    run = jobs.run(rows, f"dataset.template_file={file}")
    file.write_text("Spell {{ word }}\n")
    jobs.run(rows, f"dataset.template_file={file}", folder=run.folder, expect=2)
    file.unlink()
    assert verify.main([str(run.folder)]) == 0
    jobs.run(rows, "dataset.template=Say {{ word }}", folder=run.folder)
    assert "Already finished" in capsys.readouterr().out
