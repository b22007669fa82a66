import logging
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from pipeline.api import LLM, JobError, UsageError
from pipeline.data.store.parts import RECORD_COLUMNS
from pipeline.engine import engine as engine_module
from pipeline.engine.engine import Engine
from pipeline.llm.llm import loaded_model_of
from tests.support.jobs import questions, wait_for
from tests.support.sources import user
from tests.support.tiny import VOCABULARY, save_tiny, tiny_tokenizer

CPU = {"engine.device": "cpu"}
PROMPTS = [row["turns"][0] for row in questions(4)]


def engine_of(llm):
    return loaded_model_of(llm)._engine


def stored(records):
    return [dict(zip(RECORD_COLUMNS, record, strict=False)) for record in records]


def fault_in_step(monkeypatch, number, fault):
    """It comes after the model's pass and before the commit, where the engine's books are half written."""
    real, steps = engine_module.commit, iter(range(1, 10**6))

    def commit(*arguments):
        if next(steps) == number:
            fault()
        real(*arguments)

    monkeypatch.setattr(engine_module, "commit", commit)


def test_it_gives_what_a_job_over_the_same_rows_stores_whatever_it_did_before(llm, jobs):
    rows = [
        *questions(5, turns=2),
        {"id": "chat", "messages": [user("Ho")], "system": "Be brief.", "sampling": {"seed": 4, "n": 1}},
        {"id": "ids", "prompt_token_ids": [0, 70, 71]},
        {"id": "outside", "prompt_token_ids": [0, VOCABULARY]},
        {"id": "empty", "prompt": ""},
        {"id": "bad", "prompt": "Hi", "sampling": {"top_p": 7}},
    ]
    job = jobs.run(rows, "seed=3", "sampling.n=3", "sampling.logprobs=2", "sampling.stop=[st]", expect=3).rows
    expected = [{column: row[column] for column in RECORD_COLUMNS} for row in job]
    for _ in range(2):
        records = llm.generate(iter(rows), seed=3, n=3, logprobs=2, stop="st")
        assert stored(records) == expected
        assert [len(record.prompt_token_ids) for record in records] == [row["prompt_tokens"] for row in job]
        llm.generate(PROMPTS, seed=9)


def test_a_records_prompt_ids_are_the_templates_and_give_its_answer_again_in_any_form(llm):
    (record,) = llm.generate(["Hi"])
    ids = tiny_tokenizer().apply_chat_template([user("Hi")], add_generation_prompt=True)["input_ids"]
    assert record.prompt_token_ids == ids
    for prompts in ([ids], [tuple(ids)], np.array([ids]), torch.tensor([ids]), [list(np.array(ids))]):
        assert llm.generate(prompts) == [record]
    assert llm.generate([]) == []


def test_each_seed_has_its_own_completions_and_none_draws_one(llm):
    outputs = [str([one.token_ids for one in llm.generate(PROMPTS, seed=seed)]) for seed in (0, 1, None, None)]
    assert len(set(outputs)) == 4


def test_a_calls_sampling_keys_hold_over_those_of_the_model_for_that_call_only(tiny_model, tmp_path):
    template = tmp_path / "question.jinja"
    template.write_text("Q: {{ q }}\n")
    keys = CPU | {"sampling": {"n": 2, "choices": ["yes"]}, "dataset": {"chat": False, "template_file": template}}
    with LLM(tiny_model, keys=keys) as llm:
        template.unlink()
        assert [record.text for record in llm.generate([{"q": "Hi"}], regex="no", n=1)] == ["no"]
        assert [(record.prompt, record.text) for record in llm.generate([{"q": "Hi"}])] == [("Q: Hi", "yes")] * 2


def test_a_later_call_reuses_the_prefix_cache_and_drafts_from_an_earlier_one(tiny_model):
    def cost():
        counters = engine_of(llm).counters
        prefilled, steps = counters.prefill_tokens, counters.steps
        llm.generate([list(range(10, 110))], max_tokens=60, ignore_eos=True, temperature=3)
        return counters.prefill_tokens - prefilled, counters.steps - steps

    with LLM(tiny_model, keys=CPU | {"drafter.adaptive": False}) as llm:
        (first_prefill, first_steps), (prefill, steps) = cost(), cost()
        assert (first_prefill, prefill) == (100, 4)
        assert steps < first_steps / 2
        llm.load_weights(transformers.AutoModelForCausalLM.from_pretrained(tiny_model).state_dict().items())
        prefill, steps = cost()
        assert prefill == 100
        assert steps < first_steps / 2


