"""Runs a workload on llama.cpp's server, which this starts on loopback."""

from __future__ import annotations

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.workloads import MAX_TOKENS, TEMPERATURE, Measure, Workload
from pipeline.model.files import locate
from pipeline.model.tokenizer import load_tokenizer

_SLOT_TOKENS = 1024


def _ask(port: int, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=3600)
    try:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        reply = connection.getresponse()
        if reply.status != 200:
            raise ConnectionError(f"llama.cpp answered {reply.status}: {reply.read(300)!r}")
        return json.load(reply)
    finally:
        connection.close()


def _count_tokens(port: int, prompt: list[int], seed: int, most: int = MAX_TOKENS) -> int:
    body = {"prompt": prompt, "seed": seed, "n_predict": most, "samplers": ["temperature"], "temperature": TEMPERATURE}
    return _ask(port, "/completion", body)["tokens_predicted"]


def _is_up(port: int) -> bool:
    try:
        return bool(_ask(port, "/health"))
    except ConnectionError:
        return False


def measure(workload: Workload, model: str, command: Sequence[str]) -> Measure:
    """`command` starts the server on the model's GGUF file, with any flags of the caller's choice."""
    prompts = workload.prompts(load_tokenizer(locate(model, None, "--model")[0]))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = {
        "--host": "127.0.0.1",
        "--port": port,
        "--parallel": workload.in_flight,
        "--ctx-size": _SLOT_TOKENS * workload.in_flight,
        "--threads": psutil.cpu_count(logical=False),
        "--threads-http": workload.in_flight + 2,
        "--cache-ram": 0,
    }
    words = [*command, *(str(word) for option in options.items() for word in option)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            while not _is_up(port):
                if server.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"llama.cpp did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            _count_tokens(port, prompts[0][:8], 0, most=4)
            began = time.perf_counter()
            with ThreadPoolExecutor(workload.in_flight) as clients:
                tokens = sum(clients.map(_count_tokens, [port] * len(prompts), prompts, range(len(prompts))))
            return Measure(tokens, time.perf_counter() - began)
        finally:
            server.terminate()
