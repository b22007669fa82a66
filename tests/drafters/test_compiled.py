import os
import shutil
import subprocess
import sys
from pathlib import Path

import drafters


def test_code_is_loaded_from_disk_until_a_function_that_it_calls_in_another_folder_changes(tmp_path):
    package = tmp_path / "drafters"
    (package / "suffix").mkdir(parents=True)
    shutil.copy(Path(drafters.__file__).with_name("compiled.py"), package)
    (package / "__init__.py").touch()
    (package / "suffix/index.py").write_text(
        "from drafters.compiled import entry\nfrom drafters.history import g\n@entry\ndef f(): return g()"
    )

    def call(value):
        (package / "history.py").write_text(f"from drafters.compiled import inner\n@inner\ndef g(): return {value}")
        code = "from drafters.suffix.index import f; print(f(), len(f.stats.cache_hits))"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path, env=environment, text=True)

    assert [call(1), call(1), call(2)] == ["1 0\n", "1 1\n", "2 0\n"]
