"""parmap and HF with and without `import torch`, under both set-ups that pin workers to one CPU"""

import os
import sys
from collections.abc import Iterator
from glob import glob
from importlib import import_module
from typing import Any

from bench.settings import Settings, Trial
from bench.suites.peers import inputs, measure_workload, services
from bench.systems.libraries import library
from bench.trial import Bench


def trials(settings: Settings) -> Iterator[Trial]:
    setups = {"OMP_PROC_BIND": {"OMP_PROC_BIND": "true"}}
    if found := glob("/usr/lib/llvm-16/lib/libomp.so.5"):
        setups["LLVM OpenMP 16"] = {"LD_PRELOAD": found[0]}
    else:
        print("LLVM OpenMP 16 is left out. On Debian: apt-get install libomp5-16", file=sys.stderr)
    names = settings.workloads or ["identity", "compute"]
    data = [inputs(settings, name) for name in names]
    for setup, environment in setups.items():
        for name in settings.libraries():
            for with_torch in (False, True):
                arguments = {"name": name, "data": data, "with_torch": with_torch}
                yield Trial(setup, name + " with torch" * with_torch, run, arguments, environment | services(*names))


def _count_cpus(row: dict[str, Any]) -> dict[str, int]:
    return {"cpus": len(os.sched_getaffinity(0))}


def run(bench: Bench, name: str, data: list[dict[str, Any]], with_torch: bool) -> None:
    if with_torch:
        import_module("torch")
    # A formula would start no worker, and workers are what torch slows.
    name = "parmap-calls" if name == "parmap" else name
    rows = library(name).Dataset.from_dict({"number": list(range(bench.workers))})
    notes = {"CPUs open to a worker": min(rows.map(_count_cpus, num_proc=bench.workers)["cpus"])}
    for arguments in data:
        measure_workload(bench, name, options={}, case=f"{arguments['name']}, {bench.case}", notes=notes, **arguments)
