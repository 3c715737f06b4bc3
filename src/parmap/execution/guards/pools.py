"""Thread pools in workers: each gets its share of the CPUs, and one that a fork broke is never entered."""

import ctypes
import os
import sys
from collections.abc import Sequence

from parmap.execution.guards.libraries import Libraries

_VARIABLE_OF_API = {
    "openmp": "OMP_NUM_THREADS",
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
}
# These libraries fall back on OMP_NUM_THREADS, so a number there is the user's choice for them too.
_FOLLOW_OPENMP = tuple(_VARIABLE_OF_API.values())
_INDEPENDENT = ("VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "FASTOKENS_BPE_THREADS")


def pool_environment(share: int) -> dict[str, str]:
    """Return the variables that size a worker's pools, leaving out those that the user has set."""
    names = _INDEPENDENT if os.environ.get("OMP_NUM_THREADS") else _FOLLOW_OPENMP + _INDEPENDENT
    environment = {name: str(share) for name in names if not os.environ.get(name)}
    # A pool of one thread only adds a switch of threads to each call.
    if environment.get("RAYON_NUM_THREADS") == "1" and "TOKENIZERS_PARALLELISM" not in os.environ:
        environment["TOKENIZERS_PARALLELISM"] = "false"
    return environment


def shrink_pools(share: int, variables: Sequence[str], libraries: Libraries) -> None:
    """Shrink the pools that read their size before `variables` were set. None grows: a small one was asked for."""
    for pool in libraries.pools:
        if _VARIABLE_OF_API.get(pool.internal_api) not in variables:
            continue
        if pool.internal_api == "openblas" and hasattr(pool.dynlib, "blas_cpu_number"):
            # After a fork, the setter that threadpoolctl calls first starts a whole pool, whose threads spin.
            # Writing the variable behind it does not. tests/execution/guards/test_pools.py shows both.
            threads = ctypes.c_int.in_dll(pool.dynlib, "blas_cpu_number")
            threads.value = min(threads.value, share)
        elif pool.num_threads > share:
            pool.set_num_threads(share)
    if "OMP_NUM_THREADS" in variables:
        for module, getter, setter in (
            ("torch", "get_num_threads", "set_num_threads"),
            ("pyarrow", "cpu_count", "set_cpu_count"),
        ):
            if hasattr(library := sys.modules.get(module), setter) and getattr(library, getter)() > share:
                getattr(library, setter)(share)


def avoid_inherited_pools(libraries: Libraries) -> None:
    """In a forked child, keep work away from the pools whose threads stayed behind in the parent."""
    # GNU OpenMP has no fork handler and cannot be asked whether it has run: a second thread would be awaited for ever.
    for pool in libraries.gnu_openmp:
        pool.set_num_threads(1)
    if hasattr(torch := sys.modules.get("torch"), "set_num_threads"):
        torch.set_num_threads(1)  # type: ignore[union-attr]
    if tokenizers_may_hang():
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


def tokenizers_may_hang() -> bool:
    """Tell whether a forked child could enter the pool of this process's tokenizers.

    Without the variable, tokenizers' own fork handler turns the pool off if it has run, and else leaves it to be used.
    """
    setting = os.environ.get("TOKENIZERS_PARALLELISM", "false").lower()
    return "tokenizers" in sys.modules and setting not in {"", "0", "f", "false", "n", "no", "off"}
