"""hits, the cost of caching, of a key and of watching files, and the disk that ten chained maps take"""

import itertools
import os
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench import functions
from bench.data import data_file
from bench.settings import Settings, Trial
from bench.systems.libraries import library, open_dataset, to_arrow
from bench.trial import Bench

_ROWS_IN_A_GIGABYTE = 1_200_000


def trials(settings: Settings) -> Iterator[Trial]:
    tenth, whole, squad = (
        data_file(settings.folder, "squad", settings.rows(rows))
        for rows in (_ROWS_IN_A_GIGABYTE // 10, _ROWS_IN_A_GIGABYTE, 175_000)
    )
    for name in settings.libraries():
        yield Trial("hit", name, hits, {"paths": [tenth, whole]})
        yield Trial("ten chained maps", name, chain, {"path": squad})
        yield Trial("key of a plain function", name, key)
    if "parmap" in settings.libraries():
        yield Trial("lower", "parmap", overhead, {"path": squad})
        yield Trial("a file for each row", "parmap", watching, {"count": settings.rows(50_000)})


def _check(dataset: Any) -> str:
    from bench.digest import digest

    return digest(to_arrow(dataset))


def _add_length(titles: list[str], column: str) -> dict[str, list[int]]:
    return {column: [len(title) for title in titles]}


def _with_length(dataset: Any, column: str, workers: int) -> Any:
    return dataset.map(_add_length, input_columns="title", batched=True, fn_kwargs={"column": column}, num_proc=workers)


def _files(bench: Bench) -> dict[str, int]:
    return {
        str(path): path.stat().st_size for path in bench.scratch.rglob("*") if path.is_file() and not path.is_symlink()
    }


def hits(bench: Bench, paths: list[str]) -> None:
    for path in paths:
        dataset = open_dataset(library(bench.system, caching=True), path, bench)
        run = partial(_with_length, dataset, "length", bench.workers)
        first = run().cache_files
        written = [os.stat(file["filename"]).st_mtime_ns for file in first]
        bench.measure(run, _check, case=f"hit, {len(dataset):,} rows, {os.path.getsize(path) / 1e6:,.0f} MB")
        if [os.stat(file["filename"]).st_mtime_ns for file in run().cache_files] != written:
            raise AssertionError("the map was computed again")


def chain(bench: Bench, path: str) -> None:
    dataset = open_dataset(library(bench.system, caching=True), path, bench)
    before, began = _files(bench), time.perf_counter()
    for step in range(10):
        dataset = _with_length(dataset, f"length{step}", bench.workers)
    seconds = time.perf_counter() - began
    written = sum(size for name, size in _files(bench).items() if name not in before)
    notes = {"on disk": f"{written / 1e6:,.1f} MB", "input": f"{os.path.getsize(path) / 1e6:,.1f} MB"}
    bench.report([seconds], digest=_check(dataset), notes=notes)


def key(bench: Bench) -> None:
    if bench.system == "hf":
        from datasets.fingerprint import Hasher

        bench.measure(lambda: Hasher.hash(functions.lower))
    else:
        from parmap.introspect import walk

        bench.measure(lambda: walk({"function": functions.lower}, digest=True))


def _salted_lower(row: dict[str, Any], salt: int) -> dict[str, str]:
    return {"lowered": row["context"].lower()}


def overhead(bench: Bench, path: str) -> None:
    parmap = library("parmap")
    dataset, salts = open_dataset(parmap, path, bench), itertools.count()

    def miss() -> Any:
        return dataset.map(_salted_lower, fn_kwargs={"salt": next(salts)}, num_proc=bench.workers)

    for label, switch in (("caching off", parmap.disable_caching), ("caching on, a miss", parmap.enable_caching)):
        switch()
        miss()
        bench.measure(miss, _check, system=f"parmap, {label}")


def _count_words(row: dict[str, Any], salt: int) -> dict[str, int]:
    with open(row["path"], encoding="utf-8") as file:
        return {"words": len(file.read().split())}


def watching(bench: Bench, count: int) -> None:
    """The function does little with its 2 kB, so this is the worst case. A map that is not cached is not watched."""
    parmap, salts = library("parmap", caching=True), itertools.count(1)
    (folder := bench.scratch / "documents").mkdir()
    paths = [folder / f"{number}.txt" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_text(f"{number} " + "word " * (400 + number % 7), encoding="utf-8")
    dataset = parmap.Dataset.from_dict({"path": list(map(str, paths))})

    def run(salt: int, cached: bool | None) -> Any:
        return dataset.map(_count_words, fn_kwargs={"salt": salt}, num_proc=bench.workers, load_from_cache_file=cached)

    run(0, True)
    modes = {
        "not watched": lambda: run(0, None),
        "first run": lambda: run(next(salts), True),
        "hit": lambda: run(0, True),
    }
    times: dict[str, list[float]] = {mode: [] for mode in modes}
    digests = {}
    for mode in [*modes] * bench.repeats:
        seconds, result = bench.time(modes[mode])
        if result.report.cached != (mode == "hit"):
            raise AssertionError(f"{mode}: {result.report.reasons}")
        times[mode].append(seconds)
        digests[mode] = _check(result.select_columns("words"))
    for mode, runs in times.items():
        median = statistics.median(runs)
        ratio = median / statistics.median(times["not watched"])
        notes = {"of the time not watched": f"{ratio:.2f}x", "for each file": f"{median / count * 1e6:.1f} µs"}
        bench.report(runs, system=f"parmap, {mode}", digest=digests[mode], notes=notes)
