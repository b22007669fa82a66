"""numba's decorators, with a disk cache that is safe for code spread over several files."""

from __future__ import annotations

import hashlib
import inspect
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from reprise_kernels.system import user_cache

_HERE = Path(__file__).parent


@cache
def _cache_folder(*folders: Path) -> str:
    """A folder in the user's cache, named by the source in these.

    numba itself checks only the file of the cached function, so would miss a change in a function that it calls.
    If this folder cannot be written, numba tries `__pycache__` and its own folder for the user.
    """
    digest = hashlib.sha256()
    for source in sorted({Path(__file__), *(file for folder in folders for file in folder.glob("*.py"))}):
        digest.update(source.read_bytes())
    return str(Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache() / "numba") / digest.hexdigest()[:16])


def _folder_of(definition: Any) -> Path:
    return Path(inspect.getfile(definition)).parent


def cached(decorator: Callable[[Any], Any], function: Callable[..., Any], uses: Iterable[Path] = (_HERE,)) -> Any:
    """Apply a numba decorator that has `cache=True`, pointing it at our folder.

    `uses` are the folders, beside the function's own, whose code or constants it is compiled from.
    """
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder(_folder_of(function), *uses)
    try:
        return decorator(function)
    finally:
        numba.config.CACHE_DIR = before


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It runs without the GIL."""
    # The order of a named tuple's fields is compiled in, so the folders of those that its module has count too.
    records = [kind for kind in function.__globals__.values() if isinstance(kind, type) and issubclass(kind, tuple)]
    uses = [_HERE, *map(_folder_of, records)]
    return cached(numba.njit(cache=True, nogil=True, error_model="numpy"), function, uses)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls."""
    return numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def called(function: Callable[..., Any]) -> Any:
    """As `inlined`, for a function too large to be copied into each caller."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
