import pytest

from tests.support.forging import copied
from tests.support.jobs import Jobs, questions


@pytest.fixture(scope="session")
def chats(tiny_model, tmp_path_factory):
    """Six chats of two children and two turns in three shards, not to be changed. Its input file is gone."""
    jobs = Jobs(tiny_model, tmp_path_factory.mktemp("chats"))
    file = jobs.write([row | {"note": "data"} for row in questions(6, turns=2)])
    words = "sampling.n=2", "sampling.logprobs=2", "sampling.temperature=2", "sampling.min_tokens=12"
    run = jobs.run(file, *words, "output.shard_rows=2")
    file.unlink()
    return run


@pytest.fixture
def folder(chats, tmp_path):
    """A copy of that run."""
    return copied(chats.folder, tmp_path / "copy")
