from benchmarks.markdown import render
from benchmarks.results import Problem, Results, Stability
from tests.support.bench_results import CHAT, results_of, run_at


def test_the_ratio_is_of_medians_and_to_the_best_peer():
    ours = [run_at("Reprise", rate) for rate in (500, 380, 400)]
    peers = [run_at("vLLM", rate) for rate in (150, 160, 250)] + [run_at("llama.cpp", 200), run_at("bare", 410)]
    text = render(results_of(*ours, *peers))
    assert "| `chat`, small | 400.0 | 200.0, llama.cpp | 2.00 | 500 |" in text
    assert "| Reprise | 400.0 (380.0 to 500.0) | 3 | 2.00 | 80% | 2.00 |" in text
    assert "| vLLM | 160.0 (150.0 to 250.0) | 3 | 0.80 | 32% | 2.00 |" in text
    assert "| llama.cpp | 200.0 | 1 | 1.00 | 40% | 2.00 |" in text
    assert "| +2.5%, with the same outputs |" in text


def test_the_limit_is_the_memorys_when_that_is_the_lower():
    assert "| Reprise | 100.0 | 1 |  | 50% |" in render(results_of(run_at("Reprise", 100, traffic=100e9)))


def test_a_bare_engine_that_made_other_outputs_is_pointed_out():
    text = render(results_of(run_at("Reprise", 100, aside=0.4), run_at("bare", 100, digest="other")))
    assert "with OTHER outputs" in text
    assert "other than the worker, `chat`, small | 2.0% |" in text


def test_missing_and_failed_peers_have_rows_and_reasons():
    results = results_of(run_at("Reprise", 400))
    results.problems += [Problem(*CHAT, "vLLM", "missing", "set it"), Problem(*CHAT, "llama.cpp", "failed", "a | b")]
    text = render(results)
    assert "| 400.0 | none |  |" in text
    assert "| vLLM | missing | 0 |" in text
    assert "vLLM is missing: set it." in text
    assert "| llama.cpp | failed | 0 |" in text
    assert "llama.cpp failed on `chat`, small:\n\n    a | b" in text


def test_saved_results_give_the_same_tables(tmp_path):
    results = results_of(run_at("Reprise", 400))
    results.stability.append(Stability("owner/small", "transformers", 16, 64, [16, 4], 1, None))
    results.save(tmp_path / "results.json")
    text = render(Results.load(tmp_path / "results.json"))
    assert text == render(results)
    assert "| transformers | 1 of 16 | not offered | small, 64 tokens, batches of 16 and 4 |" in text
