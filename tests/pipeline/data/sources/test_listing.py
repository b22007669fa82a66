import pytest

from pipeline.data.store.location import Location
from pipeline.errors import UsageError
from tests.support.sources import read_path

NAMES = ["b.txt", "a/z.txt", "a/deep/y.TXT", "c [1].txt", "spark.txt/part-0.txt"]
NO_INPUT = ["README.md", "_SUCCESS", ".b.txt", "~$b.txt", ".git/x.txt", "out/manifest.json", "out/stats/x.json"]


@pytest.fixture
def folder(tmp_path):
    for name in NAMES + NO_INPUT:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("", sorted(NAMES)),
        ("**", sorted(NAMES)),
        ("*.txt", ["b.txt", "c [1].txt", "spark.txt/part-0.txt"]),
        ("a/**/*.txt", ["a/z.txt"]),
        ("?/*/*", ["a/deep/y.TXT"]),
        ("c [1].txt", ["c [1].txt"]),
    ],
)
def test_a_folder_or_a_glob_gives_its_data_files_in_the_order_of_their_paths(folder, pattern, names):
    assert read_path(folder / pattern).prompts == names


def test_a_url_can_be_a_folder_or_a_glob():
    for name in ("b", "a"):
        Location.of(f"memory://listing/in/{name}.txt").write(name.encode())
    assert read_path("memory://listing/in").prompts == ["a", "b"]
    assert read_path("memory://listing/*/b.*").prompts == ["b"]


def test_files_of_several_formats_are_refused_until_one_is_chosen(folder):
    (folder / "x.csv").write_text("prompt\nfrom the sheet")
    with pytest.raises(UsageError, match=r"several formats.*x\.csv"):
        read_path(folder)
    assert read_path(folder, format="csv").prompts == ["from the sheet"]


def test_a_glob_that_matches_nothing_is_refused(folder):
    with pytest.raises(UsageError, match=r"\*\.parquet, where no"):
        read_path(folder / "*.parquet")
