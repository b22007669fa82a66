from benchmarks.results import Case, Problem
from benchmarks.schedule import steps
from tests.support.bench_results import CHAT, results_of, run_at

SINGLE = Case("single", CHAT.model)


def order(results, cases, rates, repeats):
    """An engine with no rate is missing."""
    taken = []
    for step in steps(results, cases, [], list(rates), repeats):
        taken.append(step.engine if step.case == CHAT else f"{step.engine} single")
        if rate := rates[step.engine]:
            results.runs.append(run_at(step.engine, rate, step.case))
        else:
            results.problems.append(Problem(*step.case, step.engine, "missing", ""))
    return taken


def test_rivals_take_turns_and_a_peer_far_behind_runs_once_at_the_end():
    rates = {"Reprise": 400, "transformers": 50, "vLLM": 200, "llama.cpp": 120}
    assert order(results_of(), [CHAT], rates, 3) == ["Reprise", "vLLM"] * 3 + ["llama.cpp", "transformers"]


def test_an_outsider_that_turns_out_close_is_repeated():
    assert order(results_of(), [CHAT], {"vLLM": 200, "llama.cpp": 190}, 2) == ["vLLM"] * 2 + ["llama.cpp"] * 2


def test_the_next_peer_takes_the_turns_of_a_missing_one():
    rates = {"Reprise": 400, "vLLM": None, "llama.cpp": 120}
    assert order(results_of(), [CHAT], rates, 2) == ["Reprise", "vLLM", "llama.cpp", "Reprise", "llama.cpp"]


def test_every_case_has_its_first_round_before_any_has_its_second():
    expected = ["Reprise", "bare", "Reprise single"] * 2
    assert order(results_of(), [CHAT, SINGLE], {"Reprise": 400, "bare": 400}, 2) == expected


def test_runs_that_are_already_there_count():
    results = results_of(run_at("Reprise", 400), run_at("Reprise", 400), run_at("vLLM", 200))
    assert order(results, [CHAT], {"Reprise": 400, "vLLM": 200}, 2) == ["vLLM"]
