import pytest

from tests.support.jobs import Jobs


@pytest.fixture
def jobs(tiny_model, tmp_path):
    return Jobs(tiny_model, tmp_path)
