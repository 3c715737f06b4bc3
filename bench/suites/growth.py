"""parmap at ten times each workload's size, with 32 workers, and under tight limits"""

import os
import resource
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from bench.data import data_file, many_files, read_table
from bench.settings import Settings, Trial
from bench.suites.peers import inputs, services
from bench.systems.libraries import apply, library, open_dataset, to_arrow
from bench.trial import Bench
from bench.workloads import DEFAULT_WORKLOADS, WORKLOADS

_MEMORY_CAP = 400_000_000
_FORMULAS = ("identity", "lower", "filter", "wide", "tiny")


def trials(settings: Settings) -> Iterator[Trial]:
    for name in settings.workloads or DEFAULT_WORKLOADS:
        for system in ("parmap", "parmap-calls") if name in _FORMULAS else ("parmap",):
            for factor in (1, 10):
                case, arguments = f"{name}, {system}", {**inputs(settings, name, factor), "package": system}
                yield Trial(case, f"{factor}× the rows", scaled, arguments, services(name))
    if settings.workloads:
        return
    for label, with_torch in (("without torch", False), ("with torch", True)):
        arguments = {**inputs(settings, "identity", 10), "num_proc": 32, "with_torch": with_torch}
        arguments["package"] = "parmap-calls"  # A formula would start no worker.
        yield Trial("identity, 10× the rows, num_proc=32", label, scaled, arguments)
    # The cap counts address space, of which Arrow's default allocator and each BLAS thread reserve much and use little.
    lean = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}
    yield Trial("lower under a cap on memory", "parmap", capped, inputs(settings, "lower", 10), lean)
    count = settings.rows(5000)
    arguments = {"pattern": many_files(settings.folder, count, 20), "rows": count * 20}
    yield Trial(f"load and map {count:,} files with 1,024 descriptors", "parmap", files, arguments)
    for case, kind, rows, maps in (
        ("2,000 columns", "columns", 10_000, 1),
        ("a chain of 100 maps", "numbers", 50_000, 100),
    ):
        yield Trial(
            case, "parmap", chain, {"path": data_file(settings.folder, kind, settings.rows(rows)), "maps": maps}
        )


def _check_ends(name: str, path: str, result: Any) -> None:
    """Compare the first and last rows with a plain loop's. All rows are compared in the suite `peers`."""
    from bench.digest import digest

    workload, table = WORKLOADS[name], read_table(path)
    if workload.kind != "filter" and len(result) != len(table):
        raise AssertionError(f"{len(table)} rows became {len(result)}")
    for at_start in (True, False):
        part = table.slice(0, 20) if at_start else table.slice(len(table) - 20)
        expected = workload.attach(part, workload.call_on_rows(part.to_pylist()))
        rows = range(len(expected)) if at_start else range(len(result) - len(expected), len(result))
        if digest(to_arrow(result.select(rows))) != digest(expected):
            raise AssertionError(f"the rows {rows} differ from a plain loop's")


def scaled(
    bench: Bench,
    name: str,
    path: str,
    sample: str,
    rows: int,
    package: str = "parmap",
    num_proc: int = 0,
    with_torch: bool = False,
    **fields: Any,
) -> None:
    if with_torch:
        import_module("torch")
    parmap, workload, workers = library(package), WORKLOADS[name], num_proc or bench.workers
    workload.call_on_rows(read_table(sample).slice(0, 1).to_pylist())
    apply(workload, open_dataset(parmap, sample, bench), num_proc=workers)
    dataset = open_dataset(parmap, path, bench)
    fields.setdefault("notes", {})["rows"] = f"{rows:,}"
    bench.measure(
        lambda: apply(workload, dataset, num_proc=workers),
        lambda out: _check_ends(name, path, out),
        rows=rows,
        **fields,
    )


def capped(bench: Bench, **data: Any) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
    notes = {
        "cap for each process": f"{_MEMORY_CAP / 1e6:.0f} MB",
        "input": f"{os.path.getsize(data['path']) / 1e6:,.0f} MB",
    }
    scaled(bench, notes=notes, **data)


def _add_one(row: dict[str, int]) -> dict[str, int]:
    return {"number": row["number"] + 1}


def _check_numbers(dataset: Any, start: int, rows: int) -> None:
    if list(dataset["number"]) != list(range(start, start + rows)):
        raise AssertionError("the rows are wrong")


def files(bench: Bench, pattern: str, rows: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    parmap = library("parmap", caching=True)
    caches = (str(bench.scratch / f"cache{number}") for number in range(1000))

    def run() -> Any:
        dataset = parmap.load_dataset("json", data_files=pattern, split="train", cache_dir=next(caches))
        return dataset.map(_add_one, num_proc=bench.workers, load_from_cache_file=False)

    bench.measure(run, lambda out: _check_numbers(out, 1, rows))


def chain(bench: Bench, path: str, maps: int) -> None:
    source = open_dataset(library("parmap"), path, bench)

    def run() -> Any:
        dataset = source
        for _ in range(maps):
            dataset = dataset.map(_add_one, num_proc=bench.workers)
        return dataset

    bench.measure(run, lambda out: _check_numbers(out, maps, len(source)), notes={"rows": f"{len(source):,}"})
