"""each workload on parmap, on every peer and at the limit"""

from collections.abc import Iterator
from typing import Any

from bench.data import data_file, read_table, tokenizer_file
from bench.settings import Settings, Trial
from bench.systems import SYSTEMS, prepare
from bench.trial import Bench
from bench.workloads import DEFAULT_WORKLOADS, WORKLOADS

_ONE_PROCESS = ("daft-threads", "loop", "column-loop")


def inputs(settings: Settings, name: str, factor: int = 1) -> dict[str, Any]:
    """Make a workload's data, and return the arguments by which `measure_workload` finds it."""
    workload = WORKLOADS[name]
    rows = settings.rows(workload.rows) * factor
    path, sample = (data_file(settings.folder, workload.data, count) for count in (rows, 20))
    return {"name": name, "path": path, "sample": sample, "rows": rows}


def services(*names: str) -> dict[str, str]:
    """Return the environment in which these workloads find their tokenizer and their server."""
    environment = {}
    if "tokenize" in names:
        environment["BENCH_TOKENIZER"] = tokenizer_file()
    if "async" in names:
        from bench.server import server_port

        environment["BENCH_PORT"] = str(server_port())
    return environment


def trials(settings: Settings) -> Iterator[Trial]:
    for name in settings.workloads or DEFAULT_WORKLOADS:
        for system in settings.systems or SYSTEMS:
            environment = services(name)
            # A system in one process may give the tokenizer as many threads as the others have workers.
            if system in _ONE_PROCESS:
                environment["RAYON_NUM_THREADS"] = str(settings.workers)
            elif not system.startswith("parmap"):
                environment["TOKENIZERS_PARALLELISM"] = "false"
            if system.startswith("daft") and (settings.folder / "daft").is_dir():
                environment["PYTHONPATH"] = str(settings.folder / "daft")
            arguments = {**inputs(settings, name), "library": system, "at_least": 2}
            for backend in settings.backends or ["auto"] if system == "parmap" else ["auto"]:
                label, options = (system, {}) if backend == "auto" else (f"parmap, {backend}", {"backend": backend})
                yield Trial(name, label, measure_workload, {**arguments, "options": options}, environment)


def measure_workload(
    bench: Bench, library: str, name: str, path: str, sample: str | None, options: dict[str, Any], **fields: Any
) -> None:
    """Time a workload on a system, after a run on a few rows has paid for the system's late imports."""
    workload = WORKLOADS[name]
    if sample:
        # As in a user's script, the parent has the tokenizer and the function's imports before any worker starts.
        workload.call_on_rows(read_table(sample).slice(0, 1).to_pylist())
        next(iter(prepare(library, workload, sample, bench, **options).modes.values()))()
    with open(path, "rb") as file:  # Every system finds the input in the page cache.
        while file.read(1 << 20):
            pass
    prepared = prepare(library, workload, path, bench, **options)

    def check(result: Any) -> str | None:
        from bench.digest import digest

        return digest(prepared.to_arrow(result)) if prepared.to_arrow else None

    bench.measure(prepared.modes, check, notes={**prepared.notes, **fields.pop("notes", {})}, **fields)
