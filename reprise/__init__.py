"""Batch generation for language models that repeats bit for bit. These are the public names."""

from importlib.util import find_spec
from pathlib import Path


def _refuse_shadowed_packages() -> None:
    """The code lives in two packages with common names. Look before importing, which would run the user's module."""
    for name in ("pipeline", "drafters"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent.parent != Path(__file__).resolve().parent.parent:
            raise ImportError(
                f"{spec.origin} hides the package `{name}`, which reprise needs. Rename it, or move it into a "
                "package of your own."
            )


_refuse_shadowed_packages()

from pipeline.api import LLM, JobError, JobResult, Record, Score, UsageError, generate, run_job  # noqa: E402

__all__ = ["LLM", "JobError", "JobResult", "Record", "Score", "UsageError", "generate", "run_job"]
