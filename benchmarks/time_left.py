"""`python -m benchmarks.time_left [key=value ...]`: run a job, and hold each time left that it gave against the truth.

Without keys it is the main job.
"""

from __future__ import annotations

import sys
import tempfile
from unittest.mock import patch

from pipeline import run
from pipeline.tracking.observer import Progress
from pipeline.tracking.time_left import TimeLeft

_SHARES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def main(words: list[str]) -> int:
    given: list[tuple[float, float | None]] = []
    estimate = TimeLeft.estimate

    def noted(time_left: TimeLeft, progress: Progress) -> float | None:
        given.append((progress.seconds, estimate(time_left, progress)))
        return given[-1][1]

    with tempfile.TemporaryDirectory() as folder, patch.object(TimeLeft, "estimate", noted):
        if code := run.main([*words, f"output.dir={folder}"]):
            return code
    end = given[-1][0]
    print("\n| Share of the job's time | Seconds left | Estimate | Ratio |\n|--:|--:|--:|--:|")
    for share in _SHARES:
        now, left = min(given, key=lambda one: abs(one[0] - share * end))
        figures = "none |" if left is None else f"{left:.0f} | {left / (end - now):.2f}"
        print(f"| {share:.0%} | {end - now:.0f} | {figures} |")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
