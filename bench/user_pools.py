"""Pools as a user would make them, to pass as `backend=`. All that listens does so on loopback only."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

# MPICH's usual launcher, and its default network, listen on all addresses.
MPI_ENVIRONMENT = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def mpi_command(workers: int) -> list[str]:
    """Return what runs a script or `-m module` in which `MPIPoolExecutor()` has this many workers."""
    launcher = Path(sys.executable).with_name("mpiexec.gforker")
    return [str(launcher), "-n", str(workers + 1), sys.executable, "-m", "mpi4py.futures"]


def _multiprocess(workers: int) -> Any:
    import multiprocess

    return multiprocess.Pool(workers)


@contextlib.contextmanager
def _pathos(workers: int) -> Iterator[Any]:
    from pathos.pools import ProcessPool

    pool = ProcessPool(workers, id=os.urandom(8).hex())
    try:
        yield pool
    finally:
        pool.terminate()
        pool.clear()


def _loky(workers: int) -> Any:
    import loky

    return loky.get_reusable_executor(workers)


@contextlib.contextmanager
def _dask(workers: int, threads: int = 1) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    # Even with no dashboard, the scheduler serves a few pages.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    size = {"n_workers": workers, "threads_per_worker": threads}
    with (
        LocalCluster(**size, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=scheduler) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client.get_executor()


def _mpi(workers: int) -> Any:
    from mpi4py.futures import MPIPoolExecutor

    return MPIPoolExecutor(workers)


POOLS: dict[str, Callable[..., AbstractContextManager[Any]]] = {
    "ProcessPoolExecutor": concurrent.futures.ProcessPoolExecutor,
    "multiprocessing.Pool": multiprocessing.Pool,
    "multiprocess.Pool": _multiprocess,
    "pathos.ProcessPool": _pathos,
    "ThreadPoolExecutor": concurrent.futures.ThreadPoolExecutor,
    "loky.get_reusable_executor": _loky,
    "dask": _dask,
    "mpi": _mpi,
}
"""Each takes the number of workers. "mpi" works only under `mpi_command`."""
