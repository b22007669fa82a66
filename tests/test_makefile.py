import shutil
import subprocess
import venv

import pytest

from tests.support.jobs import ROOT

# Stands in for `python -m venv`, whose interpreter then does nothing but succeed.
VENV = '#!/bin/sh\necho "$*" >> made; rm -rf .venv; mkdir -p .venv/bin; ln -s "$(which true)" .venv/bin/python\n'


@pytest.mark.parametrize("left", ["no pip", "a dangling link", "a sound environment"])
def test_setup_makes_the_environment_anew_only_if_it_is_broken(tmp_path, left):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "python3").write_text(VENV)
    (tmp_path / "python3").chmod(0o755)
    if left == "no pip":
        venv.create(tmp_path / ".venv", symlinks=True)
    else:
        (tmp_path / ".venv/bin").mkdir(parents=True)
        (tmp_path / ".venv/bin/python").symlink_to("gone" if left == "a dangling link" else shutil.which("true"))
    subprocess.run(["make", "setup", "PYTHON=./python3"], cwd=tmp_path, check=True)
    assert (tmp_path / ".venv/installed").exists()
    assert (tmp_path / "made").exists() == (left != "a sound environment")
