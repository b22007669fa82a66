"""The start-up proof that this machine computes the numerics that its kernels are named for."""

from __future__ import annotations

import hashlib

from pipeline.errors import JobError
from pipeline.model.checkpoint import Checkpoint
from reprise_kernels import probe
from reprise_kernels.devices import open_kernels


def prove_numerics(checkpoint: Checkpoint, device: str, threads: int) -> str:
    """Run the probes that the model calls for, and return the hash that all workers of a run must share.

    A probe with a known hash must give it. One without, as on a GPU, becomes part of the result instead.
    """
    model, dtype = checkpoint.architecture, checkpoint.dtype
    needed = {probe.dense: True, probe.experts: model.has_experts, probe.delta_net: model.cache_layout.slot_bytes > 0}
    proof = ""
    for run in filter(needed.get, needed):
        kernels = open_kernels(device, dtype, probe.LIMITS, threads, exact=checkpoint.exact)
        found, known = run(kernels, dtype), probe.KNOWN.get((run, kernels.numerics, dtype))
        if known and found != known:
            raise JobError(
                f"This machine does not compute the numerics {kernels.numerics}: its {run.__name__} probe gives "
                f"{found}, not {known} ({kernels.name}). Install the versions in constraints.txt; if that does not "
                "help, suspect the hardware."
            )
        if not proof:
            proof = found
        elif not known:
            proof = hashlib.sha256((proof + found).encode()).hexdigest()[: len(proof)]
    return proof