def test_after_load_weights_it_is_a_fresh_model_on_those_weights(tiny_model, tmp_path):
    def outputs(llm):
        return llm.generate(PROMPTS, n=2, max_tokens=20, logprobs=1), llm.score([(PROMPTS[0], " Yes.")])

    other = save_tiny(tmp_path, seed=1)
    weights = transformers.AutoModelForCausalLM.from_pretrained(other, dtype=torch.float32).state_dict()
    with LLM(tiny_model, keys=CPU) as llm, LLM(other, keys=CPU) as fresh:
        before, first_hash = outputs(llm), llm.weights_hash
        with pytest.raises(UsageError, match=r"model\.nothing"):
            llm.load_weights([*weights.items(), ("model.nothing", torch.zeros(2))])
        assert (outputs(llm), llm.weights_hash) == (before, first_hash)
        llm.load_weights(weights.items())
        assert outputs(llm) == outputs(fresh) != before
        assert llm.weights_hash != first_hash


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"executor": "ray"}, "honour executor:"),
        ({"tracking": "mlflow"}, "honour tracking:"),
        ({"grader": "exact", "grader.answer": "a"}, "honour grader:"),
        ({"output": {"dir": "out", "export": "messages"}}, "honour output.dir, output.export:"),
        ({"drafter.warm_from": "run"}, "honour drafter.warm_from:"),
        ({"dataset.continuations": "choices"}, "honour dataset.continuations:"),
        ({"dry_run": True}, "honour dry_run:"),
        ({"seed": 1}, "cannot hold seed"),
        ({"engine.thread": 1}, "Did you mean engine.threads"),
        ({"sampling.stop_token_ids": [VOCABULARY]}, "sampling.stop_token_ids has the token"),
    ],
)
def test_a_key_that_it_cannot_honour_is_refused_by_name(keys, named, tiny_model):
    with pytest.raises(UsageError, match=named):
        LLM(tiny_model, keys=keys)


@pytest.mark.parametrize(
    ("prompts", "arguments", "message"),
    [
        ("Hi", {}, "list of prompts"),
        (None, {}, "list of prompts"),
        ([5, 6], {}, "token ids in brackets"),
        (torch.tensor([5, 6]), {}, "token ids in brackets"),
        (["Hi", {"prompt": {1, 2}}], {}, "Prompt 1 .* set"),
        ([{"nothing": "Hi"}], {}, "no column named prompt"),
        ([{"role": "user", "content": "Hi"}], {}, "messages of one chat, put them in a list"),
        (["Hi"], {"temprature": 1}, "Did you mean sampling.temperature"),
        (["Hi"], {"max_tokens": 0}, "sampling.max_tokens must be"),
        (["Hi"], {"regex": "("}, "sampling.regex"),
        (["Hi"], {"seed": -1}, "seed must be 0 or more"),
        (["Hi"], {"seed": "1"}, "seed must be an integer"),
    ],
)
def test_a_bad_call_is_refused_each_time(llm, prompts, arguments, message):
    for _ in range(2):
        with pytest.raises(UsageError, match=message):
            llm.generate(prompts, **arguments)


@pytest.mark.parametrize("overlap", [False, True])
def test_ctrl_c_ends_the_call_after_its_step_and_spoils_no_later_one(tiny_model, monkeypatch, overlap):
    def call():
        return llm.generate(questions(5, turns=2), n=2, max_tokens=12, ignore_eos=True)

    with LLM(tiny_model, keys=CPU | {"engine.max_sequences": 4, "engine.overlap": overlap, "drafter": "none"}) as llm:
        expected, counters = call(), engine_of(llm).counters
        for step in (1, 2, 13, 30):
            with monkeypatch.context() as patch:
                fault_in_step(patch, step, lambda: signal.raise_signal(signal.SIGINT))
                steps = counters.steps
                with pytest.raises(KeyboardInterrupt):
                    call()
            assert counters.steps == steps + step
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if step == 2:
                llm.load_weights(transformers.AutoModelForCausalLM.from_pretrained(tiny_model).state_dict())
            assert call() == expected
            assert engine_of(llm).kv_use == 0


