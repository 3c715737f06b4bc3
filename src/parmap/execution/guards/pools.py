"""Thread pools in workers: each gets its share of the CPUs, and one that a fork broke is never entered."""

import ctypes
import os
import sys
from collections.abc import Sequence

from parmap.execution.guards.libraries import Library

# These libraries fall back on OMP_NUM_THREADS, so a number there is the user's choice for them too.
_FOLLOW_OPENMP = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
_INDEPENDENT = ("VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS")
_OPENBLAS_AFFIXES = [(prefix, suffix) for prefix in ("scipy_", "") for suffix in ("64_", "", "_64")]


def pool_environment(share: int) -> dict[str, str]:
    """Return the variables that size a worker's pools, leaving out those that the user has set."""
    names = _INDEPENDENT if os.environ.get("OMP_NUM_THREADS") else _FOLLOW_OPENMP + _INDEPENDENT
    environment = {name: str(share) for name in names if not os.environ.get(name)}
    # A pool of one thread only adds a hand-over to each call.
    if environment.get("RAYON_NUM_THREADS") == "1" and "TOKENIZERS_PARALLELISM" not in os.environ:
        environment["TOKENIZERS_PARALLELISM"] = "false"
    return environment


def shrink_pools(share: int, variables: Sequence[str], libraries: Sequence[Library]) -> None:
    """Shrink the pools that read their size before `variables` were set. None grows: a small one was asked for."""
    for kind, _, handle in libraries:
        if kind == "openblas" and "OPENBLAS_NUM_THREADS" in variables:
            _shrink_openblas(handle, share)
        elif kind == "mkl" and "MKL_NUM_THREADS" in variables:
            _shrink(handle, "MKL_Get_Max_Threads", "MKL_Set_Num_Threads", share)
        elif kind == "blis" and "BLIS_NUM_THREADS" in variables:
            _shrink(handle, "bli_thread_get_num_threads", "bli_thread_set_num_threads", share)
        elif kind.endswith("openmp") and "OMP_NUM_THREADS" in variables:
            _shrink(handle, "omp_get_max_threads", "omp_set_num_threads", share)
    if "OMP_NUM_THREADS" in variables:
        for module, getter, setter in (
            ("torch", "get_num_threads", "set_num_threads"),
            ("pyarrow", "cpu_count", "set_cpu_count"),
        ):
            _shrink(sys.modules.get(module), getter, setter, share)


def _shrink(library: object, getter: str, setter: str, share: int) -> None:
    if hasattr(library, getter) and hasattr(library, setter) and getattr(library, getter)() > share:
        getattr(library, setter)(share)


def _shrink_openblas(handle: ctypes.CDLL, share: int) -> None:
    # After a fork the setter first starts a whole pool, whose threads spin. The variable that it sets does not.
    try:
        threads = ctypes.c_int.in_dll(handle, "blas_cpu_number")
    except ValueError:
        for prefix, suffix in _OPENBLAS_AFFIXES:
            getter, setter = (f"{prefix}openblas_{verb}_num_threads{suffix}" for verb in ("get", "set"))
            _shrink(handle, getter, setter, share)
    else:
        threads.value = min(threads.value, share)


def avoid_inherited_pools(libraries: Sequence[Library]) -> None:
    """In a forked child, keep work away from the pools whose threads stayed behind in the parent."""
    # GNU OpenMP has no fork handler and cannot be asked whether it has run: a second thread would be awaited for ever.
    for library in libraries:
        if library.kind == "gnu-openmp":
            library.handle.omp_set_num_threads(1)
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
