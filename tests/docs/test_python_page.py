"""The code of docs/python.md, as it is written there. Only the model is ours."""

import re

from tests.support.manual import python_block


def printed(code, capsys):
    capsys.readouterr()
    exec(code, {})
    return capsys.readouterr().out.splitlines()


def test_the_first_example_generates_and_scores(tiny_model, capsys):
    code = python_block("python.md", "Python").replace("smollm2-135m", str(tiny_model))
    out = "\n".join(printed(code, capsys))
    assert re.fullmatch(r"0 0 .*\n0 1 .*\n1 0 .*\n1 1 .*(\n-[\d.]+ False){2}", out, re.DOTALL)


def test_the_training_loop_samples_from_its_new_weights_and_twice_gives_the_same_tokens(tiny_model, capsys):
    code = python_block("python.md", "A training loop").replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model))
    code = code.replace("lr=1e-4", "lr=1e-2")  # the tiny model's weights are large, and 16 bits would lose a small step
    trained = printed(code, capsys)
    assert printed(code, capsys) == trained
    untrained = printed(code.replace("lr=1e-2", "lr=0"), capsys)
    assert [ours == theirs for ours, theirs in zip(trained, untrained, strict=True)] == [True, False, False]
