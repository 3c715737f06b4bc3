"""The native libraries in this process that own threads or a device."""

import ctypes
import os
from typing import Any, NamedTuple

from parmap.system.cpus import libraries_stamp
from parmap.system.files import mapped_libraries

# Importing threadpoolctl sets this variable, which would hide the clash of two OpenMP runtimes from the user.
_DUPLICATES = "KMP_DUPLICATE_LIB_OK"
_was_set = _DUPLICATES in os.environ
import threadpoolctl  # noqa: E402

if not _was_set:
    os.environ.pop(_DUPLICATES, None)


class Libraries(NamedTuple):
    pools: list[Any]
    """threadpoolctl's controller for each library of BLAS or OpenMP."""
    cuda_drivers: list[ctypes.CDLL]

    @property
    def gnu_openmp(self) -> list[Any]:
        return [pool for pool in self.pools if pool.prefix == "libgomp"]

    @property
    def llvm_openmp(self) -> list[Any]:
        return [pool for pool in self.pools if pool.prefix in ("libomp", "libiomp")]


_last_scan: tuple[bytes, Libraries] = (b"", Libraries([], []))


def loaded_libraries() -> Libraries:
    """Return the loaded libraries that the guards care about.

    A scan takes milliseconds, so it is repeated only once another library is loaded. A forked worker inherits it.
    """
    global _last_scan
    stamp = libraries_stamp()
    if not stamp or stamp != _last_scan[0]:
        pools = threadpoolctl.ThreadpoolController().lib_controllers
        _last_scan = stamp, Libraries(pools, mapped_libraries("libcuda"))
    return _last_scan[1]
