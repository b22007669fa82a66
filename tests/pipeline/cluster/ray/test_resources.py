import pytest

from pipeline.cluster.executor_config import RayConfig
from pipeline.cluster.ray.resources import Node, NodeBackoff, ResourceRequest, plan_workers
from pipeline.engine.engine_config import EngineConfig

CPUS = [Node("head", 0, 0), Node("a", 8, 0), Node("b", 4, 0)]
MIXED = [Node("a", 4, 0), Node("b", 8, 1), Node("head", 0, 0)]
GPUS = [Node("a", 8, 2), Node("b", 8, 1)]


@pytest.mark.parametrize(
    ("nodes", "executor", "engine", "requests"),
    [
        (CPUS, {"address": "auto"}, {}, [ResourceRequest(8, node="a"), ResourceRequest(4, node="b")]),
        (CPUS, {"address": "auto", "workers": 2}, {}, [ResourceRequest(4)] * 2),
        (CPUS, {"address": "auto", "workers": 5}, {}, [ResourceRequest(2)] * 5),
        (CPUS, {"address": "auto", "workers": 20}, {}, [ResourceRequest(1)] * 16),
        (CPUS, {"address": "auto"}, {"device": "cuda"}, [ResourceRequest(gpus=1)]),
        (CPUS[:1], {"address": "auto"}, {}, [ResourceRequest(1)]),
        (CPUS[2:], {"workers": 2}, {"threads": 4}, [ResourceRequest(2)] * 2),
        (CPUS[2:], {"workers": 6}, {}, [ResourceRequest(0.666)] * 6),
        (GPUS, {"address": "auto"}, {}, [ResourceRequest(gpus=1)] * 3),
        (MIXED, {"address": "auto"}, {}, [ResourceRequest(gpus=1)]),
        (
            MIXED,
            {"address": "auto", "use_cpu_nodes": True},
            {},
            [ResourceRequest(gpus=1), ResourceRequest(4, node="a")],
        ),
        (GPUS, {"address": "auto"}, {"device": "cpu"}, [ResourceRequest(8, node="a"), ResourceRequest(8, node="b")]),
    ],
)
def test_the_workers_that_a_cluster_gets_for_sixteen_shards(nodes, executor, engine, requests):
    assert plan_workers(RayConfig(**executor), EngineConfig(**engine), nodes, 16) == requests


def test_a_node_is_excluded_for_longer_each_time_until_a_worker_starts_on_it():
    backoff, out = NodeBackoff(), []
    for _ in range(4):
        backoff.failed_start("a", now=0)
        out.append(sum(bool(backoff.excluded(second)) for second in range(100)))
    assert out == [0, 2, 6, 14]
    backoff.clear("a")
    assert not backoff.excluded(0)
