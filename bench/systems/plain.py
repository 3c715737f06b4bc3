"""No library at all.

loop          one process: every row becomes a dict, the function is called, and the results become a table
column-loop   the same, written for this one function: only the column that it reads is converted. It is no peer,
              since it takes no function of a row, but it shows where a job is too light to need workers
limit         the bare function on ready Python values, dealt out evenly to forked processes that keep nothing
"""

import multiprocessing
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from bench.data import read_table
from bench.systems import Prepared
from bench.trial import Bench
from bench.workloads import BATCH, Workload


def _call_and_drop(workload: Workload, rows: Sequence[dict[str, Any]]) -> None:
    if workload.kind == "batched" or workload.is_async:
        for at in range(0, len(rows), BATCH):
            workload.call_on_rows(rows[at : at + BATCH])
    else:
        function = workload.on_row
        for row in rows:
            function(row)


def _limit(workload: Workload, shares: list[list[dict[str, Any]]]) -> None:
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=_call_and_drop, args=(workload, share)) for share in shares]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a process of the limit failed")


def prepare(name: str, workload: Workload, path: str, bench: Bench) -> Prepared:
    table = read_table(path)
    if name == "limit":
        column = table.select([workload.reads])
        # Each share is converted by itself, so that no two processes copy the same pages on touching them.
        shares = [
            column.take(list(range(at, len(column), bench.workers)) or [0]).to_pylist() for at in range(bench.workers)
        ]
        return Prepared({"": lambda: _limit(workload, shares)}, None)

    def loop() -> pa.Table:
        parts = []
        for at in range(0, table.num_rows, BATCH):
            part = table.slice(at, BATCH)
            if name == "loop":
                parts.append(workload.attach(part, workload.call_on_rows(part.to_pylist())))
            else:
                parts.append(workload.attach(part, workload.call_on_values(part[workload.reads].to_pylist())))
        return pa.concat_tables(parts)

    return Prepared({"": loop}, lambda result: result)
