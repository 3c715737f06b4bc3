"""mpire and joblib. They know no tables, so the parent turns rows into Python values and results into a table."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bench.data import read_table
from bench.systems import Prepared
from bench.trial import Bench
from bench.workloads import BATCH, Workload

Rows = list[dict[str, Any]]
Columns = dict[str, list[Any]]


def _slices(rows: Rows, workers: int) -> list[slice]:
    size = max(1, min(BATCH * 10, len(rows) // (20 * workers)))
    return [slice(at, at + size) for at in range(0, len(rows), size)]


def _mpire_shared(workload: Workload, rows: Rows, workers: int) -> Columns:
    from mpire import WorkerPool

    def work(shared: Rows, part: slice) -> Columns:
        return workload.call_on_rows(shared[part])

    with WorkerPool(workers, shared_objects=rows, start_method="fork") as pool:
        return workload.joined(pool.map(work, _slices(rows, workers), chunk_size=1))


def _joblib(backend: str, workload: Workload, rows: Rows, workers: int) -> Columns:
    from joblib import Parallel, delayed
    from joblib.externals.loky import get_reusable_executor

    tasks = (delayed(workload.call_on_rows)(rows[part]) for part in _slices(rows, workers))
    columns = workload.joined(Parallel(workers, backend=backend)(tasks))
    if backend == "loky" and workers > 1:  # Or the next run would not pay for its workers, as every other system does.
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)
    return columns


# A task for each row is slower in both by far, and both guides advise larger ones.
_MODES: dict[str, dict[str, Callable[[Workload, Rows, int], Columns]]] = {
    "mpire": {"shared rows, in slices": _mpire_shared},
    "joblib": {f"{backend}, in slices": partial(_joblib, backend) for backend in ("multiprocessing", "loky")},
}


def prepare(name: str, workload: Workload, path: str, bench: Bench) -> Prepared:
    table = read_table(path)

    def run(call: Callable[[Workload, Rows, int], Columns]) -> Any:
        return workload.attach(table, call(workload, table.to_pylist(), bench.workers))

    return Prepared({mode: partial(run, call) for mode, call in _MODES[name].items()}, lambda result: result)
