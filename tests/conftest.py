import signal

import pytest

# A shell starts a background command with SIGINT ignored, and the tests of Ctrl-C need it heard.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny Llama with random weights."""
    from tests.support.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))
