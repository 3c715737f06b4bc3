"""parmap and HF, which take the same call.

`parmap-calls` is parmap made to call the function for each row, in workers, as it does when the function is no formula.
"""

import os
from importlib import import_module
from typing import Any

from bench.systems import Prepared
from bench.trial import Bench
from bench.workloads import Workload


def without_formulas() -> Any:
    """Return a patch of the environment that turns shortcuts off."""
    from unittest import mock

    return mock.patch.dict(os.environ, PARMAP_SHORTCUTS="0")


def library(name: str, *, caching: bool = False) -> Any:
    module = import_module("datasets" if name == "hf" else "parmap")
    if name == "parmap-calls":
        without_formulas().start()
    if not caching:
        module.disable_caching()
    return module


def open_dataset(module: Any, path: str, bench: Bench) -> Any:
    # HF writes its cache beside the file that it was given.
    link = bench.scratch / os.path.basename(path)
    if not link.exists():
        link.symlink_to(path)
    return module.Dataset.from_file(str(link))


def apply(workload: Workload, dataset: Any, **keywords: Any) -> Any:
    if workload.kind == "filter":
        return dataset.filter(workload.on_row, **keywords)
    drops = list(workload.drops) or None
    return dataset.map(workload.on_row, batched=workload.kind == "batched", remove_columns=drops, **keywords)


def to_arrow(dataset: Any) -> Any:
    table = dataset.with_format("arrow")[:]
    # After a filter, HF gives a chunk for each row. Other tables are not copied, which would count as their memory.
    return table.combine_chunks() if table.column(0).num_chunks > len(table) // 2 else table


def prepare(name: str, workload: Workload, path: str, bench: Bench, **keywords: Any) -> Prepared:
    dataset = open_dataset(library(name), path, bench)
    return Prepared({"": lambda: apply(workload, dataset, num_proc=bench.workers, **keywords)}, to_arrow)
