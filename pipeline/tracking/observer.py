"""What the driver tells those who watch a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.engine.output_lengths import OutputLengths


@dataclass(frozen=True)
class Progress:
    """The state of one attempt. Counters start from zero in each, and include work that was lost or done twice."""

    seconds: float  # since its first worker was ready
    completions: int  # finished in the whole run, committed or not
    earlier: int  # those of them that earlier attempts made
    total: int
    counters: Mapping[str, int]  # the engines' counters, summed over all workers, also the lost ones
    workers: Mapping[str, Mapping[str, int]]  # those of each worker that is at work
    kv_use: float  # their mean share of the KV cache in use
    replication: Mapping[str, float]  # empty if the suffix cache is not shared
    lengths: Sequence[OutputLengths] = ()  # of each worker that is at work


class Observer:
    """Is called from the driver's loop, so it must neither block nor raise. A finished job calls none."""

    def start(self, run_id: str, job: Mapping[str, Any], folder: str) -> None:
        """An attempt begins. `run_id` is the same for every attempt on one folder."""

    def update(self, progress: Progress) -> None:
        """About twice a second, once a worker is ready."""

    def finish(self, fingerprint: str, summary: Mapping[str, Any]) -> None:
        """The summary has been written."""

    def abort(self, *, stopped: bool) -> None:
        """The attempt ends unfinished: `stopped` by a signal, or else by a failure. `start` may not have come."""


class Observers(Observer):
    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def start(self, run_id: str, job: Mapping[str, Any], folder: str) -> None:
        for observer in self._observers:
            observer.start(run_id, job, folder)

    def update(self, progress: Progress) -> None:
        for observer in self._observers:
            observer.update(progress)

    def finish(self, fingerprint: str, summary: Mapping[str, Any]) -> None:
        for observer in self._observers:
            observer.finish(fingerprint, summary)

    def abort(self, *, stopped: bool) -> None:
        for observer in self._observers:
            observer.abort(stopped=stopped)
