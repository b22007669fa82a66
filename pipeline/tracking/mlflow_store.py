"""Find MLflow's store and open it. A local SQLite file is made whole or not at all, by one job at a time."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

_SQLITE = "sqlite:///"
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class StoreError(Exception):
    """The message has the cause and the remedy."""


def tracking_uri(given: str | None) -> str:
    return given or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{Path('mlflow.db').resolve()}"


def sqlite_file(uri: str) -> Path | None:
    path = uri.removeprefix(_SQLITE).partition("?")[0]
    is_plain_path = uri.startswith(_SQLITE) and not path.startswith((":memory:", "file:"))
    return Path(path).resolve() if is_plain_path else None


def set_mlflow_environment() -> None:
    """Call this before MLflow is imported. What the user has set stays."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def open_client(uri: str) -> Any:
    """Raises StoreError, or whatever MLflow's store does."""
    if file := sqlite_file(uri):
        try:
            _require_writable(file)
            if not _has_tables(file):
                _create(file)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(
                f"the file cannot be used ({getattr(error, 'strerror', None) or error}). Check its permissions and its "
                "folder's, or set tracking.uri to another place, or tracking=none."
            ) from None
    from mlflow import MlflowClient
    from mlflow.environment_variables import MLFLOW_ALLOW_FILE_STORE

    is_folder = urlsplit(uri).scheme in ("", "file") and uri != "databricks"
    if is_folder and not MLFLOW_ALLOW_FILE_STORE.get():
        raise StoreError(
            "that is a folder, where MLflow keeps runs only with MLFLOW_ALLOW_FILE_STORE=true. Set that, or set "
            "tracking.uri to a file such as sqlite:///mlflow.db, or to a server's http:// address."
        )
    return MlflowClient(uri)


def _require_writable(file: Path) -> None:
    """MLflow would try again for over a minute, in silence."""
    file.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=file.parent).close()  # SQLite writes its journal beside the file
    if file.exists() and not os.access(file, os.W_OK, effective_ids=True):
        raise PermissionError("Permission denied")


def _has_tables(file: Path) -> bool:
    if not file.exists():
        return False
    with closing(sqlite3.connect(file, timeout=30)) as database:
        return database.execute("SELECT name FROM sqlite_master").fetchone() is not None


def _create(file: Path) -> None:
    """MLflow's migrations run under another name: a second job or a stop in their middle would spoil the file."""
    from mlflow import MlflowClient

    lock = Path(f"{file}.lock")
    with FileLock(lock):
        if not _has_tables(file):
            with tempfile.TemporaryDirectory(prefix=f".{file.name}-", dir=file.parent) as scratch:
                MlflowClient(f"{_SQLITE}{scratch}/new.db")
                Path(scratch, "new.db").replace(file)
    with suppress(OSError):  # from now on it guards nothing
        lock.unlink()
