"""Find the MLflow run that a job has left, and log a report to it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.data.store.credentials import redact, redact_from
from pipeline.data.store.manifest import Manifest
from pipeline.errors import JobError
from pipeline.tracking.mlflow_store import open_client, set_mlflow_environment, sqlite_file, tracking_uri
from pipeline.tracking.report import REPORT_FILE
from pipeline.tracking.tracking_config import DEFAULT_EXPERIMENT, RUN_TAG

_LOGINS = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_AUTH", "MLFLOW_TRACKING_AWS_SIGV4")


def log_report(manifest: Manifest, page: str, uri: str | None) -> str:
    """Returns where it went, in words. Raises JobError."""
    with finding_runs(manifest, uri, "The report is") as (client, runs, found_at):
        for run in runs:
            client.log_text(run, page, REPORT_FILE)
    return f"MLflow run {runs[0]} at {redact(found_at)}"


@contextmanager
def finding_runs(manifest: Manifest, uri: str | None, subject: str) -> Iterator[tuple[Any, list[str], str]]:
    """A client, the ids of the job's runs, and their store's URI. No store, experiment or run is ever created.

    Any failure, also in the block, is a JobError, whose message begins with `subject`.
    """
    uri = uri or _uri_of(manifest, subject)
    try:
        if (file := sqlite_file(uri)) and not (file.is_file() and file.stat().st_size):
            raise LookupError("there is no such file")
        set_mlflow_environment()
        client = open_client(uri)
        own = client.get_experiment_by_name(manifest.job.get("tracking.experiment") or DEFAULT_EXPERIMENT)
        mark = f"tags.`{RUN_TAG}` = '{re.sub('[^0-9a-f]', '', manifest.id)}'"
        found = list(client.search_runs([own.experiment_id], mark)) if own else []
        if not found:  # the environment or a later attempt may have named another experiment
            found = client.search_runs([each.experiment_id for each in client.search_experiments()], mark)
        if not found:
            raise LookupError("it has no run of this job")
        yield client, [run.info.run_id for run in found], uri
    except Exception as error:  # MLflow lets the errors of each of its stores through
        cause = " ".join(redact_from(str(error), uri).split())[:300].rstrip(".")
        raise JobError(f"{subject} not logged to MLflow at {redact(uri)}: {cause}.") from None


def _uri_of(manifest: Manifest, subject: str) -> str:
    """The manifest has the job's URI without credentials. A folder may be a stranger's, so it is given none of ours."""
    stored, ours = manifest.job.get("tracking.uri"), tracking_uri(None)
    if not stored or stored == redact(ours):
        return ours
    logged_in = any(map(os.environ.get, _LOGINS)) or Path("~/.mlflow/credentials").expanduser().exists()
    if stored.startswith("sqlite:///") or (re.match("https?://", stored) and "***" not in stored and not logged_in):
        return str(stored)
    raise JobError(f"{subject} not logged to MLflow at {stored!r}: that takes a login, and only the folder names it.")
