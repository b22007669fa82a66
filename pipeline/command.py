"""What every command shares: its name as the user typed it, its log, and its failures as exit codes."""

from __future__ import annotations

import argparse
import gc
import io
import logging
import multiprocessing
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from pipeline.errors import JobError, UsageError
from pipeline.logs import logging_to
from pipeline.signals import Stopped, stop_on_signals

PROGRAM = "reprise"
# New objects between garbage collections. At Python's own threshold, the collector takes a fifth of the imports' time.
RARE_COLLECTIONS = 100_000
_in_terminal = False


def command_line(command: str, *words: str) -> str:
    """One of our commands, spelled as the running one was, so that the user's shell will find it."""
    typed = sys.argv[0]
    if os.path.basename(typed) != PROGRAM:
        return shlex.join([_shortest(sys.executable), "-m", f"pipeline.{command}", *words])
    return shlex.join([_shortest(typed), command, *words])


def _shortest(program: str) -> str:
    """The bare name if PATH finds the program, a relative path if it is below the working folder, or else its path."""
    name = os.path.basename(program)
    if shutil.which(name) == program:
        return name
    here = os.path.join(os.getcwd(), "")
    return program.removeprefix(here) if os.path.dirname(program.removeprefix(here)) else program


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    """Options cannot be abbreviated, since adding one could then make a script's abbreviation ambiguous."""
    return argparse.ArgumentParser(prog=command_line(command), description=description, allow_abbrev=False)


def guarded(work: Callable[[], int], *, failure: int = 1, resume: Callable[[], str] | None = None) -> int:
    """The exit code of a command's work. `failure` is that of a JobError; `resume` gives the command that goes on."""
    try:
        with terminal():
            return work()
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except JobError as error:
        print(f"Error: {error}" + (f"\nTo resume: {resume()}" if resume else ""), file=sys.stderr)
        return failure
    except Stopped as stop:
        print("\nStopped." + (f" To resume: {resume()}" if resume else ""), file=sys.stderr)
        return stop.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return failure


def leave(code: int) -> NoReturn:
    """End the process with this exit code."""
    # After a failure a thread may be in a kernel or waiting for storage, which would hold up or crash an orderly exit.
    # But only that exit ends the processes of a Hydra launcher, and with those the jobs did not run in this one.
    if code not in (0, 3) and not multiprocessing.active_children():
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
    gc.freeze()  # or the last collection would walk every library's objects
    sys.exit(code)


@contextmanager
def terminal() -> Iterator[None]:
    """Within the block the log goes to stderr, and SIGINT and SIGTERM raise Stopped. Such blocks may be nested."""
    global _in_terminal
    if _in_terminal:
        yield
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a scheduler's locale may be ASCII, and ids and prompts are not
        sys.stdout.reconfigure(errors="backslashreplace")
    thresholds = gc.get_threshold()
    gc.set_threshold(RARE_COLLECTIONS)
    _in_terminal = True
    try:
        with stop_on_signals(), logging_to(_write_above_the_bar):
            yield
    finally:
        _in_terminal = False
        gc.set_threshold(*thresholds)


def _write_above_the_bar(level: int, text: str) -> None:
    from tqdm import tqdm

    tqdm.write(("Warning: " if level >= logging.WARNING else "") + text, sys.stderr)
