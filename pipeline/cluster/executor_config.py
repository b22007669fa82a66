"""The `executor` keys. None of them can change a completion."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.errors import UsageError, require


@dataclass
class ExecutorConfig:
    """`executor=local`: one worker, in the driver's own process."""


@dataclass
class RayConfig(ExecutorConfig):
    workers: int | None = None  # unset: one for each GPU, or with no GPU one for each node
    address: str | None = None  # of a running cluster, or auto; unset: an embedded Ray
    wait_s: float = 600.0  # how long to wait for resources while there is no worker
    hang_s: float = 300.0  # a worker that makes no progress for this long is replaced
    use_cpu_nodes: bool = False  # beside the GPUs' workers, one on each node without a GPU; needs the numerics exact-1

    def __post_init__(self) -> None:
        workers = self.workers
        require(workers is None or 1 <= workers <= 10_000, "executor.workers", workers, "from 1 to 10,000")
        if self.address == "":
            raise UsageError("executor.address is empty. Give HOST:PORT or auto, or leave it out for an embedded Ray.")
        require(self.wait_s > 0, "executor.wait_s", self.wait_s, "above 0")
        require(self.hang_s >= 2, "executor.hang_s", self.hang_s, "at least 2")


EXECUTORS: dict[str, type[ExecutorConfig]] = {"ray": RayConfig, "local": ExecutorConfig}
