"""`manifest.json`: which job a folder holds."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from pipeline.data.reading import Reading
from pipeline.rules import RULES_BY_VERSION

FORMAT = 1
FROM_PROTOCOL = "the dataset's"  # in an identity: a setting that the job leaves to the dataset's protocol
_IDENTITY_KEYS = {"seed", "input.rows", "input.sha256", "model.tokenizer", "model.max_context"}  # readers look these up


@dataclass(frozen=True)
class Manifest:
    """Written once, when the first worker has named its numerics, and before any part."""

    id: str  # of this folder's run, at random
    created: str  # ISO 8601, in UTC
    job: dict[str, Any]  # every key of the first attempt by its dotted name, without credentials
    identity: dict[str, Any]  # all that can change a completion, apart from the numerics, by dotted name
    seed: int  # the run seed
    seed_drawn: bool  # it came from the OS
    rows: int
    completions: int
    shard_rows: int
    model: dict[str, Any]  # the `model` keys that load the same checkpoint again, with the revision resolved
    sampling: dict[str, Any]  # the sampling keys that the job gave, which lie between a protocol and a row's own
    reading: dict[str, Any]  # the fields of the `Reading` that turns an `input` value into its sample
    versions: dict[str, str]
    numerics: str = ""
    probe: str = ""
    rules: int = 1  # the version in `pipeline.rules`; manifests of version 1 lack the key
    input_path: str = ""  # the first attempt's `dataset.path`, made absolute; they lack this key too

    @property
    def shards(self) -> int:
        return -(-self.rows // self.shard_rows)

    @property
    def parses(self) -> bool:
        """Whether the parts have the columns of `output.parse`."""
        return bool(self.identity.get("output.parse"))

    @property
    def fingerprint(self) -> str:
        covered = json.dumps([self.identity, self.numerics, self.probe], sort_keys=True)
        return hashlib.sha256(covered.encode()).hexdigest()

    def check(self) -> None:
        """Raise ValueError or TypeError for values that no run has."""
        sized = self.shard_rows >= 1 and 1 <= self.rows <= self.completions
        named = isinstance(self.model.get("name"), str) and isinstance(self.model.get("revision", 0), str | None)
        identified = self.numerics and self.identity.keys() >= _IDENTITY_KEYS
        if not (sized and named and identified and self.rules in RULES_BY_VERSION):
            raise ValueError
        Reading(**self.reading)

    def rows_of(self, shard: int) -> range:
        return range(shard * self.shard_rows, min((shard + 1) * self.shard_rows, self.rows))


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys whose values differ, each with both values."""
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def decisive_differences(old: Manifest, new: Manifest) -> dict[str, tuple[Any, Any]]:
    """Those of the identities. A hash says little, so the job's keys that may lie behind one are added."""
    changed, keys = differences(old.identity, new.identity), differences(old.job, new.job)
    if any(key.startswith("input.") for key in changed):
        changed |= {key: values for key, values in keys.items() if key.startswith("dataset")}
    if any(key.startswith("model.") for key in changed):
        changed |= {key: values for key, values in keys.items() if key in ("model.name", "model.revision")}
    if "model.quantize" in changed:  # an identity has it only where it rounds the weights
        was, now = changed["model.quantize"]
        changed["model.quantize"] = was or "none", now or "none"
    if "output.parse" in changed:  # and this one only where it is on
        changed["output.parse"] = old.parses, new.parses
    return changed
