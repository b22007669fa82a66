import os
import shutil
import subprocess
import venv

import pytest

from tests.support.jobs import ROOT

# Stands in for `python -m venv`. Its interpreter and its uv do nothing but note their words.
VENV = """#!/bin/sh
echo "$*" >> made; rm -rf .venv; mkdir -p .venv/bin
printf '#!/bin/sh\\necho "$*" >> "$(basename "$0").calls"\\n' | tee .venv/bin/python > .venv/bin/uv
chmod +x .venv/bin/*
"""


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "python3").write_text(VENV)
    (tmp_path / "python3").chmod(0o755)
    return tmp_path


def make(clone, target, **environment):
    """Returns the words of each call of uv so far."""
    subprocess.run(["make", target, "PYTHON=./python3"], cwd=clone, env=os.environ | environment, check=True)
    return [line.split() for line in (clone / "uv.calls").read_text().splitlines()]


@pytest.mark.parametrize("target", ["run", "setup"])
@pytest.mark.parametrize("left", ["no pip", "a dangling link", "a sound environment"])
def test_the_environment_is_made_anew_only_if_it_is_broken(clone, left, target):
    if left == "no pip":
        venv.create(clone / ".venv", symlinks=True)
    else:
        subprocess.run(["./python3"], cwd=clone, check=True)
        (clone / "made").unlink()
    if left == "a dangling link":
        (clone / ".venv/bin/python").unlink()
        (clone / ".venv/bin/python").symlink_to("gone")
    assert make(clone, target)
    assert (clone / "made").exists() == (left != "a sound environment")


def test_a_job_needs_no_dev_packages_and_nothing_is_installed_twice(clone):
    [for_a_job] = make(clone, "run")
    assert "dev" not in " ".join(for_a_job)
    assert "pipeline.run" in (clone / "python.calls").read_text()
    _, for_tests = make(clone, "setup")
    assert for_tests[-2:] == ["--extra", "dev"]
    assert make(clone, "run") == make(clone, "setup") == [for_a_job, for_tests]


@pytest.mark.parametrize("folders", [[], ["/wheels"], ["/wheels", "/more"]])
def test_uv_looks_for_wheels_where_pip_does(clone, folders):
    for words in make(clone, "setup", PIP_FIND_LINKS=" ".join(folders)):
        assert [word.partition("=")[2] for word in words if word.startswith("--find-links")] == folders
