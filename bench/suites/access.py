"""iterating, random access, a map after a shuffle, and loading files"""

import random
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from bench import functions
from bench.data import data_file
from bench.settings import Settings, Trial
from bench.systems.libraries import library, open_dataset, to_arrow
from bench.trial import Bench

_FORMATS = {"json": "jsonl", "csv": "csv", "parquet": "parquet"}


def trials(settings: Settings) -> Iterator[Trial]:
    rows = settings.rows(175_000)
    path = data_file(settings.folder, "squad", rows)
    files = {
        builder: [data_file(settings.folder, "flat" if builder == "csv" else "squad", n, suffix) for n in (20, rows)]
        for builder, suffix in _FORMATS.items()
    }
    for name in settings.libraries():
        yield Trial("reading", name, read, {"path": path})
        yield Trial("loading", name, load, {"files": files})


def consume(rows: Iterable[dict[str, Any]]) -> str:
    """Read rows as a training loop would, and return a checksum that depends on their order."""
    count = checksum = 0
    for count, row in enumerate(rows, start=1):
        checksum += count * (len(row.get("lowered") or row["context"]) + row["answers"]["answer_start"][0])
    return f"{count}:{checksum}"


def _check(dataset: Any) -> str:
    from bench.digest import digest

    return digest(to_arrow(dataset))


def read(bench: Bench, path: str) -> None:
    dataset = open_dataset(library(bench.system), path, bench)
    shuffled = dataset.shuffle(seed=0)
    positions = random.Random(0).choices(range(len(dataset)), k=max(1, len(dataset) // 10))
    dataset.select(range(10)).map(functions.lower, num_proc=bench.workers)[0]
    bench.measure(lambda: consume(dataset), str, case="iterating rows")
    bench.measure(lambda: consume(shuffled), str, case="iterating after a shuffle")
    bench.measure(
        lambda: consume(dataset[at] for at in positions), str, case=f"ds[i] at random, {len(positions):,} times"
    )
    bench.measure(lambda: shuffled.map(functions.lower, num_proc=bench.workers), _check, case="lower after a shuffle")


def load(bench: Bench, files: dict[str, list[str]]) -> None:
    module = library(bench.system, caching=True)

    def run(builder: str, path: str, num_proc: int | None) -> Any:
        empty = tempfile.mkdtemp(dir=bench.scratch)
        return module.load_dataset(builder, data_files=path, split="train", cache_dir=empty, num_proc=num_proc)

    for builder, (sample, path) in files.items():
        run(builder, sample, None)
        # HF reads one file in one process whatever num_proc says, so both are timed by their default call.
        bench.measure(partial(run, builder, path, None), _check, case=f"loading {_FORMATS[builder]}")
