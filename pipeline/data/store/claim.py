"""One driver for a run folder at a time, on any storage and without comparing clocks.

An object store has no locks, so a claim is a lease. A driver writes a file of its own and then looks for others: of two
that start together, at least one sees the other. It rewrites the file as a heartbeat, and a claim whose file stops
changing has expired. It also holds a file lock on its own host, so that a restart there need not wait for that.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import secrets
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location, StorageError
from pipeline.errors import JobError, UsageError

HEARTBEAT_S = 2.0
EXPIRY_S = 12.0


class Claim:
    """Hold a run folder for the length of a `with` block."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._file = folder.claims / f"{secrets.token_hex(8)}.json"
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._renew_until_released, name="claim", daemon=True)
        self._taken_over = False

    def __enter__(self) -> Claim:
        with contextlib.ExitStack() as held:
            held.callback(_host_lock(self._file).unlink, missing_ok=True)
            held.enter_context(FileLock(_host_lock(self._file)))
            while not self._try_to_claim():
                time.sleep(random.SystemRandom().uniform(0.05, 0.5))
            self._held = held.pop_all()
        self._heartbeat.start()
        return self

    def __exit__(self, *_: Any) -> None:
        with self._held:
            self._released.set()
            self._heartbeat.join(timeout=3)  # with the store down, leave the claim to expire

    def check(self) -> None:
        if self._taken_over:
            raise JobError(f"Another driver took over {self._folder} while this one stood still. Leave it to that one.")

    def _try_to_claim(self) -> bool:
        """False if another driver tried at the same moment. Raises UsageError if a running one has the folder."""
        for other in self._other_claims():
            if holder := _live_holder(other):
                raise UsageError(
                    f"{self._folder} is in use by a running driver ({holder}). "
                    "Wait for it, stop it, or choose another output.dir."
                )
            other.delete()
            with contextlib.suppress(PermissionError):  # it may be another user's
                _host_lock(other).unlink(missing_ok=True)
        self._write()
        contended = bool(self._other_claims())
        if contended:
            self._file.delete()
        return not contended

    def _other_claims(self) -> list[Location]:
        return [claim for claim in _claims(self._folder) if claim != self._file]

    def _write(self) -> None:
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "beat": time.time()}
        self._file.write(json.dumps(holder).encode(), sync=False)

    def _renew_until_released(self) -> None:
        while not self._taken_over and not self._released.wait(HEARTBEAT_S):
            with contextlib.suppress(StorageError):  # the job's own writes report a failing store
                if self._file.exists() or not self._other_claims():
                    self._write()
                else:
                    self._taken_over = True
        with contextlib.suppress(StorageError):
            self._file.delete()
            if not self._other_claims():
                self._folder.claims.delete()


def running_driver(folder: RunFolder) -> str | None:
    """The process and host of the driver that has the folder. Of one that died on another host, it takes EXPIRY_S."""
    return next(filter(None, map(_live_holder, _claims(folder))), None)


def _claims(folder: RunFolder) -> list[Location]:
    return [folder.claims / name for name in folder.claims.names() if name.endswith(".json")]


def _live_holder(claim: Location) -> str | None:
    try:
        if not _is_live(claim):
            return None
        time.sleep(0.1)  # a driver that started together with another has withdrawn by then
        deadline = time.monotonic() + EXPIRY_S
        while not (stored := claim.read()) and time.monotonic() < deadline:  # on Azure, each heartbeat empties it first
            time.sleep(0.05)
    except FileNotFoundError:
        return None
    return "process {pid} on {host}".format_map(json.loads(stored)) if stored else "a process that is writing its claim"


def _host_lock(claim: Location) -> Path:
    """It has the host's name, as hosts may share a temporary folder without sharing its locks."""
    return Path(tempfile.gettempdir(), f"reprise-{socket.gethostname()}-{claim.name}.lock")


def _is_live(claim: Location) -> bool:
    lock = _host_lock(claim)
    if os.access(lock, os.W_OK):  # its driver ran on this host
        try:
            with FileLock(lock, timeout=0.1):  # another process may be looking at it too
                return False
        except Timeout:
            return True
    first, deadline = claim.read(), time.monotonic() + EXPIRY_S
    while time.monotonic() < deadline:
        time.sleep(0.25)
        if claim.read() != first:
            return True
    return False
