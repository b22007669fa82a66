"""A job's identity: all that can change a completion. A run folder resumes only a job with the identity in it."""

from __future__ import annotations

import json
from typing import Any

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import StorageError
from pipeline.data.store.manifest import FROM_PROTOCOL, Manifest, decisive_differences
from pipeline.engine.sampling.params import CONSTRAINTS
from pipeline.errors import UsageError
from pipeline.job.sampling_config import SamplingConfig
from pipeline.job.scan import Scan


def identity_of(
    seed: int,
    scanned: Scan,
    fingerprint: dict[str, Any],
    template_args: dict[str, Any],
    sampling: SamplingConfig,
    *,
    parse: bool,
) -> dict[str, Any]:
    """Sampling keys count by their effect: to spell out a default does not make another job."""
    given = sampling.given()
    params = sampling.params().as_json()
    params |= dict.fromkeys(scanned.protocol_keys - given.keys(), FROM_PROTOCOL)
    identity = {
        "seed": seed,
        "input.rows": scanned.rows,
        "input.sha256": scanned.sha256,
        **{f"model.{key}": value for key, value in fingerprint.items()},
        "model.template_args": template_args,
        **{f"sampling.{key}": value for key, value in params.items()},
    }
    if parse:
        identity["output.parse"] = True
    if scanned.constrained or any(key in given for key in CONSTRAINTS):
        from pipeline.engine.sampling.grammar import library_version

        identity["grammar_library"] = library_version()
    return dict(json.loads(json.dumps(identity)))  # as it will compare once it is read back from the manifest


def stored_manifest(folder: RunFolder) -> Manifest | None:
    """The manifest of the run in the folder, or None if a new run can start there."""
    try:
        if folder.root.exists() and not folder.root.is_folder():
            raise UsageError(f"output.dir names {folder}, which is a file. Name a folder.")
        stored = folder.read_manifest()
        # Read twice, as another driver may write its manifest and its first results between the two looks.
        if stored is None and folder.holds_results() and folder.read_manifest() is None:
            raise UsageError(
                f"{folder} has no manifest.json, but holds data/, stats/, attempts/ or summary.json, which a run "
                "would overwrite. Choose another output.dir."
            )
    except StorageError as error:
        raise UsageError(f"output.dir cannot be used. {error}") from None
    return stored


def refuse_another_job(folder: RunFolder, stored: Manifest, new: Manifest) -> None:
    changed = decisive_differences(stored, new)
    if not changed:
        return
    if "seed" in changed and new.seed_drawn:
        changed["seed"] = stored.seed, None
    lines = [
        f"\n  {key}: was {json.dumps(old):.70}, is now {json.dumps(now):.70}" for key, (old, now) in changed.items()
    ]
    raise UsageError(
        f"{folder} holds another job, and is left as it is. Undo the change, or choose another output.dir."
        + "".join(lines)
    )
