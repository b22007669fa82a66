"""The `tracking` keys."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from pipeline.errors import UsageError, require

DEFAULT_EXPERIMENT = "reprise"
RUN_TAG = "reprise.run"  # holds the id in the run folder's manifest
GRADER_TAG = "reprise.grader"
_OWN_TAGS = (RUN_TAG, GRADER_TAG, "digest", "fingerprint", "folder")
# MLflow's own limits. It would refuse the run, or cut the text.
_TAG_NAME = re.compile(r"(?=.{1,250}$)\w[\w.: -]*(/\w[\w.: -]*)*")
_MAX_TAG_CHARS = 8000
_MAX_RUN_NAME_CHARS = 250


@dataclass
class TrackingConfig:
    """`tracking=none`."""


@dataclass
class MlflowConfig(TrackingConfig):
    uri: str | None = None  # unset: MLFLOW_TRACKING_URI, else the SQLite file mlflow.db in the working folder
    experiment: str | None = None  # unset: MLFLOW_EXPERIMENT_NAME, else MLFLOW_EXPERIMENT_ID, else reprise
    run_name: str | None = None  # unset: the last two parts of the run folder
    tags: dict[str, str] = field(default_factory=dict)  # of the run, such as {team:evals}
    report: bool = True  # log the report too, which holds a few prompts and completions

    def __post_init__(self) -> None:
        for key, name in (("experiment", self.experiment), ("run_name", self.run_name)):
            if name is not None and not name.strip():
                raise UsageError(f"tracking.{key} is empty. Give it a name.")
        length = len(self.run_name or "")
        require(length <= _MAX_RUN_NAME_CHARS, "The length of tracking.run_name", length, "at most 250")
        self.tags = {str(name): _tag_text(str(name), value) for name, value in self.tags.items()}


def _tag_text(name: str, value: object) -> str:
    if name in _OWN_TAGS:
        raise UsageError(f"tracking.tags cannot hold {name}, which the job sets itself. Choose another name.")
    wanted = "up to 250 letters, digits, spaces and _ - . : /"
    require(bool(_TAG_NAME.fullmatch(name)), "A name in tracking.tags", name[:260], wanted)
    text = value if isinstance(value, str) else json.dumps(value)
    require(len(text) <= _MAX_TAG_CHARS, f"The length of tracking.tags.{name}", len(text), "at most 8,000")
    return text


TRACKERS: dict[str, type[TrackingConfig]] = {"mlflow": MlflowConfig, "none": TrackingConfig}
