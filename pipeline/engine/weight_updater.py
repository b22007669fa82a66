"""Replaces the weights of an engine that stays loaded."""

from __future__ import annotations

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor

from pipeline.engine.engine import Engine
from pipeline.errors import UsageError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.new_weights import NamedTensors, NewWeightsReader
from reprise_kernels.interface import DeviceError
from reprise_kernels.system import usable_cores


class WeightUpdater:
    """Make one for each engine, right after it has loaded `checkpoint`."""

    def __init__(self, engine: Engine, checkpoint: Checkpoint) -> None:
        self._engine = engine
        self._reader = NewWeightsReader(checkpoint, engine.decoder.vector_names)
        self._names = set(checkpoint.architecture.shapes())
        self._first_fingerprint = checkpoint.fingerprint()  # now, since a trainer may save over the files
        self._hashes: dict[str, str] = {}  # of the tensors that have been replaced
        self._half_written: set[str] = set()
        self._threads = usable_cores()

    def load(self, weights: NamedTensors) -> None:
        """Replace all of these tensors or none: nothing is written until the last is checked."""
        tensors = self._reader.read(weights)
        if not self._engine.idle:
            raise UsageError("Weights cannot be replaced while the model is generating. Let that call end first.")
        try:
            self._write(tensors)
        except KeyboardInterrupt:  # the old values are partly gone, so the only whole model is the new one
            self._write(tensors)
            raise

    def check_whole(self) -> None:
        """Raises UsageError if a `load` was cut short, and its tensors have not been loaded since."""
        if self._half_written:
            raise UsageError(
                f"load_weights was cut short, and left {len(self._half_written):,} tensors half changed, such as "
                f"{min(self._half_written)}. Call it again with the same tensors, or load the model anew."
            )

    def fingerprint(self) -> dict[str, Any]:
        """As `Checkpoint.fingerprint`, of the weights that the engine has now.

        Once every tensor has been replaced, `weights` depends on their values alone.
        """
        self.check_whole()
        fingerprint = dict(self._first_fingerprint)
        if self._hashes:
            files = [fingerprint["weights"], fingerprint.pop("adapter", None)]
            sources = [self._hashes, None if self._hashes.keys() == self._names else files]
            fingerprint["weights"] = hashlib.sha256(json.dumps(sources, sort_keys=True).encode()).hexdigest()
        return fingerprint

    def _write(self, tensors: dict[str, Tensor]) -> None:
        self._half_written.update(tensors)
        self._engine.reset_prefix_cache()
        with ThreadPoolExecutor(self._threads) as pool:
            hashes = pool.map(self._reader.sha256, tensors, tensors.values())  # meanwhile
            try:
                self._engine.decoder.overwrite(tensors)
            except DeviceError as error:
                raise UsageError(str(error)) from None
            self._hashes.update(zip(tensors, hashes, strict=True))
        self._half_written.difference_update(tensors)
