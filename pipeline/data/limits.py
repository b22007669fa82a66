"""Bounds on one row of the input. Each lies far above real use, and turns a wrong file into a quick refusal."""

from pipeline.errors import UsageError

MAX_ROW_CHARS = 16 << 20  # also of a template's output
MAX_NESTING = 100


def too_large(place: str) -> UsageError:
    return UsageError(f"Cannot read {place}: a row may have up to {MAX_ROW_CHARS:,} characters. Shorten or remove it.")


def too_deep(place: str) -> UsageError:
    return UsageError(f"Cannot read {place}: a row may nest up to {MAX_NESTING} levels. Flatten or remove it.")
