"""Files and folders, on this machine or behind a URL.

pyarrow's file systems do the work. This module adds atomic writes, retries, and messages without credentials.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import IO, TypeVar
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
_AZURE = ("abfs", "abfss")
_OBJECT_STORES = ("s3", "gs", "gcs", *_AZURE)  # pyarrow's own
_REFUSED = re.compile(
    r"ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED"
    r"|AuthenticationFailed|Authorization\w*(Failure|Mismatch)|ContainerNotFound"
)
_STORE_OPTIONS = {
    "s3": "allow_delayed_open=true",  # a small file is then one PUT, not a multipart upload that a kill would orphan
    **dict.fromkeys(_AZURE, "background_writes=false"),  # or a large file's uploads would queue up in memory
}
_TEMPORARY_NAME = re.compile(r"\..+\.[0-9a-f]{12}\.tmp")
_CHUNK_BYTES = 16 << 20  # of a large file, the most that is in memory
FIRST_CONTACT_S = 2.0  # a store that has never answered is more likely misspelt than down
OUTAGE_S = 120.0


class StorageError(JobError):
    """A read or a write failed for good. `full` says that the cause is a lack of space."""

    full = False


@dataclass
class _Store:
    files: fs.FileSystem
    root: str
    reached: bool = False  # it has answered once, so a failure is an outage
    retries: bool = True


@cache
def _open_store(base: str) -> _Store:
    if not base:
        return _Store(fs.LocalFileSystem(), "", retries=False)
    scheme = base.partition(":")[0]
    uri = base if scheme in _OBJECT_STORES else f"fsspec+{base}"
    if scheme in _STORE_OPTIONS:
        uri += ("&" if "?" in uri else "?") + _STORE_OPTIONS[scheme]
    try:
        return _Store(*fs.FileSystem.from_uri(uri))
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
        authority = f"{login}@{url['host']}" if login else url["host"]
        return Location(f"{url['scheme']}://{authority}{url['query'] or ''}", url["path"].rstrip("/"))

    @property
    def address(self) -> str:
        """What `of` takes to give this location again. It may hold credentials: print `str(location)` instead."""
        start, mark, query = self.base.partition("?")
        return start + self.path + mark + query

    @property
    def local(self) -> bool:
        return not self.base

    @property
    def atomic_writes(self) -> bool:
        """False on Azure, where pyarrow empties a file when it opens it, and fills it when it closes it."""
        return self._scheme not in _AZURE

    @property
    def _scheme(self) -> str:
        return self.base.partition(":")[0]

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
        _open_store(self.base).reached = True

    @contextlib.contextmanager
    def without_retries(self) -> Iterator[None]:
        """Within the block no outage is waited out, by any thread: for a driver that is on its way out."""
        store = _open_store(self.base)
        retries, store.retries = store.retries, False
        try:
            yield
        finally:
            store.retries = retries

    def exists(self) -> bool:
        return bool(self._info().type != fs.FileType.NotFound)

    def is_written(self) -> bool:
        """Whether the file exists, and is not the empty one of a write that is under way or was cut short."""
        return self._is_written(self._info())

    def written_names(self) -> list[str]:
        """The `names` of the files for which `is_written` holds."""
        return sorted(entry.base_name for entry in self._list() if self._is_written(entry))

    def is_folder(self) -> bool:
        return bool(self._info().type == fs.FileType.Directory)

    def entries(self) -> dict[str, bool]:
        """The names in this folder, each with whether it is a folder; none if this does not exist."""
        return {entry.base_name: entry.type == fs.FileType.Directory for entry in self._list()}

    def names(self) -> list[str]:
        return sorted(self.entries())

    def open(self) -> pa.NativeFile:
        """Open for reading in order, without decompressing. Raises FileNotFoundError."""
        if self.local:  # pyarrow's own stream asks for the size, which a pipe does not have
            return self._call("read", lambda _, path: pa.PythonFile(open(path, "rb"), "r"))
        return self._call("read", lambda files, path: files.open_input_stream(path, compression=None))

    def open_seekable(self) -> pa.NativeFile:
        """Open for reading in any order. Raises FileNotFoundError."""
        return self._call("read", lambda files, path: files.open_input_file(path))

    def read(self) -> bytes:
        """The whole file. Raises FileNotFoundError."""

        def read(files: fs.FileSystem, path: str) -> bytes:
            with files.open_input_file(path) as stream:
                return bytes(stream.read())

        return self._call("read", read)

    def sha256(self) -> str:
        """Raises FileNotFoundError."""

        def checksum(files: fs.FileSystem, path: str) -> str:
            hasher = hashlib.sha256()
            with files.open_input_file(path) as stream:
                while chunk := stream.read(min(_CHUNK_BYTES, stream.size())):
                    hasher.update(chunk)
            return hasher.hexdigest()

        return self._call("read", checksum)

    def write(self, data: bytes | IO[bytes], *, sync: bool = True) -> None:
        """Replace the file. A reader sees the old bytes or the new ones; with `sync`, also after a power cut.

        Without `atomic_writes` it may also see none.
        """
        data = io.BytesIO(data) if isinstance(data, bytes) else data
        if self._scheme in _OBJECT_STORES:
            self._call("write", partial(_put, data=data))
        else:
            self._call("write", partial(_put_and_rename, data=data, fsync=sync and self.local))

    def delete(self) -> None:
        """Remove the file, or the folder with all in it, if it exists."""

        def delete(files: fs.FileSystem, path: str) -> None:
            kind = files.get_file_info(path).type
            if kind == fs.FileType.File:
                files.delete_file(path)
            elif kind == fs.FileType.Directory and self.local:
                shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that a worker still has open
            elif kind == fs.FileType.Directory:
                files.delete_dir(path)

        with contextlib.suppress(FileNotFoundError):
            self._call("delete", delete)

    def sweep(self) -> None:
        """Remove from this folder what killed writers left under hidden names."""
        for name in filter(_TEMPORARY_NAME.fullmatch, self.names()):
            (self / name).delete()

    def _info(self) -> fs.FileInfo:
        return self._call("reach", lambda files, path: files.get_file_info(path))

    def _list(self) -> list[fs.FileInfo]:
        def listing(files: fs.FileSystem, path: str) -> list[fs.FileInfo]:
            return list(files.get_file_info(fs.FileSelector(path, allow_not_found=True)))

        try:
            return self._call("list", listing)
        except FileNotFoundError:  # pyarrow raises it all the same if another process makes the folder just then
            return []

    def _is_written(self, entry: fs.FileInfo) -> bool:
        return bool(entry.type != fs.FileType.NotFound and (self.atomic_writes or entry.size))

    def _call(self, verb: str, action: Callable[[fs.FileSystem, str], T]) -> T:
        """Call `action` with the file system and this path in it, and try again for as long as an outage may last."""
        store = _open_store(self.base)
        path = store.root.rstrip("/") + self.path if self.path else store.root
        if self._scheme in _AZURE:
            path = path.lstrip("/")  # the root is empty if the container is in the path, and not in the authority
        deadline = time.monotonic() + (OUTAGE_S if store.reached else FIRST_CONTACT_S)
        pause = 0.25
        while True:
            try:
                result = action(store.files, path)
            except (OSError, pa.ArrowInvalid) as error:
                if isinstance(error, FileNotFoundError) and verb in ("read", "list", "delete"):
                    raise FileNotFoundError(errno.ENOENT, "No such file", str(self)) from None
                if not store.retries or _is_permanent(error) or time.monotonic() > deadline:
                    raise self._failure(verb, error) from None
                time.sleep(pause)
                pause = min(2 * pause, 8)
            else:
                store.reached = True
                return result

    def _failure(self, verb: str, error: Exception) -> StorageError:
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if self.local and number else redact_from(str(error), self.base).rstrip(". \n")
        full = number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room there" if full else "Check the address and its permissions"
        failure = StorageError(f"Cannot {verb} {self}: {cause}. {remedy}, and run the job again.")
        failure.full = full
        return failure


def _is_permanent(error: Exception) -> bool:
    refused = getattr(error, "errno", None) in (errno.EACCES, errno.ENOSPC) or _REFUSED.search(str(error))
    return bool(refused) or isinstance(error, pa.ArrowInvalid)


def _put(files: fs.FileSystem, path: str, data: IO[bytes]) -> None:
    size = data.seek(0, os.SEEK_END)
    data.seek(0)
    with files.open_output_stream(path, compression=None) as stream:
        for start in range(0, size, _CHUNK_BYTES):
            if start and files.type_name == "s3":  # on Azure a flush would publish the file's start
                stream.flush()  # or the uploads would queue up in memory
            stream.write(data.read(min(_CHUNK_BYTES, size - start)))


def _put_and_rename(files: fs.FileSystem, path: str, data: IO[bytes], *, fsync: bool) -> None:
    folder, _, name = path.rpartition("/")
    temporary = f"{folder}/.{name}.{secrets.token_hex(6)}.tmp"  # readers of Parquet folders pass over hidden names
    files.create_dir(folder)
    try:
        _put(files, temporary, data)
        if fsync:
            _fsync(temporary)
        files.move(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            files.delete_file(temporary)
        raise
    if fsync:
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            _fsync(folder)


def _fsync(path: str) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
