"""`parmap doctor`: what this machine gives to parmap, what the guards see, and whether each backend can run a map."""

import argparse
import json
import os
import platform
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from parmap import __version__, config

_PACKAGES = (
    "pyarrow numpy cloudpickle dill loky multiprocess pathos ray fsspec torch tokenizers fastokens tokie transformers "
    "datasets"
)
_SETTINGS = ("PARMAP_BACKEND", "PARMAP_START_METHOD", "PARMAP_SERIALIZER", "PARMAP_CACHE_DIR")
# Only these are shown, since the output is pasted into bug reports and other variables can hold secrets.
_RELATED = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "RAYON_", "TOKENIZERS_PARALLELISM", "LD_PRELOAD")
_SECONDS_PER_ROW = 60
_LOCKS = {
    "disk": "locks work, on a disk of this machine",
    "cluster": "locks are seen by each machine that mounts it in the same way",
    "machine": "locks are not known to reach other machines",
    "none": "it has no locks",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module first, as your script would (may be repeated)",
    )
    parser.add_argument(
        "--backend",
        dest="backends",
        action="append",
        metavar="NAME",
        help="try only this backend (may be repeated)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")


def run(args: argparse.Namespace) -> int:
    """Print the findings. Return 1 if an import, a setting or an installed backend failed."""
    with redirect_stdout(sys.stderr):
        findings = examine(args.imports, args.backends)
    print(json.dumps(findings, indent=2) if args.json else "\n".join(_lines(findings)))
    return 1 if findings["problems"] else 0


def examine(imports: Sequence[str], backends: Sequence[str] | None) -> dict[str, Any]:
    problems = [problem for module in imports if (problem := _import(module))]

    from parmap.execution import backend_names, explain
    from parmap.execution.guards import cpus, find_hazards
    from parmap.system.allocation import cgroup_quota, memory_limit, slurm_cpus
    from parmap.system.cpus import current_mask
    from parmap.system.processes import PLATFORM, why_no_fork

    findings: dict[str, Any] = {
        "parmap": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": _versions(),
        "imported": list(imports),
        "cpus": {
            "usable": cpus.usable_cpus(),
            "machine": os.cpu_count(),
            "mask": sorted(current_mask() or ()),
            "workers_mask": sorted(cpus.usable_mask() or ()),
            "quota": cgroup_quota(),
            "slurm": slurm_cpus(),
        },
        "memory_limit": memory_limit(),
        "settings": {
            **dict.fromkeys(_SETTINGS),
            **{name: value for name, value in sorted(os.environ.items()) if name.startswith(("PARMAP_", *_RELATED))},
        },
        "cache": str(config.cache_dir()),
        "storage": (storage := _storage(config.cache_dir())),
        "cautions": list(_cautions(storage)),
        "no_fork": why_no_fork(PLATFORM),
        # Before any backend is tried, since one may leave threads behind.
        "hazards": [hazard._asdict() for hazard in find_hazards()],
        "default": None,
    }
    try:
        plan = explain(abs, num_proc=2)
        findings["default"] = {"backend": plan.backend, "start_method": plan.start_method, "reasons": plan.reasons}
    except Exception as error:
        problems.append(f"no map can start with these settings: {error}")
    findings["backends"] = [_try(name) for name in backends or backend_names()]
    problems += [f"the backend {t['name']} failed" for t in findings["backends"] if t["status"] == "failed"]
    return {**findings, "problems": problems}


def _storage(cache: Path) -> dict[str, Any]:
    from parmap.files.scratch import unknown_homes
    from parmap.system.files import has_shared_memory, is_read_only
    from parmap.system.locks import locks_in

    reach = file_system = None
    with suppress(OSError):  # To try a lock, it has to make a file.
        reach, file_system = locks_in(next(filter(os.path.exists, (cache, *cache.parents)), cache))
    return {
        "read_only": is_read_only(cache),
        "file_system": file_system,
        "locks": reach,
        "folders_of_other_machines": len(unknown_homes(cache)),
        "shared_memory": has_shared_memory(),
    }


def _cautions(storage: dict[str, Any]) -> Iterator[str]:
    """Name what parmap can work with, though at a cost."""
    if storage["read_only"]:
        yield "the cache is read-only: it serves hits, but keeps no new result. Set PARMAP_CACHE_DIR to another folder"
    if storage["locks"] == "none":
        yield "without locks, processes that run the same map each compute it. Mount with flock (Lustre) or lock (NFS)"
    if storage["locks"] == "machine":
        yield "machines that share this cache may each compute the same map, and none cleans up after another"
    if count := storage["folders_of_other_machines"]:
        yield (
            f"temporary folders in the cache that another machine may still use: {count}. "
            "To remove those that are idle for a week, run: parmap cache clean --abandoned-after 7d"
        )
    if not storage["shared_memory"]:
        yield "/dev/shm is not writable: pathos, other pools and the workers of torch's loader cannot start"


