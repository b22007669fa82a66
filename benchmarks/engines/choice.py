"""From an engine's name and options, as the user gives them, to its runner."""

from __future__ import annotations

import json
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.engines.llama_cpp import LlamaCpp
from benchmarks.engines.reprise_job import Reprise
from benchmarks.engines.runner import Runner
from benchmarks.engines.served import Served
from benchmarks.results import BARE, OURS

NAMES = (OURS, BARE, "vLLM", "OpenVINO", "llama.cpp", "transformers")
ENGINES = {16: NAMES, 8: (OURS, BARE, "OpenVINO", "OpenVINO gguf=true", "llama.cpp")}  # by the weights' bits


class PeerPaths(NamedTuple):
    """Where the peers are installed."""

    vllm_python: str | None
    openvino_python: str | None
    openvino_dir: str | None
    llama_server: str | None
    gguf_dir: str | None
    transformers_python: str | None


def spelt(engine: str) -> str:
    """With the name in its usual letter case. Raises ValueError for an engine that `open_runner` could not take."""
    given, *words = shlex.split(engine) or [""]
    name = {name.lower(): name for name in NAMES}.get(given.lower())
    if name is None:
        raise ValueError(f"{given!r} is no engine. Choose from {', '.join(NAMES)}.")
    if name != "llama.cpp" and not all("=" in word for word in words):
        raise ValueError(f"The options of {name} are written KEY=VALUE, unlike those in {engine!r}.")
    return shlex.join([name, *words])


def open_runner(engine: str, paths: PeerPaths, scratch: Path) -> Runner:
    name, *words = shlex.split(engine)
    if name == OURS:
        return Reprise(scratch, words)
    if name == "llama.cpp":
        return LlamaCpp(paths.llama_server, paths.gguf_dir, words)
    python, hint = {
        BARE: (sys.executable, "the project's installation"),
        "vLLM": (paths.vllm_python, "--vllm-python"),
        "OpenVINO": (paths.openvino_python, "--openvino-python"),
        "transformers": (paths.transformers_python or sys.executable, "--transformers-python"),
    }[name]
    options = {key: _value(text) for key, _, text in (word.partition("=") for word in words)}
    if name == "OpenVINO":
        options["models"] = paths.openvino_dir and str(Path(paths.openvino_dir).absolute())
        options["gguf_dir"] = paths.gguf_dir and str(Path(paths.gguf_dir).absolute())
    kept = name not in (BARE, "OpenVINO")  # those two cannot empty their caches
    return Served(python, hint, f"benchmarks.engines.serve_{name.lower()}", options, kept=kept)


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
