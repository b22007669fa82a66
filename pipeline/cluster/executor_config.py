"""The `executor` keys. None of them can change a completion."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.errors import UsageError


@dataclass
class ExecutorConfig:
    """`executor=local`: one worker, in the driver's own process."""


@dataclass
class RayConfig(ExecutorConfig):
    workers: int | None = None  # unset: one for each GPU, or with no GPU one for each node
    address: str | None = None  # of a running cluster, or auto; unset: an embedded Ray
    wait_s: float = 600.0  # how long to wait for resources while there is no worker
    hang_s: float = 300.0  # a worker that makes no progress for this long is replaced

    def __post_init__(self) -> None:
        if self.workers is not None and not 1 <= self.workers <= 10_000:
            raise UsageError(f"executor.workers must be from 1 to 10,000, not {self.workers}.")
        if self.address == "":
            raise UsageError("executor.address is empty. Give HOST:PORT or auto, or leave it out for an embedded Ray.")
        if not self.wait_s > 0:
            raise UsageError(f"executor.wait_s must be above 0, not {self.wait_s}.")
        if not self.hang_s >= 2:
            raise UsageError(f"executor.hang_s must be at least 2, not {self.hang_s}.")


EXECUTORS: dict[str, type[ExecutorConfig]] = {"ray": RayConfig, "local": ExecutorConfig}
