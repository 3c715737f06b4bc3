"""a stream's speed, with workers too, its resume, and its memory"""

import time
from collections.abc import Iterator
from typing import Any

from bench import functions
from bench.data import data_file
from bench.settings import Settings, Trial
from bench.suites.access import consume
from bench.systems.libraries import library, open_dataset
from bench.trial import Bench
from bench.workloads import WORKLOADS


def trials(settings: Settings) -> Iterator[Trial]:
    def squad(rows: int, suffix: str = "jsonl") -> str:
        return data_file(settings.folder, "squad", settings.rows(rows), suffix)

    for name in settings.libraries():
        yield Trial("lower on JSON Lines", name, lower, {"path": squad(175_000), "sample": squad(20)})
        files = {"parquet": squad(50_000, "parquet"), "json": squad(50_000)}
        yield Trial("resume", name, resume, {"files": files, "buffer_size": settings.rows(1000)})
    if "parmap" in settings.libraries():
        path = data_file(settings.folder, "even", settings.rows(WORKLOADS["compute"].rows))
        yield Trial("a compute-bound map", "parmap", workers, {"path": path})
        for label, rows in (("parmap", 87_500), ("parmap, ten times the rows", 875_000)):
            yield Trial("memory of a shuffled stream", label, memory, {"path": squad(rows)})


def _stream(name: str, builder: str, path: str) -> Any:
    return library(name).load_dataset(builder, data_files=path, split="train", streaming=True)


def lower(bench: Bench, path: str, sample: str) -> None:
    consume(_stream(bench.system, "json", sample).map(functions.lower))
    bench.measure(lambda: consume(_stream(bench.system, "json", path).map(functions.lower)), str)


def workers(bench: Bench, path: str) -> None:
    dataset = open_dataset(library("parmap"), path, bench)

    def stream(source: Any) -> list[int]:
        mapped = source.to_iterable_dataset().map(functions.spin).with_workers(bench.workers)
        return [row["total"] for row in mapped]

    def mapped(source: Any) -> list[int]:
        return list(source.map(functions.spin, num_proc=bench.workers)["total"])

    def check(totals: list[int]) -> str:
        return str(hash(tuple(totals)))

    stream(dataset.select(range(10)))
    mapped(dataset.select(range(10)))
    bench.measure(lambda: mapped(dataset), check, system="Dataset.map")
    bench.measure(lambda: stream(dataset), check, system="with_workers")


def resume(bench: Bench, files: dict[str, str], buffer_size: int) -> None:
    for builder, path in files.items():

        def shuffled(builder: str = builder, path: str = path) -> Any:
            return _stream(bench.system, builder, path).shuffle(seed=0, buffer_size=buffer_size)

        total = int(path.rsplit("-", 2)[1])
        stream, ids, states = shuffled(), [], {}
        for row in stream:
            ids.append(row["id"])
            if len(ids) in (total // 10, total * 9 // 10):
                states[len(ids)] = stream.state_dict()
        for position, state in states.items():
            seconds = []
            for _ in range(min(bench.repeats, 3)):
                resumed = shuffled()
                began = time.perf_counter()
                resumed.load_state_dict(state)
                rows = iter(resumed)
                first = next(rows, None)
                seconds.append(time.perf_counter() - began)
            seen = [*ids[:position], *([first["id"]] if first else []), *(row["id"] for row in rows)]
            notes = {"rows lost": total - len(set(seen)), "rows repeated": len(seen) - len(set(seen))}
            case = f"first row after a resume, {path.rpartition('.')[2]}"
            bench.report(seconds, case=case, system=f"{bench.system} at {position / total:.0%}", notes=notes)


def memory(bench: Bench, path: str) -> None:
    bench.repeats = 1
    bench.measure(lambda: consume(_stream("parmap", "json", path).shuffle(seed=0).map(functions.lower)))
