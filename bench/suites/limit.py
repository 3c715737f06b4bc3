"""parmap and the limit in turns, so that both meet the same state of the machine"""

import time
from collections.abc import Iterator

from bench.data import read_table
from bench.settings import Settings, Trial
from bench.suites.peers import inputs, services
from bench.systems import prepare
from bench.trial import Bench
from bench.workloads import WORKLOADS


def trials(settings: Settings) -> Iterator[Trial]:
    for name in settings.workloads or ("skew", "tokenize", "image"):
        data = inputs(settings, name)
        arguments = {"name": name, "path": data["path"], "sample": data["sample"]}
        yield Trial(name, "parmap", run, arguments, services(name) | {"TOKENIZERS_PARALLELISM": "false"})


def run(bench: Bench, name: str, path: str, sample: str) -> None:
    """The suite `peers` checks the output."""
    workload = WORKLOADS[name]
    workload.call_on_rows(read_table(sample).slice(0, 1).to_pylist())
    runs = {system: prepare(system, workload, path, bench).modes[""] for system in ("limit", "parmap")}
    seconds: dict[str, list[float]] = {system: [] for system in runs}
    for _ in range(1 + bench.repeats):
        for system, work in runs.items():
            began = time.perf_counter()
            work()
            seconds[system].append(time.perf_counter() - began)
    for system, (_, *later) in seconds.items():  # The first turn pays for imports and the page cache.
        bench.report(later, system=system)
