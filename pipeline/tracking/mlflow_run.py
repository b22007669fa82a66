"""One MLflow run for each job. A thread makes every call, so a slow or absent server never holds generation up."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pipeline.data.store.credentials import redact
from pipeline.data.store.manifest import Manifest
from pipeline.tracking.metrics import Point, RateMeter, final_points
from pipeline.tracking.mlflow_store import StoreError, open_client, set_mlflow_environment, tracking_uri
from pipeline.tracking.observer import Observer, Progress
from pipeline.tracking.report import REPORT_FILE
from pipeline.tracking.settings import settings_in_force
from pipeline.tracking.tracking_config import DEFAULT_EXPERIMENT, RUN_TAG, MlflowConfig

log = logging.getLogger(__name__)

_SEND_S = 5.0
_MAX_BACKOFF_S = 120.0
_CLOSE_TIMEOUT_S = 60.0  # for the first use of a SQLite file, which has to be built
_CLOSE_TIMEOUT_IF_STOPPED_S = 3.0
_SLOW_CALL_S = 5.0
_MAX_QUEUED = 100_000  # points, while the server is away; the oldest go first
_BATCH = 1000
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # its page opens on runs, not on traces


class MlflowRun(Observer):
    """What cannot be sent is kept and tried again, so a server that comes back gets all of it."""

    def __init__(self, config: MlflowConfig, manifest: Manifest, report: Callable[[], str] | None) -> None:
        """`report` makes the page of the finished run, unless that is logged later."""
        self._config, self._uri = config, tracking_uri(config.uri)
        self._identity, self._settings = manifest.identity, settings_in_force(manifest)
        self._report = report if config.report else None
        self._meter = RateMeter()
        # Each with its time in milliseconds, and whether its step is a second of the job.
        self._points: deque[tuple[Point, int, bool]] = deque(maxlen=_MAX_QUEUED)
        self._batch: list[Any] = []  # taken from the points, and not yet accepted
        self._summary: Mapping[str, Any] = {}
        self._tags: dict[str, str] = {}
        self._status = ""
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._client: Any = None
        self._run = ""
        self._described = self._warned = False
        self._began_ms = int(time.time() * 1000)  # the server may hear of the job much later
        self._earlier_attempts_s = 0
        self._call_began: float | None = None  # when the call to a server that is under way began

    def start(self, run_id: str, job: Mapping[str, Any], folder: str) -> None:
        set_mlflow_environment()
        self._thread = threading.Thread(
            target=self._send_until_ended, args=(run_id, job, folder), name="mlflow", daemon=True
        )
        self._thread.start()

    def update(self, progress: Progress) -> None:
        self._queue(self._meter.sample(progress), series=True)

    def finish(self, fingerprint: str, summary: Mapping[str, Any]) -> None:
        self._queue(final_points(summary), series=False)
        self._summary, self._tags = summary, {"digest": summary["digest"], "fingerprint": fingerprint}
        self._end("FINISHED", _CLOSE_TIMEOUT_S)

    def abort(self, *, stopped: bool) -> None:
        self._end("KILLED" if stopped else "FAILED", _CLOSE_TIMEOUT_IF_STOPPED_S if stopped else _CLOSE_TIMEOUT_S)

    def _queue(self, points: Iterable[Point], *, series: bool) -> None:
        now = int(time.time() * 1000)
        self._points.extend([(point, now, series) for point in points])

    def _end(self, status: str, timeout_s: float) -> None:
        self._status = self._status or status
        self._ended.set()
        deadline = time.monotonic() + timeout_s
        while self._thread and self._thread.is_alive():
            now = time.monotonic()
            if now > min(deadline, (self._call_began or now) + _SLOW_CALL_S):
                if status != "KILLED":
                    self._warn("it is too slow")
                return
            self._thread.join(0.05)

    def _send_until_ended(self, run_id: str, job: Mapping[str, Any], folder: str) -> None:
        pause, ended = 0.0, False
        while not ended:
            ended = self._ended.wait(pause)
            try:
                if not self._run:
                    self._open(run_id, folder)
                if not self._described:
                    self._describe(job)
                self._send()
                if ended:
                    self._close()
                pause = _SEND_S
            except Exception as error:  # a failure to track must not stop the job
                self._warn(str(error))
                pause = min(max(2 * pause, _SEND_S), _MAX_BACKOFF_S)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        self._call_began = None if self._uri.startswith("sqlite:") else time.monotonic()
        try:
            return getattr(self._client, method)(*arguments, **options)
        finally:
            self._call_began = None

    def _open(self, run_id: str, folder: str) -> None:
        self._client = self._client or open_client(self._uri)
        config, experiment = self._config, self._experiment()
        if experiment.lifecycle_stage == "deleted":
            raise StoreError(
                f"the experiment {experiment.name!r} is deleted. Set another tracking.experiment, or run "
                f"`mlflow experiments restore --experiment-id {experiment.experiment_id}` on this store."
            )
        mark = f"tags.`{RUN_TAG}` = '{run_id}'"
        for earlier in self._call("search_runs", [experiment.experiment_id], mark, max_results=1):
            self._call("update_run", earlier.info.run_id, status="RUNNING", name=config.run_name)
            self._set_tags(earlier.info.run_id, config.tags)
            self._earlier_attempts_s = round(earlier.data.metrics.get("seconds", -1)) + 1
            self._run, self._described = earlier.info.run_id, bool(earlier.data.params)
            return
        folders_name = "/".join(folder.partition("?")[0].split("/")[-2:])
        name = config.run_name or config.tags.get("mlflow.runName") or folders_name
        tags = {RUN_TAG: run_id, "folder": folder, "mlflow.source.name": "pipeline.run", "mlflow.source.type": "JOB"}
        tags |= config.tags | {"mlflow.runName": name}
        self._run = self._call("create_run", experiment.experiment_id, self._began_ms, tags, name).info.run_id

    def _experiment(self) -> Any:
        from mlflow.exceptions import MlflowException

        name = self._config.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return self._call("get_experiment", number)
        name = name or DEFAULT_EXPERIMENT
        if found := self._call("get_experiment_by_name", name):
            return found
        try:
            self._call("create_experiment", name, tags=_EXPERIMENT_TAGS)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another job was quicker
                raise
        return self._call("get_experiment_by_name", name)

    def _set_tags(self, run: str, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        self._call("log_batch", run, tags=[RunTag(*tag) for tag in tags.items()])

    def _describe(self, job: Mapping[str, Any]) -> None:
        """The parameters go last, as they mark the run as described."""
        import yaml
        from mlflow.entities import Dataset, DatasetInput, InputTag, Param

        origin = job.get("dataset.name") or job.get("dataset.path") or job["dataset"]
        dataset = Dataset(
            name=job["dataset"] if job["dataset"] == "mt-bench" else origin.partition("?")[0].rstrip("/")[-200:],
            digest=self._identity["input.sha256"][:32],
            source_type="hugging_face" if job["dataset"] == "hub" else "local",
            source=json.dumps({"path" if job["dataset"] == "hub" else "uri": origin}),
            profile=json.dumps({"num_rows": self._identity["input.rows"]}),
        )
        self._call("log_inputs", self._run, [DatasetInput(dataset, [InputTag("mlflow.data.context", "prompts")])])
        keys = {key: value for key, value in job.items() if value is not None and key not in ("job", "date")}
        keys["seed"] = self._identity["seed"]
        self._attach(yaml.safe_dump(keys, allow_unicode=True, sort_keys=False), "config.yaml")
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in self._settings.items()}
        self._call("log_batch", self._run, params=[Param(key, text[:6000]) for key, text in texts.items()])
        self._described = True

    def _send(self) -> None:
        from mlflow.entities import Metric

        while self._batch or self._points:
            while self._points and len(self._batch) < _BATCH:
                (name, value, step), milliseconds, series = self._points.popleft()
                shift = self._earlier_attempts_s if series else 0  # a resumed job continues its series
                value += shift if name == "seconds" else 0
                self._batch.append(Metric(name, float(value), milliseconds, step + shift))
            self._call("log_batch", self._run, metrics=self._batch)
            self._batch = []

    def _close(self) -> None:
        if self._summary:
            self._set_tags(self._run, self._tags)
            self._attach(json.dumps(self._summary, indent=2), "summary.json")
        self._call("set_terminated", self._run, self._status)
        if self._summary and self._report:  # last, so that no fault or delay of its can cost anything else
            self._attach(self._report(), REPORT_FILE)

    def _attach(self, text: str, name: str) -> None:
        """Artifacts have a store of their own, whose failure need not cost the figures."""
        try:
            self._call("log_text", self._run, text, name)
        except Exception as error:
            self._warn(str(error))

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            cause = " ".join(redact(cause).split())[:300]
            log.warning("MLflow at %s may miss some of this job, which goes on: %s", redact(self._uri), cause)
