"""What the README and the manual point to exists."""

import re
from pathlib import Path

import pytest

from pipeline.job.job_config import GROUPS, KINDS
from tests.support.keys import schema_for

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = "benchmarks|conf|docs|drafters|jobs|kernels|pipeline|reprise|tests"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_defined(name):
    """A module, or a name that stands in one."""
    parts = name.split(".")
    root = ROOT / "kernels" if parts[0] == "reprise_kernels" else ROOT
    for cut in range(len(parts), 0, -1):
        module = root.joinpath(*parts[:cut])
        for file in filter(Path.is_file, (module.with_suffix(".py"), module / "__init__.py")):
            return all(re.search(rf"\b{part}\b", file.read_text("utf-8")) for part in parts[cut:])
    return False


@each_page
def test_every_relative_link_has_its_file_and_its_heading(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"


@each_page
def test_every_path_and_module_exists(page):
    text = prose(page)
    paths = re.findall(rf"[` ]((?:{FOLDERS})/[\w./@-]*)(?=[` ])", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    names = re.findall(r"(?:`|-m )((?:benchmarks|drafters|pipeline|reprise_kernels|tests)(?:\.[a-zA-Z_]\w*)+)", text)
    names += re.findall(r"python -m ((?:benchmarks|pipeline)(?:\.[a-z_]+)+)", page.read_text("utf-8"))
    assert [name for name in names if not name.endswith((".md", ".COMMAND")) and not is_defined(name)] == []


@each_page
def test_every_key_and_make_target_exists(page):
    keys = {key for group in KINDS for kind in KINDS[group] for key in schema_for(group, kind).types}
    keys.add("sampling.seed")  # only a row has it
    assert set(re.findall(rf"`((?:{'|'.join(GROUPS)})\.[a-z_]+)[`=]", prose(page))) - keys == set()
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)[` \n]", page.read_text("utf-8"), re.MULTILINE)) <= set(targets)


def test_every_error_code_of_a_row_is_listed():
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("pipeline/**/*.py"))
    codes = set(re.findall(r'RowError\(\s*"(\w+)"', source)) | {"crashed", "earlier_turn"}
    table = re.search(r"^## Errors of a row$(.*?)^## ", prose(ROOT / "docs/inputs.md"), re.MULTILINE | re.DOTALL)[1]
    assert {
        code for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for code in re.findall(r"\w+", cell)
    } == codes
