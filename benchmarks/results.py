"""All that the benchmark has measured, as it is kept in a JSON file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

OURS, BARE = "Reprise", "bare"
CHECKS = ("first-token", "main-job", "stability", "distance")  # what is measured beside the workloads


class Case(NamedTuple):
    workload: str
    model: str


@dataclass(frozen=True)
class Run:
    workload: str
    model: str
    engine: str  # with the user's options, if any
    tokens: int  # as the workload counts them
    seconds: float
    flops: int  # that its outputs needed
    traffic: int  # and bytes of 16-bit weights
    memory: int
    aside: float | None  # CPU seconds of its processes but the one that generates
    digest: str  # of the outputs
    setting: str
    began: float  # Unix time
    took: float  # seconds, with loading

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Problem:
    workload: str  # or the name of a check
    model: str
    engine: str
    kind: str  # missing or failed
    message: str


@dataclass(frozen=True)
class Stability:
    """How many seeded outputs stayed the same."""

    model: str
    engine: str
    outputs: int
    max_tokens: int
    batches: list[int]  # the two sizes
    across_batches: int
    across_speculation: int | None  # None: not offered


@dataclass(frozen=True)
class Distance:
    """From transformers in float32: the mean KL divergence, estimated from so many sampled tokens."""

    model: str
    engine: str
    tokens: int
    divergence: float


@dataclass
class Results:
    machine: str
    threads: int
    shrink: int = 1
    bits: int = 16  # of every engine's weights
    peaks: list[list[float]] = field(default_factory=list)  # FLOP/s and bytes a second, at each start and end
    runs: list[Run] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    stability: list[Stability] = field(default_factory=list)
    distances: list[Distance] = field(default_factory=list)
    first_token_s: list[float] = field(default_factory=list)
    main_job_memory: int | None = None

    @property
    def cases(self) -> list[Case]:
        return list(dict.fromkeys(Case(run.workload, run.model) for run in self.runs))

    def by_engine(self, case: Case) -> dict[str, list[Run]]:
        found: dict[str, list[Run]] = {}
        for run in self.runs:
            if (run.workload, run.model) == case:
                found.setdefault(run.engine, []).append(run)
        return found

    def rates(self, case: Case) -> dict[str, float]:
        """Each engine's median."""
        return {engine: median(run.rate for run in runs) for engine, runs in self.by_engine(case).items()}

    def best_peer(self, case: Case) -> str | None:
        rates = self.rates(case)
        return max(filter(is_peer, rates), key=rates.__getitem__, default=None)

    def least_seconds(self, run: Run) -> float:
        """At the highest peaks that were measured. With 8 bits, a lane makes two products of half the bytes."""
        flops, bandwidth = map(max, zip(*self.peaks, strict=True))
        return max(run.flops / flops, run.traffic / bandwidth) * self.bits / 16

    def save(self, path: Path) -> None:
        draft = path.with_name(f".{path.name}")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)

    @staticmethod
    def load(path: Path) -> Results:
        stored = json.loads(path.read_text())
        kinds = {"runs": Run, "problems": Problem, "stability": Stability, "distances": Distance}
        return Results(**stored | {name: [kind(**entry) for entry in stored[name]] for name, kind in kinds.items()})


def is_peer(engine: str) -> bool:
    return engine.split()[0] not in (OURS, BARE)
