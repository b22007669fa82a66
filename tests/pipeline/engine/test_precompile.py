import subprocess
import sys

import pytest

from pipeline.engine import precompile
from pipeline.engine.speculation.drafter_config import DrafterConfig, SuffixConfig
from pipeline.model.model_config import ModelConfig
from pipeline.rules import CURRENT_RULES
from reprise_kernels import compiling
from tests.support.jobs import ROOT

# Prints the compiled functions of the engine and the drafters that a fresh process calls, each with its signatures.
SIGNATURES = """
import sys
from numba.core.dispatcher import Dispatcher
from pipeline.engine.speculation.drafter_config import SuffixConfig
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
checkpoint = resolve(ModelConfig(sys.argv[1]))
{work}
for name, module in list(sys.modules.items()):
    for value in vars(module).values() if name.startswith(("pipeline.", "drafters.")) else ():
        if isinstance(value, Dispatcher) and value.stats.cache_path:
            for signature in value.signatures:
                print(value.__module__, value.__name__, signature)
"""
WARM_UP = """
from pipeline.engine.build import EngineConfig, load_engine
from pipeline.model.tokenizer import load_tokenizer
load_engine(checkpoint, load_tokenizer(checkpoint.folder), EngineConfig("cpu"), SuffixConfig())
"""
WITHOUT_A_MODEL = """
from pipeline.engine.precompile import call_drafter, step_without_a_model
step_without_a_model(ModelConfig(sys.argv[1]), checkpoint.rules, SuffixConfig())
call_drafter(SuffixConfig())
assert "torch" not in sys.modules
"""


def test_it_compiles_just_what_a_real_engines_warm_up_calls(tiny_model):
    def signatures(work):
        command = [sys.executable, "-c", SIGNATURES.format(work=work), tiny_model]
        return set(subprocess.check_output(command, cwd=ROOT, text=True).splitlines())

    expected = signatures(WARM_UP)
    assert len(expected) > 30
    assert signatures(WITHOUT_A_MODEL) == expected


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The processes that `precompile` starts, on four cores and with an empty cache in this process."""
    processes = []

    def start(*arguments, **options):
        processes.append(subprocess.Popen(*arguments, **options))
        return processes[-1]

    monkeypatch.setattr(precompile, "Popen", start)
    monkeypatch.setattr(precompile, "usable_cores", lambda: 4)
    monkeypatch.setattr(compiling, "_cache_folder", lambda *_: str(tmp_path))
    return processes


def compile_something():
    def seven():
        return 7

    compiling.compiled(seven)()


def in_parallel(model, share=1.0, drafting=SuffixConfig):
    return precompile.compiling_in_parallel(ModelConfig(str(model)), CURRENT_RULES, drafting(), share)


def test_the_processes_start_only_when_something_is_compiled_and_do_their_work(tiny_model, started):
    with in_parallel(tiny_model):
        assert not started
        compile_something()
        assert [process.wait() for process in started] == [0, 0]


def test_the_processes_end_with_the_block(tiny_model, started):
    with in_parallel(tiny_model):
        compile_something()
    assert [process.returncode for process in started] == [-9, -9]


def test_a_worker_with_no_drafter_starts_only_one(tiny_model, started):
    with in_parallel(tiny_model, drafting=DrafterConfig):
        compile_something()
    assert len(started) == 1


def test_a_worker_with_one_core_starts_none(tiny_model, started):
    with in_parallel(tiny_model, share=1 / 4):
        compile_something()
    assert not started
