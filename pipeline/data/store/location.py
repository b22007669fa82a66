"""Files and folders, on this machine or behind a URL, with atomic writes, retries and no credentials in messages."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from pipeline.data.store.credentials import redact, redact_from
from pipeline.errors import JobError, UsageError

T = TypeVar("T")

_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]+)://(?:(?P<user>[^/@:]*)(?::(?P<secret>[^@]*))?@)?"
    r"(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?\w+=.*)?",
    re.DOTALL,
)
_OBJECT_STORES = ("s3", "gs", "gcs", "abfs", "abfss")  # pyarrow's own, where an object appears whole or not at all
_FINAL = re.compile(r"ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED")
_UNFINISHED = re.compile(r"\..+\.[0-9a-f]{12}\.tmp")
FIRST_CONTACT_S = 2.0  # a store that has never answered is more likely misspelt than down
OUTAGE_S = 120.0


class StorageError(JobError):
    """A read or a write failed for good. `full` says that the cause is a lack of space."""

    full = False


@dataclass
class _Store:
    files: Any
    root: str
    answered: bool = False
    leaving: bool = False


@cache
def _open_store(base: str) -> _Store:
    try:
        if not base:
            return _Store(fs.LocalFileSystem(), "")
        if base.partition(":")[0] in _OBJECT_STORES:
            files, root = fs.FileSystem.from_uri(base)
            if isinstance(files, fs.S3FileSystem):
                # A URL cannot ask for this: a small file is one PUT, not a multipart upload that a kill would orphan.
                files = fs.S3FileSystem(**files.__reduce__()[1][0] | {"allow_delayed_open": True})
            return _Store(files, root)
        import fsspec  # type: ignore[import-untyped]

        files, root = fsspec.core.url_to_fs(base)
        return _Store(fs.PyFileSystem(fs.FSSpecHandler(files)), root)
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(f"Cannot open {redact(base)}: {redact_from(str(error), base)}") from None


@dataclass(frozen=True)
class Location:
    """A file or a folder. It pickles, so a worker can be told of it, and it prints without credentials."""

    base: str  # the URL that opens its file system; empty for this machine's
    path: str  # below that

    @staticmethod
    def of(address: str | os.PathLike[str]) -> Location:
        """The location of a path or a URL. The path of an object store's URL is taken as it is written."""
        address = os.fspath(address)
        url = _URL.fullmatch(address)
        if url is None or url["scheme"] == "file":
            path = address if url is None else unquote(url["host"].removeprefix("localhost") + url["path"])
            return Location("", os.path.abspath(os.path.expanduser(path)))
        if url["scheme"] not in _OBJECT_STORES:
            return Location(address.rstrip("/"), "")
        login = ":".join(quote(unquote(part), safe="") for part in (url["user"], url["secret"]) if part is not None)
        return Location(
            f"{url['scheme']}://{login and login + '@'}{url['host']}{url['query'] or ''}", url["path"].rstrip("/")
        )

    @property
    def address(self) -> str:
        """What `of` takes to give this location again. It may hold credentials: print `str(location)` instead."""
        start, mark, query = self.base.partition("?")
        return start + self.path + mark + query

    @property
    def local(self) -> bool:
        return not self.base

    @property
    def name(self) -> str:
        return (self.path or self.base.partition("?")[0]).rpartition("/")[2]

    def __truediv__(self, name: str) -> Location:
        return Location(self.base, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return redact(self.address)

    __repr__ = __str__

    def expect_reachable(self) -> None:
        """Another process has reached this store, so treat its silence as an outage and wait it out."""
        _open_store(self.base).answered = True

    @contextlib.contextmanager
    def without_retries(self) -> Iterator[None]:
        """Within the block no outage is waited out, by any thread: for a driver that is on its way out."""
        store = _open_store(self.base)
        store.leaving = True
        try:
            yield
        finally:
            store.leaving = False

    def exists(self) -> bool:
        return self._kind() != fs.FileType.NotFound

    def is_folder(self) -> bool:
        return bool(self._kind() == fs.FileType.Directory)

    def names(self) -> list[str]:
        """The sorted names in this folder; none if it does not exist."""
        found = self._do("list", lambda files, path: files.get_file_info(fs.FileSelector(path, allow_not_found=True)))
        return sorted(entry.base_name for entry in found)

    def open(self) -> pa.NativeFile:
        """Open for reading in order, without decompressing. Raises FileNotFoundError."""
        if self.local:  # pyarrow's own stream asks for the size, which a pipe does not have
            return self._do("read", lambda _, path: pa.PythonFile(open(path, "rb"), "r"))
        return self._do("read", lambda files, path: files.open_input_stream(path, compression=None))

    def open_seekable(self) -> pa.NativeFile:
        """Open for reading in any order. Raises FileNotFoundError."""
        return self._do("read", lambda files, path: files.open_input_file(path))

    def read(self) -> bytes:
        """The whole file. Raises FileNotFoundError."""

        def read(files: Any, path: str) -> bytes:
            with files.open_input_file(path) as stream:
                return bytes(stream.read())

        return self._do("read", read)

    def write(self, data: bytes, *, sync: bool = True) -> None:
        """Replace the file. A reader sees the old bytes or the new ones; with `sync`, also after a power cut."""
        if self.local:
            self._do("write", lambda _, path: _write_local(path, data, sync))
        elif self.base.partition(":")[0] in _OBJECT_STORES:
            self._do("write", lambda files, path: _put(files, path, data))
        else:
            self._do("write", lambda files, path: _put_and_move(files, path, data))

    def delete(self) -> None:
        """Remove the file, or the folder with all in it, if it exists."""

        def delete(files: Any, path: str) -> None:
            kind = files.get_file_info(path).type
            if kind == fs.FileType.File:
                files.delete_file(path)
            elif kind == fs.FileType.Directory and self.local:
                shutil.rmtree(path, ignore_errors=True)
            elif kind == fs.FileType.Directory:
                files.delete_dir(path)

        with contextlib.suppress(FileNotFoundError):
            self._do("delete", delete)

    def sweep(self) -> None:
        """Remove from this folder what killed writers left under hidden names."""
        for name in filter(_UNFINISHED.fullmatch, self.names()):
            (self / name).delete()

    def _kind(self) -> Any:
        return self._do("reach", lambda files, path: files.get_file_info(path).type)

    def _do(self, verb: str, action: Callable[[Any, str], T]) -> T:
        store = _open_store(self.base)
        deadline = time.monotonic() + (OUTAGE_S if store.answered else FIRST_CONTACT_S)
        pause = 0.25
        while True:
            try:
                result = action(store.files, store.root.rstrip("/") + self.path if self.path else store.root)
            except (OSError, pa.ArrowInvalid) as error:
                if isinstance(error, FileNotFoundError) and verb in ("read", "delete"):
                    raise FileNotFoundError(errno.ENOENT, "No such file", str(self)) from None
                final = self.local or store.leaving or getattr(error, "errno", 0) in (errno.EACCES, errno.ENOSPC)
                if final or isinstance(error, ValueError) or _FINAL.search(str(error)) or time.monotonic() > deadline:
                    raise self._failure(verb, error) from None
                time.sleep(pause)
                pause = min(2 * pause, 8)
            else:
                store.answered = True
                return result

    def _failure(self, verb: str, error: Exception) -> StorageError:
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if self.local and number else redact_from(str(error), self.base).rstrip(". \n")
        full = number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room there" if full else "Check the address and its permissions"
        failure = StorageError(f"Cannot {verb} {self}: {cause}. {remedy}, and run the job again.")
        failure.full = full
        return failure


def _hidden(path: str) -> tuple[str, str]:
    """A file's folder, and a name in it that readers of Parquet folders pass over."""
    folder, _, name = path.rpartition("/")
    return folder, f"{folder}/.{name}.{secrets.token_hex(6)}.tmp"


def _write_local(path: str, data: bytes, sync: bool) -> None:
    folder, hidden = _hidden(path)
    os.makedirs(folder, exist_ok=True)
    try:
        with open(hidden, "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(hidden, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(hidden)
        raise
    if sync:
        handle = os.open(folder, os.O_RDONLY)
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(handle)
        os.close(handle)


def _put(files: Any, path: str, data: bytes) -> None:
    with files.open_output_stream(path, compression=None) as stream:
        stream.write(data)


def _put_and_move(files: Any, path: str, data: bytes) -> None:
    folder, hidden = _hidden(path)
    files.create_dir(folder)
    try:
        _put(files, hidden, data)
        files.move(hidden, path)
    except OSError:
        with contextlib.suppress(OSError):
            files.delete_file(hidden)
        raise
