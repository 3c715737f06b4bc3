"""`lower` on each backend, start method and pool of the user's: the first map, and later ones"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.settings import Settings, Trial
from bench.suites.peers import inputs, services
from bench.systems.libraries import apply, library, to_arrow
from bench.trial import Bench
from bench.user_pools import MPI_ENVIRONMENT, POOLS, mpi_command
from bench.workloads import WORKLOADS

_BACKENDS = ("serial", "threads", "multiprocessing", "multiprocess", "pathos", "loky", "ray", *POOLS)


def trials(settings: Settings) -> Iterator[Trial]:
    from parmap.execution.backends.registry import backend_class

    for name in settings.workloads or ["lower"]:
        for backend in settings.backends or _BACKENDS:
            methods = () if backend in ("auto", *POOLS) else backend_class(backend, "--backends").start_methods
            for method in methods or [None]:
                arguments = {"name": name, "path": inputs(settings, name)["path"], "backend": backend, "method": method}
                yield Trial(name, ", ".join(filter(None, [backend, method])), run, arguments, services(name))


def run(bench: Bench, **arguments: Any) -> None:
    arguments |= {"workers": bench.workers, "repeats": bench.repeats, "budget": bench.budget}
    if arguments["backend"] == "mpi":
        results = bench.scratch / "results.json"
        command = [*mpi_command(bench.workers), "-m", __name__, json.dumps(arguments), str(results)]
        subprocess.run(command, env=os.environ | MPI_ENVIRONMENT, check=True)
        rows = json.loads(results.read_text())
    else:
        rows = measure(**arguments)
    for label, (seconds, digest) in rows.items():
        bench.report(seconds, system=f"{bench.system}, {label}", digest=digest)


def measure(
    name: str, path: str, backend: str, method: str | None, workers: int, repeats: int, budget: float
) -> dict[str, tuple[list[float], str]]:
    """Return the seconds and the digest of the rows for each kind of map. Making a user's pool is not timed."""
    from bench.digest import digest

    parmap, workload = library("parmap-calls"), WORKLOADS[name]
    dataset = parmap.Dataset.from_file(path)
    apply(workload, dataset.select(range(20)))  # It pays for this process's late imports.

    def maps(backend: object, count: int) -> tuple[list[float], str]:
        seconds: list[float] = []
        digests = set()
        while len(seconds) < count and (not seconds or sum(seconds) < budget):
            began = time.perf_counter()
            result = apply(workload, dataset, num_proc=workers, backend=backend, start_method=method)
            seconds.append(time.perf_counter() - began)
            if len(seconds) <= 2:
                digests.add(digest(to_arrow(result)))
        return seconds, "/".join(sorted(digests))

    with POOLS[backend](workers) if backend in POOLS else contextlib.nullcontext(backend) as chosen:
        rows = {"first map": maps(chosen, 1), "later maps": maps(chosen, repeats)}
    if backend not in ("serial", "threads", *POOLS):
        with parmap.get_executor(backend) as executor:
            maps(executor, 1)
            rows["later maps on one executor"] = maps(executor, repeats)
    return rows


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(**json.loads(sys.argv[1]))))
