import json

import pytest

from tests.support.sources import read_path


@pytest.fixture
def read(tmp_path):
    """Reads bytes, text or a list of JSON rows as the file of the given name."""

    def read(content, name="rows.jsonl", **keys):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_path(tmp_path / name, **keys)

    return read
