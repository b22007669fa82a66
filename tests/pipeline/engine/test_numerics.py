from dataclasses import replace

import pytest

from pipeline.engine.numerics import prove_numerics
from pipeline.errors import JobError
from pipeline.model.architecture import read_architecture
from reprise_kernels import probe
from tests.support.engines import make_engine, opened
from tests.support.families import QWEN3_5_MOE
from tests.support.tiny import SHAPE


@pytest.fixture
def hybrid(tiny_model):
    """With experts and DeltaNet."""
    architecture = read_architecture(SHAPE | QWEN3_5_MOE | {"model_type": "qwen3_5_moe_text"})
    return replace(opened(tiny_model)[0], architecture=architecture)


def test_a_machine_that_fails_its_probe_is_refused(tiny_model, monkeypatch):
    monkeypatch.setitem(probe.KNOWN, (probe.dense, "cpu-1", "bfloat16"), "0" * 16)
    with pytest.raises(JobError, match="does not compute the numerics cpu-1"):
        make_engine(tiny_model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_probe_gives_its_known_hash_and_a_run_records_the_dense_one(hybrid, dtype):
    assert prove_numerics(replace(hybrid, dtype=dtype), "cpu", 2) == probe.KNOWN[probe.dense, "cpu-1", dtype]


@pytest.mark.parametrize("run", [probe.experts, probe.delta_net])
def test_experts_and_delta_net_are_probed_for_the_models_that_have_them(tiny_model, hybrid, monkeypatch, run):
    monkeypatch.setitem(probe.KNOWN, (run, "cpu-1", "bfloat16"), "0" * 16)
    dense = prove_numerics(opened(tiny_model)[0], "cpu", 1)
    with pytest.raises(JobError, match=f"its {run.__name__} probe gives"):
        prove_numerics(hybrid, "cpu", 1)
    monkeypatch.delitem(probe.KNOWN, (run, "cpu-1", "bfloat16"))
    assert prove_numerics(hybrid, "cpu", 1) != dense, "a hash that is not known is left for workers to compare"
