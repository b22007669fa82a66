import os
import subprocess
import sys

import pytest

from reprise_kernels import compiling

SOURCES = {
    "outer.py": "from reprise_kernels.compiling import compiled\nfrom inner import value\n"
    "@compiled\ndef read():\n    return value()\n",
    "inner.py": "from reprise_kernels.compiling import inlined\n@inlined\ndef value():\n    return 1\n",
}


def test_code_is_cached_outside_its_folder_until_any_of_its_files_changes(tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    for name, text in SOURCES.items():
        (package / name).write_text(text)
    (package / "__pycache__").touch()  # a file in its way stops even root from writing there

    def run():
        script = "from outer import read; print(read(), len(read.stats.cache_hits))"
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
        return subprocess.check_output([sys.executable, "-c", script], cwd=package, env=env, text=True).split()

    assert run() == ["1", "0"]
    assert run() == ["1", "1"]
    (package / "inner.py").write_text(SOURCES["inner.py"].replace("1", "2"))
    assert run() == ["2", "0"]
    assert list((tmp_path / "cache" / "reprise").rglob("*.nbc"))


@pytest.mark.parametrize(("suffix", "kept"), [("nbi", 0), ("nbi", 40), ("nbc", 0)])
def test_a_damaged_cache_file_is_compiled_again_and_the_log_says_so(tmp_path, monkeypatch, caplog, suffix, kept):
    def seven():
        return 7

    def run():
        """Its result, its cache hits, and whether it was announced."""
        compiling._announce_compiling.cache_clear()
        caplog.clear()
        function = compiling.compiled(seven)
        return function(), len(function.stats.cache_hits), "Compiling" in caplog.text

    caplog.set_level("INFO")
    monkeypatch.setattr(compiling, "_cache_folder", lambda *_: str(tmp_path))
    run()
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:kept])
    assert [run(), run()] == [(7, 0, True), (7, 1, False)]


def test_code_is_compiled_again_when_a_named_tuple_in_another_folder_reorders_its_fields(tmp_path):
    (tmp_path / "records").mkdir()
    (tmp_path / "outer.py").write_text(
        "from reprise_kernels.compiling import compiled\nfrom records.pair import Pair\n"
        "@compiled\ndef left(pair):\n    return pair.left\n"
    )

    def run(fields):
        source = f"import collections\nPair = collections.namedtuple('Pair', '{fields}')\n"
        (tmp_path / "records/pair.py").write_text(source)
        script = "from outer import Pair, left; print(left(Pair(left=1, right=2)))"
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path, env=env, text=True)

    assert run("left right") == run("right left") == "1\n"


def test_an_action_comes_once_before_the_first_compilation_in_its_block_and_not_for_cached_code(tmp_path, monkeypatch):
    def seven():
        return 7

    def eight():
        return 8

    def nine():
        return 9

    def files_at_each_action(*functions):
        seen = []
        with compiling.before_compiling(lambda: seen.append(len(list(tmp_path.rglob("*.nbc"))))):
            for function in functions:
                compiling.compiled(function)()
        return seen

    monkeypatch.setattr(compiling, "_cache_folder", lambda *_: str(tmp_path))
    assert files_at_each_action(seven, eight) == [0]
    warm = files_at_each_action(seven, eight)
    compiling.compiled(nine)()
    assert warm == []
