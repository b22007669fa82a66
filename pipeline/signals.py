"""SIGINT and SIGTERM: as an exception that unwinds the driver, or held back while an engine steps."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_received: list[int] = []


class Stopped(KeyboardInterrupt):
    """A signal ended the job, which is ready to resume."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """The block raises Stopped at the first signal. Later ones are ignored, to let the clean-up end."""

    def stop(number: int, _: Any) -> None:
        if not _received:
            _received.append(number)
            raise Stopped(number)

    with handlers_kept():
        for number in _STOP_SIGNALS:
            signal.signal(number, stop)
        try:
            yield
        except BaseException:
            raise_if_stopped()  # compiled code may have turned the exception into another
            raise
        finally:
            _received.clear()


def raise_if_stopped() -> None:
    """Call it in long loops: the handler's exception is lost if it lands in a finaliser or a library's catch-all."""
    if _received:
        raise Stopped(_received[0])


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Their Python handlers run after the block, so that none can raise in the middle of it."""
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield
        return
    pending: dict[int, None] = {}  # in the order of their arrival
    try:
        with ExitStack() as restoring:
            for number in _STOP_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    restoring.callback(signal.signal, number, handler)
                    signal.signal(number, lambda arrived, _: pending.setdefault(arrived))
            yield
    finally:
        for arrived in pending:
            signal.raise_signal(arrived)


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Put the signal handlers back after a call that replaces them, as `ray.init` does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    except SystemExit as leaving:
        if leaving.code == signal.SIGTERM:  # Ray's handler caught the signal and called sys.exit: give it to ours
            signal.raise_signal(signal.SIGTERM)
        raise
