"""Local lm-eval tasks, made of questions with a follow-up such as MT-bench's. They download nothing."""

from __future__ import annotations

import json
import random
from collections.abc import Sequence
from typing import Any

from datasets import Dataset, DatasetDict
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate

from pipeline.data.sources.mt_bench import fetch_questions

Turns = Sequence[str]  # a question and its follow-up
Answers = list[tuple[list[Any], Any]]  # each request's arguments, with what the back end answered

_LETTERS = "ABCD"
_CHOICE = {"output_type": "multiple_choice", "doc_to_target": "right", "metric_list": [{"metric": "acc"}]}
TASKS: dict[str, dict[str, Any]] = {
    # Which of four follow-ups is this question's? Each is scored as a text, as in HellaSwag or ARC.
    "choice": _CHOICE | {"doc_to_text": "Question: {{question}}\nFollow-up:", "doc_to_choice": "options"},
    # The same as in MMLU: the prompt lists them, and a letter is scored. For that, `hf` makes one pass too.
    "letter": _CHOICE | {"doc_to_text": "Question: {{question}}\n{{listed}}\nAnswer:", "doc_to_choice": list(_LETTERS)},
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
        "metric_list": [{"metric": "byte_perplexity"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "follow_up",
        "generation_kwargs": {"until": ["\n\n", "Question:"], "max_gen_toks": 24, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def mt_bench_turns(count: int) -> list[Turns]:
    """Spread over its categories."""
    lines = fetch_questions().read_text("utf-8").splitlines()
    return [json.loads(lines[number * len(lines) // count])["turns"] for number in range(count)]


def documents(questions: Sequence[Turns]) -> list[dict[str, Any]]:
    draw, rows = random.Random(0), []
    for question, follow_up in questions:
        options = draw.sample([other for _, other in questions if other != follow_up], len(_LETTERS) - 1)
        right = draw.randrange(len(_LETTERS))
        options.insert(right, follow_up)
        listed = "\n".join(f"{letter}. {option}" for letter, option in zip(_LETTERS, options, strict=True))
        rows.append(
            {"question": question, "follow_up": follow_up, "options": options, "right": right, "listed": listed}
        )
    return rows


def make_task(name: str, questions: Sequence[Turns], **config: Any) -> ConfigurableTask:
    """`config` has more of lm-eval's keys for a task."""
    dataset = DatasetDict(test=Dataset.from_list(documents(questions)))
    source = {"task": name, "custom_dataset": lambda **_: dataset, "test_split": "test", "num_fewshot": 0}
    task = ConfigurableTask(config=source | TASKS[name] | config)
    task.set_fewshot_seed(0)
    return task


def answers(model: Any, task: ConfigurableTask, **options: Any) -> Answers:
    """Evaluate a back end. `options` are those of lm-eval's `evaluate`."""
    tasks = {"tasks": {task.task_name: task}, "groups": {}}
    samples = evaluate(model, tasks, bootstrap_iters=0, **options)["samples"][task.task_name]
    return [
        (list(arguments), answer)
        for sample in samples
        for arguments, repeats in zip(sample["arguments"], sample["resps"], strict=True)
        for answer in repeats
    ]
