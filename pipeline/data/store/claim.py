"""One driver for a folder at a time, on any storage and without comparing clocks.

A driver writes a file of its own and then looks for others, so of two that start together at least one sees the
other. It rewrites the file as a heartbeat. A claim is dead if its process is gone from this machine, or if it stands
still while we watch.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location, StorageError
from pipeline.errors import JobError, UsageError

BEAT_S = 2.0
STALE_S = 12.0


class Claim:
    """Hold a run folder for the length of a `with` block."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._file = folder.claims / f"{secrets.token_hex(8)}.json"
        self._holder = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        self._holder["born"] = psutil.Process().create_time()
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="claim", daemon=True)
        self._taken_over = False

    def __enter__(self) -> Claim:
        while True:
            for rival in self._rivals():
                self._outlast(rival)
            self._write()
            if not self._rivals():
                break
            self._file.delete()
            time.sleep(random.SystemRandom().uniform(0.05, 0.5))
        self._heart.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._released.set()
        self._heart.join(timeout=3)  # with the store down, leave the claim to go stale

    def check(self) -> None:
        if self._taken_over:
            raise JobError(f"Another driver took over {self._folder} while this one stood still. Leave it to that one.")

    def _rivals(self) -> list[Location]:
        names = self._folder.claims.names()
        return [self._folder.claims / name for name in names if name != self._file.name and name.endswith(".json")]

    def _outlast(self, rival: Location) -> None:
        """Return once the rival's claim is gone, or raise if its driver lives."""
        with contextlib.suppress(FileNotFoundError):
            first = rival.read()
            try:
                holder = json.loads(first)
                alive = _lives(holder) if holder["machine"] == self._holder["machine"] else None
            except (KeyError, TypeError, ValueError):
                alive = False
            deadline = time.monotonic() + STALE_S
            while alive is None and time.monotonic() < deadline:
                time.sleep(0.25)
                alive = rival.read() != first or None
            if alive:
                time.sleep(0.1)
                rival.read()  # one that started together with us has withdrawn by now
                raise UsageError(
                    f"{self._folder} is in use by a running driver (process {holder['pid']} on {holder['host']}). "
                    "Wait for it, stop it, or choose another output.dir."
                )
            rival.delete()

    def _write(self) -> None:
        self._file.write(json.dumps(self._holder | {"beat": time.time()}).encode(), sync=False)

    def _beat(self) -> None:
        while not self._taken_over and not self._released.wait(BEAT_S):
            with contextlib.suppress(StorageError):  # the job's own writes report a failing store
                if self._file.exists() or not self._rivals():
                    self._write()
                else:
                    self._taken_over = True
        with contextlib.suppress(StorageError):
            self._file.delete()
            if not self._rivals():
                self._folder.claims.delete()


def _machine() -> str:
    """Equal for two processes when a process id means the same to both."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _lives(holder: dict[str, Any]) -> bool | None:
    """None if the id is in use, but perhaps by another process."""
    try:
        process = psutil.Process(holder["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        return process.create_time() == holder["born"] or None
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None
