"""What every command shares: its name as the user typed it, its log, and its failures as exit codes."""

from __future__ import annotations

import argparse
import gc
import io
import logging
import multiprocessing
import os
import re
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
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line break
_in_terminal = False


def printable(text: str) -> str:
    """Control characters in a user's data would be commands to the terminal."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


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
            code = work()
            print(end="", flush=True)
            return code
    except UsageError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 2
    except JobError as error:
        print(printable(f"Error: {error}") + (f"\nTo resume: {resume()}" if resume else ""), file=sys.stderr)
        return failure
    except Stopped as stop:
        print("\nStopped." + (f" To resume: {resume()}" if resume else ""), file=sys.stderr)
        return stop.exit_code
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # that is a reader such as `head`, which has seen enough
            if _stdout_works():
                raise
            print(f"Error: Cannot write to stdout: {error.strerror}. Make room, or redirect it.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return failure


def print_help(text: str) -> int:
    """Returns the exit code."""

    def write() -> int:
        print(text)
        return 0

    return guarded(write)


def _stdout_works() -> bool:
    """The error of a failed write does not name its file."""
    try:
        print(flush=True)
    except OSError:
        return False
    return True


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

    tqdm.write(("Warning: " if level >= logging.WARNING else "") + printable(text), sys.stderr)
