"""`grader=python`: the user's own function."""

from __future__ import annotations

import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

from pipeline.data.store.reader import record_of
from pipeline.errors import UsageError
from pipeline.grading.grader_config import is_score
from pipeline.grading.outcome import Outcome, Submission, describe, ungraded


class PythonGrader:
    def __init__(self, function: str, working_folder: str) -> None:
        """Raises UsageError."""
        self._function = _import_function(function, working_folder)

    def __call__(self, submission: Submission, extracted: str | None) -> Outcome:
        assert submission.stored is not None
        record = record_of(submission.stored | {"answer": submission.text})
        row = submission.stored["input"]
        returned = self._function(record, json.loads(row) if isinstance(row, str) else row)
        if hasattr(returned, "__float__") and not isinstance(returned, str) and is_score(float(returned)):
            return Outcome(extracted, float(returned))
        shown = repr(returned) if isinstance(returned, str | float | None) else f"a {type(returned).__name__}"
        return ungraded("no_number", f"the function returned {shown}.", extracted)


def _import_function(function: str, working_folder: str) -> Callable[..., Any]:
    """A module is looked for in the working folder first, as by `python -m`. A file's own folder comes before that."""
    module, _, name = function.rpartition(":")
    sys.path.insert(0, working_folder)
    try:
        found = reduce(getattr, name.split("."), _import_module(module, working_folder))
    except BaseException as error:  # a script may call sys.exit
        raise UsageError(
            f"grader.function={function} cannot be imported: {describe(error).rstrip('.'):.300}. Name a function "
            f"of a module that is installed, on PYTHONPATH or in {working_folder}."
        ) from None
    if not _takes_record_and_row(found):
        raise UsageError(f"grader.function={function} must be a plain function of two arguments: `def f(record, row)`.")
    return found


def _import_module(module: str, working_folder: str) -> Any:
    if not module.endswith(".py"):
        return importlib.import_module(module)
    path = os.path.join(working_folder, os.path.expanduser(module))
    if not os.path.isfile(path):
        raise FileNotFoundError(path)
    folder, file = os.path.split(path)
    sys.path.insert(0, folder)
    imported = importlib.import_module(file.removesuffix(".py"))
    if not os.path.samefile(getattr(imported, "__file__", None) or folder, path):
        raise ImportError(f"another module has the name of {file}, so rename the file")
    return imported


def _takes_record_and_row(function: Any) -> bool:
    try:
        inspect.signature(function).bind("record", "row")
    except TypeError:
        return False
    except ValueError:  # compiled code need not have a signature
        return True
    return not inspect.iscoroutinefunction(function)
