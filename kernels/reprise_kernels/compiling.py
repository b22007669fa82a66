"""numba's decorators, with a disk cache that is safe for code spread over several files."""

from __future__ import annotations

import hashlib
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys

from reprise_kernels.system import user_cache

log = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_awaiting_a_miss: list[Callable[[], None]] = []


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


@cache
def _announce_compiling() -> None:
    log.info("Compiling for this machine. That takes a first job up to a minute, and is cached for later ones.")


@contextmanager
def before_compiling(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` once, when code within the block first turns out not to be in the cache."""
    _awaiting_a_miss.append(action)
    try:
        yield
    finally:
        with suppress(ValueError):
            _awaiting_a_miss.remove(action)


class _DiskCache(FunctionCache):
    """A file that is damaged, as by a power cut, or that cannot be written costs only the time to compile."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba's own method first imports all that it can compile, of which loading needs only the runtime.
        # Code that hashes text would need `numba.cpython.hashing` too, and ours does not.
        rtsys.initialize(context)
        try:
            found = self._load_overload(signature, context)
        except Exception:  # unpickling can raise anything
            found = None
            try:
                self.flush()
            except OSError:
                self.disable()
        if found is None:
            _announce_compiling()
            while _awaiting_a_miss:
                _awaiting_a_miss.pop()()
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


def cached(dispatcher: Any, uses: Iterable[Path] = (_HERE,)) -> Any:
    """Give a numba function that is not compiled yet a cache in our folder.

    `uses` are the folders, beside the function's own, whose code or constants it is compiled from.
    """
    function = dispatcher.__wrapped__
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder(_folder_of(function), *uses)
    try:
        dispatcher._cache = _DiskCache(function)
    finally:
        numba.config.CACHE_DIR = before
    return dispatcher


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a short function that Python calls. It keeps the GIL, as to get that back may take milliseconds."""
    return _compile(function, nogil=False)


def compiled_nogil(function: Callable[..., Any]) -> Any:
    """As `compiled`, for a function that runs long, or in several threads at once."""
    return _compile(function, nogil=True)


def _compile(function: Callable[..., Any], *, nogil: bool) -> Any:
    # The order of a named tuple's fields is compiled in, so the folders of those that its module has count too.
    records = [kind for kind in function.__globals__.values() if isinstance(kind, type) and issubclass(kind, tuple)]
    uses = [_HERE, *map(_folder_of, records)]
    return cached(numba.njit(nogil=nogil, error_model="numpy", no_cfunc_wrapper=True)(function), uses)


class _LinkedLibrary(JITCodeLibrary):
    """Code that is only ever linked into its callers.

    numba would optimise it and make machine code of it, and then again as a part of each caller, at every depth.
    """

    def _optimize_final_module(self) -> None:
        """The outermost caller's optimisation covers it."""

    def _finalize_specific(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # takes the copy that callers get
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # LLVM emits no such function
        super()._finalize_specific()


class _LinkedCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _LinkedLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def linked(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only compiled code calls, with these of numba's options."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(pipeline_class=_LinkedCompiler, error_model="numpy", **wrappers, **options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """As `linked`, for a function that is copied into each caller."""
    return linked(function, forceinline=True)


def called(function: Callable[..., Any]) -> Any:
    """As `linked`, for a function too large to be copied into each caller."""
    return linked(function)
