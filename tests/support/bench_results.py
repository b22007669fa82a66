"""Results of the throughput benchmark, with round figures."""

from benchmarks.results import Case, Results, Run

CHAT = Case("chat", "owner/small")


def run_at(engine, rate, case=CHAT, **changes):
    """1,000 tokens, whose limit on `results_of`'s machine is 2 seconds."""
    fields = {"flops": 400e9, "traffic": 10e9, "memory": 2e9, "aside": None, "digest": "same", "setting": "1.0"}
    return Run(*case, engine, 1000, 1000 / rate, began=0, took=0, **fields | changes)


def results_of(*runs):
    return Results("A CPU", 2, peaks=[[180e9, 20e9], [200e9, 18e9]], runs=list(runs))
