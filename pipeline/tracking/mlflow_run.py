"""One MLflow run for each job. A thread makes every call, so a slow or absent server never holds generation up."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pipeline.tracking.config import MlflowConfig
from pipeline.tracking.observer import Observer, Progress

log = logging.getLogger(__name__)

_SAMPLE_S = 2.0
_SEND_S = 5.0
_LAST_WAIT_S = 30.0
_LAST_WAIT_IF_STOPPED_S = 2.0
_RUN_TAG = "reprise.run"


class MlflowRun(Observer):
    def __init__(self, config: MlflowConfig, redact: Callable[[str], str]) -> None:
        self._experiment, self._redact = config.experiment, redact
        self._uri = config.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('mlflow.db').resolve()}"
        self._metrics: deque[tuple[str, float, int, int]] = deque(maxlen=100_000)  # name, value, milliseconds, step
        self._tags: dict[str, str] = {}
        self._last: Progress | None = None
        self._status = ""
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, run_id: str, job: Mapping[str, Any], folder: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        self._thread = threading.Thread(target=self._serve, args=(run_id, job, folder), name="mlflow", daemon=True)
        self._thread.start()

    def update(self, progress: Progress) -> None:
        seconds, before = (self._last.seconds, self._last.counters) if self._last else (0.0, {})
        if progress.seconds < seconds + _SAMPLE_S and progress.completions < progress.total:
            return
        self._last = progress
        new = {name: count - before.get(name, 0) for name, count in progress.counters.items()}
        values = {
            "tokens_per_s": new["output_tokens"] / max(progress.seconds - seconds, 1e-3),
            "kv_use": progress.kv_use,
            "progress": progress.completions / progress.total,
            **{f"replication/{name}": value for name, value in progress.replication.items()},
        }
        if new["passes"]:
            values["tokens_per_step"] = new["output_tokens"] / new["passes"]
        if new["draft_tokens"]:
            values["acceptance_rate"] = new["accepted_tokens"] / new["draft_tokens"]
        self._queue(values, progress.completions)

    def finish(self, fingerprint: str, summary: Mapping[str, Any]) -> None:
        figures = {f"summary/{name}": value for name, value in summary.items() if isinstance(value, int | float)}
        self._queue(figures, summary["completions"])
        self._tags = {"digest": summary["digest"], "fingerprint": fingerprint}
        self._end("FINISHED", _LAST_WAIT_S)

    def abort(self, *, stopped: bool) -> None:
        self._end("KILLED" if stopped else "FAILED", _LAST_WAIT_IF_STOPPED_S)

    def _queue(self, values: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        self._metrics.extend((name, float(value), now, step) for name, value in values.items())

    def _end(self, status: str, patience_s: float) -> None:
        self._status = status
        self._ended.set()
        if self._thread:
            self._thread.join(patience_s)
            if self._thread.is_alive() and status == "FINISHED":
                self._warn("it is too slow")

    def _serve(self, run_id: str, job: Mapping[str, Any], folder: str) -> None:
        try:
            from mlflow import MlflowClient
            from mlflow.entities import Metric, RunTag

            client = MlflowClient(self._uri)
            run = self._open(client, run_id, job, folder)
            ended = False
            while not ended:
                ended = self._ended.wait(_SEND_S)
                while self._metrics:
                    batch = [Metric(*self._metrics.popleft()) for _ in range(min(len(self._metrics), 1000))]
                    client.log_batch(run, metrics=batch)
            client.log_batch(run, tags=[RunTag(*tag) for tag in self._tags.items()])
            client.set_terminated(run, self._status)
        except Exception as error:  # tracking is never worth a job
            self._warn(str(error))

    def _open(self, client: Any, run_id: str, job: Mapping[str, Any], folder: str) -> str:
        from mlflow.entities import Param

        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        for earlier in client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run_id}'", max_results=1):
            client.update_run(earlier.info.run_id, status="RUNNING")
            return str(earlier.info.run_id)
        run = client.create_run(experiment, tags={_RUN_TAG: run_id, "folder": folder}, run_name=Path(folder).name)
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in job.items()}
        client.log_batch(run.info.run_id, params=[Param(key, text[:6000]) for key, text in texts.items()])
        return str(run.info.run_id)

    def _warn(self, cause: str) -> None:
        log.warning("%s", self._redact(f"MLflow at {self._uri} gets no more of this job, which goes on: {cause}"))
