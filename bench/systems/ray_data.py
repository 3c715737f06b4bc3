"""Ray Data on a Ray that is already up. Its start is reported apart, and its task workers stay warm."""

import atexit
import logging
import time
from functools import cache
from typing import Any

import pyarrow as pa
import ray
import ray.data

from bench.data import read_table
from bench.systems import Prepared
from bench.trial import Bench
from bench.workloads import Workload


@cache
def start(workers: int) -> float:
    began = time.perf_counter()
    if not ray.is_initialized():
        ray.init(address="local", num_cpus=workers, include_dashboard=False, log_to_driver=False)
        atexit.register(ray.shutdown)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_options.preserve_order = True
    logging.getLogger("ray.data").setLevel(logging.WARNING)
    return time.perf_counter() - began


def prepare(name: str, workload: Workload, path: str, bench: Bench) -> Prepared:
    started = start(bench.workers)
    table = read_table(path)

    def blocks(count: int) -> Any:
        size = -(-table.num_rows // count)
        return ray.data.from_arrow([table.slice(at, size).combine_chunks() for at in range(0, table.num_rows, size)])

    def on_batch(batch: pa.Table) -> pa.Table:
        return workload.attach(batch, workload.call_on_values(batch[workload.reads].to_pylist()))

    def run(dataset: Any) -> Any:
        return dataset.map_batches(on_batch, batch_format="pyarrow", batch_size=None).materialize()

    # Its guide advises map_batches over map. Few blocks cost least; many spread uneven work.
    few, many = blocks(bench.workers), blocks(10 * bench.workers)
    return Prepared(
        {"map_batches, a block a worker": lambda: run(few), "map_batches, ten blocks a worker": lambda: run(many)},
        lambda result: pa.concat_tables(block for block in ray.get(result.to_arrow_refs()) if len(block)),
        {"Ray's start": f"{started:.1f} s"} if started > 0.5 else {},
    )
