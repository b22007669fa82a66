"""Settings for a process that is a worker's own, so that little holds up its engine thread."""

from __future__ import annotations

import gc
import os
import sys

from pipeline.command import RARE_COLLECTIONS

# After each wait and each kernel, the engine may wait this long to get the GIL back from a thread that reads or writes
# a shard. Python's own 5 ms is most of a GPU's step.
_SWITCH_INTERVAL_S = 0.001


def tune_worker_process() -> None:
    gc.set_threshold(RARE_COLLECTIONS)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
