"""Daft's native runner, with the function in its threads or in its pool of processes."""

import asyncio
from functools import cache, partial
from typing import Any

import daft
import pyarrow as pa

from bench.data import read_table
from bench.systems import Prepared
from bench.trial import Bench
from bench.workloads import BATCH, Workload

_tasks: set[object] = set()


@cache
def start(workers: int) -> None:
    daft.set_runner_native(num_threads=workers)


def _udfs(workload: Workload, processes: int) -> dict[str, Any]:
    on_value = workload.on_value
    result = pa.struct(workload.writes) if workload.kind == "batched" else next(iter(workload.writes.values()))
    dtype = daft.DataType.from_arrow_type(result)

    def on_series(series: Any) -> Any:
        columns = workload.call_on_values(series.to_pylist())
        arrays = [pa.array(values, workload.writes[name]) for name, values in columns.items()]
        return pa.StructArray.from_arrays(arrays, list(columns)) if workload.kind == "batched" else arrays[0]

    async def held(value: Any) -> Any:
        # Daft keeps no reference to its tasks, so the garbage collector would cancel those that wait on a socket.
        _tasks.add(task := asyncio.current_task())
        try:
            return await on_value(value)
        finally:
            _tasks.discard(task)

    if processes:

        class Functions:
            @daft.method(return_dtype=dtype)  # type: ignore[untyped-decorator]
            def row(self, value: Any) -> Any:
                return on_value(value)

            @daft.method.batch(return_dtype=dtype)  # type: ignore[untyped-decorator]
            def batch(self, series: Any) -> Any:
                return on_series(series)

        pool = daft.cls(Functions, use_process=True, max_concurrency=processes)()
        udfs = {"rows": pool.row, "batches": pool.batch}
        if workload.is_async:  # In a pool, Daft's max_concurrency would count coroutines instead of processes.
            del udfs["rows"]
    else:
        udfs = {
            "rows": daft.func(held if workload.is_async else on_value, return_dtype=dtype, use_process=False),
            "batches": daft.func.batch(return_dtype=dtype, use_process=False)(on_series),
        }
        if workload.is_async:  # Its threads already run an event loop.
            del udfs["batches"]
    if workload.kind == "batched":
        del udfs["rows"]
    return udfs


def _run(workload: Workload, frame: Any, udf: Any, batch_size: int | None) -> Any:
    if batch_size:
        frame = frame.into_batches(batch_size)
    call = udf(daft.col(workload.reads))
    if workload.kind == "filter":
        return frame.where(call).collect()
    if workload.kind == "batched":
        frame = frame.with_column("out", call).select(*frame.column_names, daft.col("out").unnest())
    else:
        frame = frame.with_column(next(iter(workload.writes)), call)
    return (frame.exclude(*workload.drops) if workload.drops else frame).collect()


def prepare(name: str, workload: Workload, path: str, bench: Bench) -> Prepared:
    start(bench.workers)
    table = read_table(path)
    frame = daft.from_arrow(table).collect()
    udfs = _udfs(workload, bench.workers if name == "daft-processes" else 0)
    modes = {mode: partial(_run, workload, frame, udf, None) for mode, udf in udfs.items()}
    # A table that is smaller than Daft's own batches would keep only one worker busy.
    mode = list(udfs)[-1]
    size = max(1, min(BATCH * 10, table.num_rows // (20 * bench.workers)))
    modes[f"{mode}, into_batches"] = partial(_run, workload, frame, udfs[mode], size)

    def to_arrow(result: Any) -> Any:
        # Daft yields the batches of an async function as they finish. It is not charged for sorting them.
        return result.to_arrow().sort_by(workload.reads) if workload.is_async else result.to_arrow()

    return Prepared(dict(modes), to_arrow, {"daft": daft.__version__})
