"""llama.cpp's server, on loopback. It starts in a second or two, so each task has a new one, in its best setting."""

from __future__ import annotations

import http.client
import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from math import nan
from pathlib import Path
from typing import Any

from benchmarks.engines.runner import Answers, Failed, Missing, Task, Timed, gguf_name, last_lines, warm_up
from benchmarks.engines.watch import Watch

_START_S = 300
_DRAFTS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "4")


def best_flags(task: Task) -> list[str]:
    """docs/peers.md gives the reason for each."""
    slots = min(task.in_flight, len(task.prompts) * task.samples)
    context = sum(sorted(len(prompt) + task.max_tokens + 8 for prompt in task.prompts * task.samples)[-slots:])
    flags = ["--parallel", str(slots), "--ctx-size", str(context), "--threads", str(task.threads), "--kv-unified"]
    drafts = task.in_flight == 1 and task.max_tokens > 1 if task.drafts is None else task.drafts
    return [*flags, "--cache-ram", "0", *(_DRAFTS if drafts else ())]


class LlamaCpp:
    def __init__(self, server: str | None, models: str | None, flags: Sequence[str]) -> None:
        """`models` is the folder of GGUF files. `flags` go after ours, and so override them."""
        self._server, self._models, self._flags = server, models, flags

    def run(self, task: Task) -> Timed:
        server, weights = self._find(task)
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        flags = [*best_flags(task), *self._flags]
        command = [server, "--model", weights, *flags, "--host", "127.0.0.1", "--port", str(port), "--offline"]
        command += ["--threads-http", str(task.in_flight + 2)]
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen(command, stdout=log, stderr=log) as process,
        ):
            try:
                with Watch(process.pid) as watch:
                    _await_start(process, port)
                    _generate(port, warm_up(task))
                    began = time.perf_counter()
                    outputs, logprobs = _generate(port, task)
                    seconds = time.perf_counter() - began
                build = _ask(port, "/props").get("build_info", "")
            except (OSError, http.client.HTTPException) as error:
                log.seek(0)
                raise Failed(f"{last_lines(log.read())}\n{error}") from None
            finally:
                process.kill()
        return Timed(outputs, seconds, watch.peak, " ".join([build, Path(weights).name, *flags]), logprobs=logprobs)

    def close(self) -> None:
        """No server outlives its task."""

    def _find(self, task: Task) -> tuple[str, str]:
        server = shutil.which(self._server or "llama-server")
        if server is None:
            raise Missing(
                f"{self._server} is no program: check --llama-server" if self._server else "set --llama-server"
            )
        name = gguf_name(task)
        if self._models is None or not Path(self._models, name).is_file():
            raise Missing(f"set --gguf-dir to a folder that holds {name}")
        return server, str(Path(self._models, name))


def _ask(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=3600)
    try:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        reply = connection.getresponse()
        if reply.status != 200:
            raise ConnectionError(f"The server answered {reply.status}: {reply.read(300)!r}")
        return json.load(reply)
    finally:
        connection.close()


def _await_start(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < deadline:
        try:
            _ask(port, "/health")
        except ConnectionError:
            time.sleep(0.1)
        else:
            return
    ended = process.returncode is not None
    raise ConnectionError(f"The server ended with {process.returncode}." if ended else "The server did not start.")


def _generate(port: int, task: Task) -> Answers:
    def complete(row: int) -> list[dict[str, Any]]:
        body = {"prompt": task.prompts[row], "seed": 1 + row * task.samples, "n_cmpl": task.samples}
        body |= {"samplers": ["temperature"], "temperature": task.temperature, "n_probs": int(task.logprobs)}
        body |= {"ignore_eos": task.ignore_eos}
        reply = _ask(port, "/completion", body | {"n_predict": task.max_tokens, "return_tokens": True})
        return reply if isinstance(reply, list) else [reply]

    clients = ThreadPoolExecutor(max(task.in_flight // task.samples, 1))
    try:
        samples = [sample for reply in clients.map(complete, range(len(task.prompts))) for sample in reply]
    finally:
        clients.shutdown(wait=False, cancel_futures=True)
    return Answers([sample["tokens"] for sample in samples], list(map(_logprobs, samples)) if task.logprobs else None)


def _logprobs(sample: dict[str, Any]) -> list[float]:
    """The server gives none for a token that ends within a character. Those are NaN."""
    listed = deque(sample["completion_probabilities"])
    return [listed.popleft()["logprob"] if listed and listed[0]["id"] == token else nan for token in sample["tokens"]]
