import os
from pathlib import Path

import pytest

from pipeline.cluster.executor_config import RayConfig
from pipeline.cluster.ray.session import _short_path_to_rays_folder, ray_session
from pipeline.errors import JobError


def test_a_ray_that_has_renamed_what_we_patch_is_not_started_and_is_left_as_it_was(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # as the session sets it before it imports Ray
    from ray._private.node import Node

    original, starts = Node.start_api_server, []
    monkeypatch.setattr("ray.init", lambda *arguments, **_: starts.append(arguments))
    monkeypatch.delattr(Node, "start_log_monitor")
    with pytest.raises(JobError, match=r"did not start: .*start_log_monitor"), ray_session(RayConfig()):
        pass
    assert not starts
    assert Node.start_api_server is original


@pytest.mark.parametrize("name", ["x" * 40, "é" * 100])
def test_a_long_ray_tmpdir_is_reached_through_a_short_link_that_is_then_removed(tmp_path, monkeypatch, name):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / name))
    with _short_path_to_rays_folder() as short:
        assert len(os.fsencode(short)) <= 39
        Path(short, "log").touch()
    assert (tmp_path / name / "ray/log").exists()
    assert not Path(short).parent.exists()
