"""whole jobs, from files to a saved result, with default settings and an empty cache"""

import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import pyarrow as pa

from bench.digest import digest
from bench.pipelines.inputs import input_file, model_folder
from bench.pipelines.jobs import PIPELINES, Script
from bench.pipelines.peers import Peer
from bench.settings import Settings, Trial
from bench.trial import Bench

_LIBRARIES = {
    **dict.fromkeys(("parmap", "parmap-calls", "parmap-10x"), "parmap"),
    **dict.fromkeys(("hf", "hf-engine"), "datasets"),
}


def trials(settings: Settings) -> Iterator[Trial]:
    """Each trial is one run in a fresh process. The systems take turns, and `--rounds` repeats the turns.

    The system `parmap-10x` runs only where it is named. It has ten times the rows, to show whether memory grows.
    """
    for name in [name for name in settings.workloads or PIPELINES if name in PIPELINES]:
        pipeline = PIPELINES[name]
        path, sample = (input_file(settings.folder, pipeline.input, rows) for rows in (settings.rows(pipeline.rows), 2))
        arguments = {"path": path, "sample": sample, "model": pipeline.model and model_folder(pipeline.model)}
        usual = ["parmap", "hf", *pipeline.peers]
        for system in [system for system in settings.systems or usual if system in (*usual, "parmap-calls")]:
            environment = {"RAYON_NUM_THREADS": str(settings.workers)} if system == "daft-threads" else {}
            if system == "parmap-calls":
                environment["PARMAP_SHORTCUTS"] = "0"
            if system == "daft-threads" and (settings.folder / "daft").is_dir():
                environment["PYTHONPATH"] = str(settings.folder / "daft")
            yield Trial(name, system, run, arguments, environment)
        if "parmap-10x" in settings.systems:
            larger = input_file(settings.folder, pipeline.input, 10 * settings.rows(pipeline.rows))
            yield Trial(name, "parmap-10x", run, arguments | {"path": larger})


def run(bench: Bench, path: str, sample: str, model: str | None) -> None:
    if bench.system == "hf-engine":
        import_module("fastokens").patch_transformers()
    is_peer = bench.system not in _LIBRARIES
    datasets = Peer(bench.system, bench.workers, _read(sample)) if is_peer else import_module(_LIBRARIES[bench.system])
    if bench.system.startswith("parmap"):
        # Imports are not timed. HF's all come with `import datasets`, and parmap's with the first use of a name.
        import_module("parmap.loading")
    output = bench.scratch / "result"
    script = Script(datasets, path, str(output), bench.workers, model)
    job = PIPELINES[bench.case].job
    with open(path, "rb") as file:  # Every system finds the input in the page cache.
        while file.read(1 << 20):
            pass
    steps, seconds = job(script), {}
    next(steps)
    if isinstance(datasets, Peer):
        idle = replace(script, datasets=None)
        datasets.warm(lambda: next(job(idle)))

    def timed() -> None:
        began = time.perf_counter()
        for step in steps:
            seconds[step], began = time.perf_counter() - began, time.perf_counter()

    total, _ = bench.time(timed)
    if bench.system == "parmap-10x":
        bench.report([total], notes={"input": f"{Path(path).stat().st_size / 1e6:,.0f} MB, ten times the rows"})
        return
    if bench.case == "pretraining" and bench.system.startswith("hf"):
        # HF starts its batches anew in each worker, and so packs other blocks. Its rows without workers are checked.
        script.datasets.disable_caching()
        output = bench.scratch / "reference"
        list(job(replace(script, output=str(output), num_proc=None)))
    bench.report([total], digest=digest(_saved(output)))
    for step, taken in {} if is_peer else seconds.items():
        bench.report([taken], case=f"{bench.case}: {step}")


def _read(path: str) -> pa.Table:
    kind = {".jsonl": "json.read_json", ".csv": "csv.read_csv", ".parquet": "parquet.read_table"}[Path(path).suffix]
    module, function = kind.split(".")
    return getattr(import_module(f"pyarrow.{module}"), function)(path)


def _saved(folder: Path) -> Any:
    if shards := sorted(folder.glob("*.arrow")):
        return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(shard))).read_all() for shard in shards)
    # The names of a peer's files do not give their order. It is not charged for the sort.
    return pa.concat_tables(map(_read, map(str, folder.glob("*.parquet")))).sort_by("id")
