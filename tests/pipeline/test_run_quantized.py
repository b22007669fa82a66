"""Jobs with model.quantize, and on quantised checkpoints."""

from dataclasses import replace

import pytest

from pipeline import verify
from pipeline.api import generate
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.reader import open_run
from pipeline.engine.speculation.drafter_config import DraftModelConfig
from pipeline.engine.speculation.drafter_factory import draft_checkpoint
from pipeline.tracking.settings import settings_in_force
from tests.support.engines import opened
from tests.support.formats import compressed, quantize

ROWS = [{"prompt": "one"}, {"prompt": "two"}]
INT8 = "model.quantize=int8"


@pytest.fixture
def stored_as(tiny_model, tmp_path):
    def stored_as(**weights):
        writer = compressed(strategy="channel", **weights)
        config = writer.config | {"kv_cache_scheme": {"type": "float"}}
        return f"model.name={quantize(tiny_model, tmp_path / 'quantised', writer, config)[0]}"

    return stored_as


def test_rounding_makes_another_job_which_runs_exact_1_and_verifies(jobs, capsys):
    plain, rounded = jobs.run(ROWS), jobs.run(ROWS, INT8)
    assert "numerics exact-1; 16-bit weights rounded to int8; " in capsys.readouterr().err
    assert (plain.manifest["numerics"], rounded.manifest["numerics"]) == ("cpu-1", "exact-1")
    assert rounded.manifest["identity"] == plain.manifest["identity"] | {"model.quantize": "int8"}
    assert "model.quantize" not in plain.manifest["identity"]
    assert settings_in_force(open_run(str(rounded.folder)).manifest)["model.quantize"] == "int8"
    jobs.run(ROWS, folder=rounded.folder, expect=2)
    assert 'model.quantize: was "int8", is now "none"' in capsys.readouterr().err
    assert verify.main([str(rounded.folder)]) == 0
    assert "bit for bit" in capsys.readouterr().out


def test_completions_are_reused_only_under_the_same_rounding(jobs, capsys):
    earlier = jobs.run(ROWS, INT8)
    jobs.run(ROWS, INT8, f"output.reuse=[{earlier.folder}]")
    assert "Earlier runs have 2 of the 2" in capsys.readouterr().err
    jobs.run(ROWS, f"output.reuse=[{earlier.folder}]")
    assert "which differs in model.quantize" in capsys.readouterr().err


def test_a_worker_of_another_kind_is_told_of_the_key(jobs, capsys):
    run = jobs.run(ROWS)
    for file in (run.folder / "summary.json", *run.folder.glob("*/part-*")):
        file.unlink()
    manifest = replace(open_run(str(run.folder)).manifest, numerics="cuda-1")
    (run.folder / "manifest.json").unlink()
    RunFolder.at(str(run.folder)).write_manifest(manifest)
    jobs.run(ROWS, folder=run.folder, expect=2)
    assert "A run with model.quantize=int8 takes any kind of device" in capsys.readouterr().err


def test_an_integer_checkpoint_is_the_same_job_under_either_value(jobs, stored_as, capsys):
    model = stored_as()
    first, second = jobs.run(ROWS, model), jobs.run(ROWS, model, INT8)
    log = capsys.readouterr().err
    assert "numerics exact-1; compressed-tensors int8 weights" in log
    assert log.count("for activations and the KV cache are not used") == 2
    assert (first.manifest["identity"], first.parts) == (second.manifest["identity"], second.parts)
    assert verify.main([str(first.folder)]) == 0


def test_fp8_runs_the_devices_numerics_unless_it_is_rounded(jobs, stored_as, capsys):
    model = stored_as(type="float")
    assert jobs.run(ROWS, model).manifest["numerics"] == "cpu-1"
    assert jobs.run(ROWS, model, INT8).manifest["numerics"] == "exact-1"
    jobs.run(ROWS, model, INT8, "dry_run=true")
    assert (
        "Model: compressed-tensors fp8 weights rounded to int8, under the numerics exact-1" in capsys.readouterr().out
    )


def test_a_draft_model_is_rounded_with_its_target_and_changes_nothing(jobs, tiny_model):
    plain, config = opened(tiny_model)[0], DraftModelConfig(name=str(tiny_model))
    assert [draft_checkpoint(replace(plain, exact=exact), config).exact for exact in (False, True)] == [False, True]
    drafted = jobs.run(ROWS, INT8, "drafter=model", f"drafter.name={tiny_model}")
    records = generate(ROWS, model=tiny_model, keys={"model.quantize": "int8", "engine.device": "cpu"}, max_tokens=24)
    assert [record.token_ids for record in records] == [row["token_ids"] for row in drafted.rows]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.quantize=int4"], "none or int8"),
        (["executor=ray", "executor.use_cpu_nodes=true", "engine.device=auto"], "Set model.quantize=int8"),
        (["executor=ray", "executor.use_cpu_nodes=true", INT8], "engine.device=cpu forbids"),
    ],
)
def test_keys_that_cannot_hold_are_refused(jobs, capsys, words, message):
    jobs.run(ROWS, *words, expect=2)
    assert message in capsys.readouterr().err
