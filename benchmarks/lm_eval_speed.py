"""`python -m benchmarks.lm_eval_speed`: a local task through our back end, and through `hf` at several batch sizes.

Each time is that of lm-eval's `evaluate`, with the model loaded and warmed up on other text, and no prefix cached.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Sequence
from typing import Any

from lm_eval.models.huggingface import HFLM

from benchmarks.lm_eval_tasks import TASKS, Answers, Turns, answers, make_task, mt_bench_turns
from pipeline.llm.llm import loaded_model_of
from pipeline.llm.lm_eval_model import RepriseLM
from pipeline.model.model_config import ModelConfig

_WARM_UP = [(f"Is {number} a number?", f"And {number + 1}?") for number in range(4)]


def _timed(model: Any, name: str, questions: Sequence[Turns]) -> tuple[float, Answers]:
    task = make_task(name, questions)
    began = time.perf_counter()
    answered = answers(model, task)
    return time.perf_counter() - began, answered


def difference_per_token(ours: RepriseLM, our_answers: Answers, their_answers: Answers) -> float:
    """The largest of any request, in its log-likelihood. Two generated texts differ by 0 or by infinity."""
    pairs = zip(our_answers, their_answers, strict=True)
    return max(_difference(ours, arguments, mine, other) for (arguments, mine), (_, other) in pairs)


def _difference(ours: RepriseLM, arguments: Sequence[Any], our_answer: Any, their_answer: Any) -> float:
    if isinstance(our_answer, str):
        return 0.0 if our_answer == their_answer else math.inf
    if isinstance(our_answer, float):
        return float(abs(our_answer - their_answer)) / len(ours.tok_encode(arguments[0]))
    return float(abs(our_answer[0] - their_answer[0])) / len(ours._encode_pair(*arguments)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ModelConfig().name)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["choice", "letter"])
    parser.add_argument("--questions", type=int, default=80, help="of MT-bench's 80")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 16, 64], help="for hf")
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="for hf")
    options = parser.parse_args()
    questions = mt_bench_turns(options.questions)
    ours = RepriseLM(options.model, device="cpu")
    theirs = {dtype: HFLM(options.model, dtype=dtype, device="cpu") for dtype in options.dtypes}
    for model in (ours, *theirs.values()):
        _timed(model, "choice", _WARM_UP)

    print("| Task | Back end | Batch size | Seconds | Times ours | Largest difference, a token |")
    print("|---|---|--:|--:|--:|--:|")
    for name in options.tasks:
        loaded_model_of(ours.llm)._engine.reset_prefix_cache()
        our_seconds, our_answers = _timed(ours, name, questions)
        print(f"| {name} | reprise | auto | {our_seconds:.2f} | | |", flush=True)
        for dtype, model in theirs.items():
            for size in options.batch_sizes:
                model.batch_size_per_gpu = size
                seconds, their_answers = _timed(model, name, questions)
                largest = difference_per_token(ours, our_answers, their_answers)
                figures = f"{seconds:.2f} | {seconds / our_seconds:.2f} | {largest:.4f}"
                print(f"| {name} | hf, {dtype} | {size} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