def test_a_handler_that_raises_nothing_lets_the_call_go_on(llm, monkeypatch):
    expected, heard = llm.generate(PROMPTS), []
    fault_in_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    earlier = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        assert llm.generate(PROMPTS) == expected
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert heard == [signal.SIGTERM]


def test_a_sequence_that_outgrows_the_kv_cache_fails_its_call_only(tiny_model):
    with LLM(tiny_model, keys=CPU | {"engine.kv_cache_gb": 4e-5, "sampling.max_tokens": 8}) as llm:
        expected = llm.generate(PROMPTS, n=2)
        with pytest.raises(JobError, match=r"Raise engine\.kv_cache_gb"):
            llm.generate([*PROMPTS, [9] * 400], n=2)
        assert llm.generate(PROMPTS, n=2) == expected


def test_a_fault_inside_a_step_closes_it(tiny_model, monkeypatch):
    def run_out():
        raise MemoryError

    llm = LLM(tiny_model, keys=CPU)
    fault_in_step(monkeypatch, 2, run_out)
    with pytest.raises(JobError, match="out of memory"):
        llm.generate(PROMPTS)
    with pytest.raises(UsageError, match="closed"):
        llm.generate(PROMPTS)


def test_calls_from_several_threads_take_turns(llm):
    def call(seed):
        return llm.generate(PROMPTS, seed=seed)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(call, range(6))) == list(map(call, range(6)))


def test_close_frees_the_engine_and_its_threads_while_a_traceback_is_kept(tiny_model, monkeypatch):
    threads = set(threading.enumerate())
    with LLM(tiny_model, keys=CPU | {"engine.threads": 2}) as llm:
        parts = [weakref.ref(part) for part in (engine_of(llm), engine_of(llm).decoder, engine_of(llm).drafter)]
        fault_in_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt) as kept:
            llm.generate(PROMPTS)
    assert kept.tb is not None
    assert [part() for part in parts] == [None] * 3
    wait_for(lambda: set(threading.enumerate()) <= threads, 10)
    llm.close()
    for call in (llm.generate, llm.score, llm.load_weights):
        with pytest.raises(UsageError, match="closed"):
            call([])


@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_a_long_call_draws_a_bar_to_its_end_and_a_short_one_none(llm, place, monkeypatch, capsys):
    if place == "terminal":
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    else:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr("pipeline.llm.progress._UPDATE_S", 1e6)
    llm.generate(PROMPTS)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("pipeline.llm.progress._UPDATE_S", 1e-4)
    llm.generate([*PROMPTS, ""], n=2)
    assert "| 10/10" in capsys.readouterr().err.split("\r")[-1]
    llm.score([("a", "b"), ("a", "c")])
    assert "| 2/2" in capsys.readouterr().err.split("\r")[-1]


def test_progress_can_be_turned_off(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("pipeline.llm.progress._UPDATE_S", 0)
    with LLM(tiny_model, keys=CPU, progress=False) as llm:
        llm.generate(PROMPTS, max_tokens=4)
    assert capsys.readouterr().err == ""


def test_a_warning_about_the_keys_comes_once(tiny_model, caplog):
    with caplog.at_level(logging.WARNING), LLM(tiny_model, keys=CPU | {"model.template_args.unread": 1}) as llm:
        for seed in range(3):
            llm.generate(["Hi"] * (seed + 1), seed=seed, max_tokens=1)
    assert caplog.text.count("has no effect") == 1


def test_the_engine_holds_no_more_requests_than_fill_its_batch(llm, monkeypatch):
    real, rooms = Engine.submit, []

    def submit(engine, request, **options):
        rooms.append(engine.room)
        real(engine, request, **options)

    monkeypatch.setattr(Engine, "submit", submit)
    llm.generate(PROMPTS, n=9, max_tokens=2)
    assert (len(rooms), min(rooms), max(rooms)) == (36, 1, 6)
