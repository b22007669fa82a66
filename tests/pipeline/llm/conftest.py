import pytest

from pipeline.api import LLM


@pytest.fixture(scope="module")
def llm(tiny_model):
    """Shared by a module's tests, as no call may change what a later one gives."""
    with LLM(tiny_model, keys={"engine.device": "cpu", "engine.max_sequences": 6, "sampling.max_tokens": 24}) as llm:
        yield llm
