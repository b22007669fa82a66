"""The settings that a run is made with, for people to read."""

from __future__ import annotations

from typing import Any

from pipeline.data.store.manifest import Manifest

_RESOLVED = ("seed", "sampling.", "model.dtype", "model.max_context")  # the identity has their values in force


def settings_in_force(manifest: Manifest) -> dict[str, Any]:
    """The first attempt's keys, with the value that each unset one took. Those that took none are left out."""
    resolved = {key: value for key, value in manifest.identity.items() if key.startswith(_RESOLVED)}
    resolved |= {"model.revision": manifest.model["revision"], "output.shard_rows": manifest.shard_rows}
    return {key: value for key, value in (manifest.job | resolved).items() if value is not None}
