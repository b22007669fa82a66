"""The `tracking` keys."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.errors import UsageError


@dataclass
class TrackingConfig:
    """`tracking=none`."""


@dataclass
class MlflowConfig(TrackingConfig):
    uri: str | None = None  # unset: MLFLOW_TRACKING_URI, else the SQLite file mlflow.db in the working folder
    experiment: str = "reprise"  # the experiment that holds the job's run
    report: bool = True  # log the report too, which holds a few prompts and completions

    def __post_init__(self) -> None:
        if not self.experiment.strip():
            raise UsageError("tracking.experiment is empty. Give it a name.")


TRACKERS: dict[str, type[TrackingConfig]] = {"mlflow": MlflowConfig, "none": TrackingConfig}