def _import(module: str) -> str | None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        import_module(module)
    except (Exception, SystemExit) as error:  # A script that parses its arguments as it is imported exits.
        return f"import {module} failed: {type(error).__name__}: {error}"
    return None


def _versions() -> dict[str, str]:
    from importlib.metadata import PackageNotFoundError, version

    versions = {}
    for package in _PACKAGES.split():
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions


def _try(backend: str) -> dict[str, Any]:
    from parmap.dataset.dataset import Dataset
    from parmap.execution import RunOptions

    numbers, factor = list(range(8)), 3
    began = time.perf_counter()
    try:
        timeout = _SECONDS_PER_ROW if RunOptions(backend=backend).trait("can_kill") else None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            bars_were_off = config.are_progress_bars_disabled()
            config.disable_progress_bars()
            try:
                rows = Dataset.from_dict({"n": numbers})
                out = rows.map(lambda row: {"n": row["n"] * factor}, num_proc=2, backend=backend, timeout=timeout)
            finally:
                if not bars_were_off:
                    config.enable_progress_bars()
        if (got := list(out["n"])) != [number * factor for number in numbers]:
            raise AssertionError(f"the map gave the wrong rows: {got}")
    except NotImplementedError as error:
        return {"name": backend, "status": "not supported", "detail": str(error)}
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == backend:
            return {"name": backend, "status": "not installed", "detail": str(error).rpartition("Run: ")[2]}
        return {"name": backend, "status": "failed", "detail": f"{type(error).__name__}: {error}"}
    details = [f"{time.perf_counter() - began:.2f} s", out.report.start_method if out.report else None]
    details += [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    return {"name": backend, "status": "ok", "detail": ", ".join(filter(None, details))}


def _lines(findings: dict[str, Any]) -> Iterator[str]:
    yield f"parmap {findings['parmap']}, Python {findings['python']}, {findings['platform']}"
    yield ", ".join(f"{name} {version}" for name, version in findings["packages"].items())

    cpus = findings["cpus"]
    yield f"\nCPUs: {cpus['usable']} usable of {cpus['machine']}"
    if cpus["mask"] != cpus["workers_mask"]:
        yield f"  OpenMP pinned this process to CPUs {cpus['mask']}; workers run on {cpus['workers_mask']}"
    if 0 < len(cpus["workers_mask"]) < (cpus["machine"] or 0):
        yield f"  the CPU mask (taskset, a cpuset) allows {cpus['workers_mask']}"
    if cpus["quota"] is not None:
        yield f"  the cgroup's quota is {cpus['quota']:g} CPUs"
    if cpus["slurm"] is not None:
        yield f"  SLURM gave this task {cpus['slurm']} of the node's CPUs"
    if (limit := findings["memory_limit"]) is not None:
        yield f"Memory: the cgroup's limit is {limit >> 20:,} MiB, for a program and its workers together"

    yield f"\nThe cache is in {findings['cache']}"
    if (storage := findings["storage"])["locks"]:
        yield f"  file system: {storage['file_system']}; {_LOCKS[storage['locks']]}"

    yield "\nSettings:"
    for name, value in findings["settings"].items():
        yield f"  {name} is not set" if value is None else f"  {name}={value}"

    after = f" after importing {', '.join(findings['imported'])}" if findings["imported"] else ""
    if findings["no_fork"]:
        yield f"\nWorkers are never forked here: {findings['no_fork']}"
    else:
        yield f"\nFork hazards{after}:{'' if findings['hazards'] else ' none'}"
        for hazard in findings["hazards"]:
            outcome = f"cured: {hazard['cure']}" if hazard["cure"] else "no cure: workers start afresh"
            yield f"  {hazard['found']} ({outcome})"

    if default := findings["default"]:
        method = f" with {default['start_method']}" if default["start_method"] else ""
        yield f"\nA map with num_proc=2 would use {default['backend']}{method}:"
        yield from (f"  {reason}" for reason in default["reasons"])

    yield "\nA tiny map on each backend:"
    for trial in findings["backends"]:
        yield f"  {trial['name']:<16} {trial['status']:<14} {trial['detail']}"

    if findings["cautions"]:
        yield "\nCautions:"
        yield from (f"  {caution}" for caution in findings["cautions"])

    yield "\nProblems:" if findings["problems"] else "\nNo problems found."
    yield from (f"  {problem}" for problem in findings["problems"])
