"""What saving finished completions costs a job: `python -m benchmarks.saving [key=value ...]`.

The job runs in this process, and each save is timed. The engine never waits for one, so a save costs it at most the
processor time that the save takes, during which it may hold the GIL.
"""

from __future__ import annotations

import sys
import time
from unittest.mock import patch

from pipeline import run
from pipeline.generation.open_shard import OpenShard
from pipeline.generation.shard_routine import ShardRoutine


def main() -> None:
    saves: list[tuple[float, float]] = []  # the processor time and the duration of each
    steps_s = 0.0
    real_save, real_step = OpenShard.save, ShardRoutine.step

    def save(shard: OpenShard) -> None:
        processor, began = time.thread_time(), time.perf_counter()
        real_save(shard)
        saves.append((time.thread_time() - processor, time.perf_counter() - began))

    def step(routine: ShardRoutine) -> None:
        nonlocal steps_s
        began = time.thread_time()
        real_step(routine)
        steps_s += time.thread_time() - began

    with patch.object(OpenShard, "save", save), patch.object(ShardRoutine, "step", step):
        code = run.main([*sys.argv[1:], "executor=local", "tracking=none"])
    if code or not saves:
        raise SystemExit("The job failed, or was too short to save anything.")
    processor_s, duration_s = map(sum, zip(*saves, strict=True))
    print("| Saves | Mean duration, ms | Their processor time, s | The engine thread's, s | Share |")
    print("|--:|--:|--:|--:|--:|")
    mean_ms = 1000 * duration_s / len(saves)
    print(f"| {len(saves)} | {mean_ms:.0f} | {processor_s:.3f} | {steps_s:.1f} | {processor_s / steps_s:.2%} |")


if __name__ == "__main__":
    main()
