import pytest

from pipeline.cluster.executor_config import RayConfig
from pipeline.cluster.ray.session import ray_session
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
