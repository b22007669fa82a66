import os
import subprocess
import sys

import pytest

import reprise
from pipeline import api
from tests.support.jobs import ROOT


def python(code, folder):
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
    return subprocess.run([sys.executable, "-c", code], cwd=folder, env=env, capture_output=True, text=True)


def test_they_are_the_very_objects_of_pipeline_api():
    assert reprise.__all__ == api.__all__
    assert all(getattr(reprise, name) is getattr(api, name) for name in api.__all__)


def test_a_users_own_conf_package_stays_theirs(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/__init__.py").write_text("OWNER = 'user'")
    (tmp_path / "conf/config.yaml").write_text("defaults: [nothing]")
    code = "import conf, reprise; print(conf.OWNER); reprise.run_job({'dataset': 'file'})"
    done = python(code, tmp_path)
    assert done.stdout == "user\n"
    assert "UsageError: dataset=file needs dataset.path" in done.stderr


@pytest.mark.parametrize("file", ["pipeline.py", "drafters/__init__.py"])
def test_a_users_module_that_hides_a_package_is_named_and_not_run(file, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("print('ran')")
    done = python("import reprise", tmp_path)
    assert not done.stdout
    assert f"ImportError: {tmp_path / file} hides the package" in done.stderr
