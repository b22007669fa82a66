import subprocess
import sys

import pytest

from benchmarks.engines.watch import Watch

FAMILY = """
import os, sys
held = b"x" * 100_000_000
if os.fork():
    held += b"x" * {own}
    print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a PSS")
@pytest.mark.parametrize(("own", "megabytes"), [(0, 100), (1, 200)])
def test_memory_covers_all_processes_and_counts_a_shared_page_once(own, megabytes):
    command = [sys.executable, "-c", FAMILY.format(own=own)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with Watch(process.pid) as watch:
            pass
    assert megabytes < watch.peak / 1e6 < megabytes + 30
