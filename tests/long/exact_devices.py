"""Under exact-1, a job of every family has one digest on every device."""

import json
import os
import subprocess
import sys

import pytest

from pipeline.engine import build
from pipeline.engine.numerics import prove_numerics
from tests.support.exact_jobs import WORDS, digest, on
from tests.support.families import FAMILIES, save_family
from tests.support.jobs import Jobs


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in FAMILIES:
        save_family(folder / name, name)
    return folder


@pytest.fixture(scope="module")
def digests(models, tmp_path_factory):
    """On the CPU kernels, as they are compiled for this machine."""
    scratch = tmp_path_factory.mktemp("runs")
    return {name: digest(models / name, scratch, "cpu") for name in FAMILIES}


@pytest.mark.parametrize("device", ["ampere", "hopper"])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_triton_kernels(models, digests, tmp_path, monkeypatch, family, device):
    pytest.importorskip("triton")
    # The start-up probes are the same for every family, and the next test has the interpreter run them.
    monkeypatch.setattr(
        build, "prove_numerics", lambda checkpoint, _, threads: prove_numerics(checkpoint, "cpu", threads)
    )
    assert digest(models / family, tmp_path, device) == digests[family]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_text"])
def test_with_graphs_children_and_drafted_trees(models, tmp_path, family):
    pytest.importorskip("triton")
    jobs, rows = Jobs(models / family, tmp_path), [{"prompt": "so on and so on"}]
    job = (rows, *WORDS, "sampling.n=3", "sampling.max_tokens=10", "sampling.temperature=0.3")
    with on("hopper", graphs=True) as words:
        drafted = jobs.run(*job, *words, "drafter=suffix", "drafter.adaptive=false", "drafter.tree=true")
    assert drafted.summary["num_accepted_tokens"] > 0
    assert drafted.parts == jobs.run(*job).parts


def test_on_a_generic_cpu(models, digests, tmp_path, pytestconfig):
    """No AVX, no fused multiply-add and no half conversion, in numba, torch or numpy."""
    plain = {"NUMBA_CPU_NAME": "generic", "ATEN_CPU_CAPABILITY": "default", "NPY_DISABLE_CPU_FEATURES": "X86_V3"}
    command = [sys.executable, "-m", "tests.support.exact_jobs", models, tmp_path]
    ran = subprocess.run(command, cwd=pytestconfig.rootpath, env=os.environ | plain, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "numba kernels for generic" in ran.stderr
    assert json.loads((tmp_path / "digests.json").read_text()) == digests
