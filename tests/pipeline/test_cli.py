import os
import subprocess
import sys

import pytest

from pipeline import cli
from pipeline.command import command_line
from tests.support.jobs import ROOT

HEAVY = {"datasets", "hydra", "mlflow", "numba", "pandas", "pyarrow", "ray", "torch", "transformers"}


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_names_the_command_as_typed_and_imports_nothing_slow(command):
    words = [sys.executable, "-X", "importtime", "-m", f"pipeline.{command}", "--help"]
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
    done = subprocess.run(words, env=env, capture_output=True, text=True, check=True)
    assert f" -m pipeline.{command} " in done.stdout.partition("\n")[0] + " "
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pipeline.command" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize(
    ("started", "hint"),
    [("{0}/bin/reprise", "reprise"), ("{0}/env/reprise", "env/reprise"), ("./reprise", "./reprise")],
)
def test_a_hint_spells_the_program_so_that_the_shell_finds_it(started, hint, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/reprise").touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr("sys.argv", [started.format(tmp_path)])
    assert command_line("run", "dataset.path=a b.csv") == f"{hint} run 'dataset.path=a b.csv'"


@pytest.mark.parametrize(("words", "said"), [([], "usage:"), (["rnu"], "'rnu' is not"), (["seed=1"], "Keys follow")])
def test_anything_but_a_command_is_refused_with_the_list_of_them(words, said, capsys):
    assert cli.main(words) == 2
    out, err = capsys.readouterr()
    assert not out
    assert said in err
    assert all(command in err for command in cli.COMMANDS)
