"""The command, with real processes for the peers and a model that is only described."""

import json
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import machine, measuring, throughput, workloads
from benchmarks.results import Results
from tests.benchmarks.test_roofline import MODEL

COUNTING = """
from benchmarks.engines.runner import Answers, serve

def load(first, options):
    return "1.0", lambda task: lambda: Answers([[7] * options.get("length", 3) for _ in task.prompts])

serve(load)
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    questions = tmp_path / "questions.jsonl"
    questions.write_text(json.dumps({"turns": ["Why?"]}) + "\n")
    tokenizer = SimpleNamespace(
        special_tokens_map={},
        added_tokens_decoder={},
        bos_token=None,
        get_chat_template=lambda **_: "{{ messages[0].content }}",
        encode=lambda text, **_: list(text.encode()),
    )
    model = SimpleNamespace(folder=tmp_path, architecture=MODEL), tokenizer
    monkeypatch.setattr(workloads, "fetch_questions", lambda: questions)
    monkeypatch.setattr(machine, "measure_peaks", lambda: (200e9, 20e9))
    for module in (measuring, throughput):
        monkeypatch.setattr(module, "open_model", lambda name: model)
    for name in ("VLLM_PYTHON", "OPENVINO_PYTHON", "OPENVINO_DIR", "LLAMA_SERVER", "GGUF_DIR", "TRANSFORMERS_PYTHON"):
        monkeypatch.delenv(f"BENCH_{name}", raising=False)

    def run(*words):
        code = throughput.main(["chat", "--results", str(tmp_path / "results.json"), *map(str, words)])
        return code, capsys.readouterr().out

    return run


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def counting(tmp_path):
    """An interpreter whose engine answers with three tokens. It notes each start in `starts`."""
    (tmp_path / "counting.py").write_text(COUNTING)
    start = f'echo >> "{tmp_path}/starts"; PYTHONPATH=. exec "{sys.executable}" "{tmp_path}/counting.py" "$3" "$4"'
    return program(tmp_path / "python", start)


def test_peers_that_are_not_installed_are_shown_as_missing(bench, tmp_path):
    code, text = bench("--engines", "vllm", "llama.cpp", "--llama-server", tmp_path / "absent")
    assert code == 0
    assert "| vLLM | missing |" in text
    assert "vLLM is missing: set --vllm-python." in text
    assert "absent is no program: check --llama-server" in text


def test_peers_that_fail_show_their_errors_and_lose_nobodys_results(bench, counting, tmp_path):
    broken = program(tmp_path / "broken", "echo 'Illegal instruction' >&2; exit 3")
    (tmp_path / "SmolLM2-135M-Instruct.gguf").touch()
    places = ["--vllm-python", broken, "--llama-server", broken, "--gguf-dir", tmp_path]
    code, text = bench("--engines", "vLLM", "llama.cpp", "transformers", *places, "--transformers-python", counting)
    assert code == 1
    assert "| vLLM | failed |" in text
    assert "| llama.cpp | failed |" in text
    assert text.count("    Illegal instruction") == 2
    assert [(run.engine, run.tokens) for run in Results.load(tmp_path / "results.json").runs] == [
        ("transformers", 3)
    ] * 3
    assert (tmp_path / "starts").read_text() == "\n"

    assert bench("--redraw", "--chart", tmp_path / "again.svg") == (1, text)
    assert ElementTree.parse(tmp_path / "again.svg").getroot().tag.endswith("svg")


def test_each_peer_is_given_its_own_weights_of_8_bits(bench, tmp_path):
    (tmp_path / "SmolLM2-135M-Instruct.gguf").touch()
    places = ["--llama-server", sys.executable, "--gguf-dir", tmp_path, "--openvino-python", sys.executable]
    _, text = bench("--bits", "8", "--engines", "llama.cpp", "OpenVINO", "OpenVINO gguf=true", *places)
    assert text.count("--gguf-dir to a folder that holds SmolLM2-135M-Instruct-Q8_0.gguf") == 2
    assert "--openvino-dir to a folder that holds SmolLM2-135M-Instruct-int8" in text


def test_a_peer_that_passes_the_token_limit_has_failed(bench, counting):
    code, text = bench("--engines", "vLLM length=257", "--vllm-python", counting)
    assert code == 1
    assert "1 to 256 tokens, and gave [257]" in text


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--engines", "sglang"], "'sglang' is no engine"),
        (["--engines", "vLLM eager"], "written KEY=VALUE"),
        (["--bits", "8", "--engines", "vLLM"], "vLLM is not measured with --bits 8"),
        (["--repeats", "0"], "must be above 0"),
        (["--chart", "chart.doc"], "must end in .svg or .png"),
        (["--redraw"], "with a file that exists"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(bench, capsys, tmp_path, words, complaint):
    with pytest.raises(SystemExit, match="2"):
        bench(*words)
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("content", ['{"mine": 1}', "[]", json.dumps(vars(Results("Another CPU", 64)))])
def test_a_file_that_is_not_this_machines_results_is_left_alone(bench, tmp_path, content):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        bench()
    assert (tmp_path / "results.json").read_text() == content
