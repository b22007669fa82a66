"""Start an embedded Ray or join a running one, and leave nothing of ours behind."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

import psutil

from pipeline.cluster.config import RayConfig
from pipeline.cluster.signals import handlers_kept
from pipeline.data.store.credentials import redact
from pipeline.errors import JobError, UsageError

_OBJECT_STORE_BYTES = 128 << 20  # only snapshots of the suffix cache pass through it


@contextlib.contextmanager
def ray_session(config: RayConfig) -> Iterator[None]:
    """A Ray that the caller has connected to already is used as it is, and left running."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if config.address is None:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # listen on loopback only; read on import
    import ray

    earlier = set(psutil.Process().children())
    try:
        with handlers_kept():
            _connect(ray, config.address)
        yield
    finally:
        # Ray's own shutdown waits for each process in turn, and misses those of a start that was cut short.
        ours = [child for child in psutil.Process().children() if child not in earlier and _is_ray(child)]
        family = [relative for child in ours for relative in (child, *_descendants(child))]
        ray.shutdown()
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _connect(ray: Any, address: str | None) -> None:
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address is None:
        try:
            ray.init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **quiet)
        except Exception as error:
            raise JobError(f"Ray did not start: {error} To run without it, use executor=local.") from None
        return
    if "://" in address:
        raise UsageError(
            f"executor.address is {redact(address)}, but must be the head node's HOST:PORT, or auto. "
            "From outside the cluster, use `ray job submit` with executor.address=auto."
        )
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray itself would try for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, **quiet)
    except (OSError, OverflowError, ValueError, ray.exceptions.RayError) as error:
        raise JobError(
            f"Cannot join the Ray cluster at executor.address={address}: {str(error).rstrip('.')}. "
            "Check that it is running, or leave the key out for an embedded Ray."
        ) from None


def _is_ray(process: psutil.Process) -> bool:
    try:
        return any(f"{os.sep}ray{os.sep}" in word for word in process.cmdline()[:3])
    except psutil.Error:
        return False


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []
