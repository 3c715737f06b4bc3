"""parmap beside Ray Data on one Ray cluster of three nodes on loopback"""

import time
from collections.abc import Iterator
from typing import Any

import psutil

from bench.settings import Settings, Trial
from bench.suites.peers import inputs, measure_workload, services
from bench.trial import Bench
from bench.workloads import DEFAULT_WORKLOADS


def trials(settings: Settings) -> Iterator[Trial]:
    names = settings.workloads or DEFAULT_WORKLOADS
    arguments = {"data": [inputs(settings, name) for name in names]}
    yield Trial("the cluster", "three nodes", run, arguments, services(*names) | {"TOKENIZERS_PARALLELISM": "false"})


def run(bench: Bench, data: list[dict[str, Any]]) -> None:
    """The driver's node has no CPU, and the other two share the workers. Memory is that of the whole cluster."""
    import ray
    from ray.cluster_utils import Cluster

    from parmap.execution import get_executor

    began = time.perf_counter()
    node = {"object_store_memory": psutil.virtual_memory().total // 8, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **node})
    try:
        for cpus in (bench.workers - bench.workers // 2, bench.workers // 2):
            cluster.add_node(num_cpus=cpus, wait=False, **node)
        cluster.wait_for_nodes(timeout=120)
        ray.init(address=cluster.address, log_to_driver=False)
        bench.report([time.perf_counter() - began], case="start of the cluster")
        bench.budget /= 2

        def measure(system: str, library: str, arguments: dict[str, Any], **options: Any) -> None:
            measure_workload(bench, library, options=options, case=arguments["name"], system=system, **arguments)

        with get_executor("ray") as executor:
            for arguments in data:
                measure("parmap, warm actors", "parmap", arguments, backend=executor)
        for arguments in data:
            measure("parmap, new actors", "parmap", arguments, backend="ray")
        for arguments in data:
            measure("ray-data", "ray-data", arguments)
    finally:
        ray.shutdown()
        cluster.shutdown()
