"""The wheel, installed outside the checkout in an environment that borrows only the dependencies from this one."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from numba.core.caching import UserProvidedCacheLocator

from tests.support.jobs import ROOT, Jobs, Result, questions

SOURCES = {name: ROOT / name for name in ("conf", "drafters", "pipeline", "reprise")}
SOURCES["reprise_kernels"] = ROOT / "kernels/reprise_kernels"


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", *words, "--quiet", "--no-deps", "--no-index"], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-build-isolation", "--wheel-dir", folder, ROOT)
    return next(folder.iterdir())


def install(wheel, home):
    """Gives the folder of its packages. A path in a .pth file brings no other .pth file, so no checkout."""
    venv.create(home, symlinks=True)
    pip("--python", home / "bin/python", "install", wheel)
    (site,) = home.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return site


def lend_compiled_kernels(site, cache):
    """numba files them by the source's path, and to compile the same source again would take a minute."""
    ours = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "reprise/numba")
    name = UserProvidedCacheLocator.get_suitable_cache_subpath
    for package, folder in SOURCES.items():
        for file in folder.rglob("__init__.py"):
            for compiled in ours.glob(f"*/{name(file)}"):
                link = cache / compiled.parent.name / name(site / package / file.relative_to(folder))
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(compiled)


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(wheel):
    files = {
        f"{package}/{file.relative_to(folder)}"
        for package, folder in SOURCES.items()
        for file in folder.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == files


@pytest.mark.long
def test_the_installed_command_runs_a_job_on_ray_and_checks_it_beside_a_users_own_modules(wheel, tiny_model, tmp_path):
    home, work = tmp_path / "env", tmp_path / "work"
    site = install(wheel, home)
    jobs = Jobs(tiny_model, tmp_path)
    rows = jobs.write(questions(3))
    expected = jobs.run(rows)
    lend_compiled_kernels(site, tmp_path / "numba")
    env = os.environ | {"PYTHONPATH": "", "NUMBA_CACHE_DIR": str(tmp_path / "numba"), "MLFLOW_TRACKING_URI": ""}
    env["PATH"] = f"{home}/bin:{env['PATH']}"
    work.mkdir()

    def shell(*words):
        done = subprocess.run(words, cwd=work, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        return done.stdout

    found = shell("python", "-c", f"for name in {list(SOURCES)}: print(*__import__(name).__path__)")
    assert found.splitlines() == [str(site / package) for package in SOURCES]
    for package in SOURCES:
        (work / f"{package}.py").write_text("raise SystemExit('the working folder is on the path')")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert shell("reprise", "--version") == f"reprise {version}\n"
    assert shell("reprise", "run", "--help").startswith("usage: reprise run ")
    shell("reprise", "run", *jobs.words(rows, "executor=ray", "tracking=mlflow", folder="out"))
    assert Result(work / "out").parts == expected.parts
    shell("reprise", "verify", "out")
    shell("reprise", "report", "out", "--no-mlflow")
    assert expected.summary["digest"] in (work / "out/report.html").read_text()
