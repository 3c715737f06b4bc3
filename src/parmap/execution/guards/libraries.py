"""The native libraries in this process that own threads or a device.

threadpoolctl finds the same libraries, but its import and its scan each cost more than a small map, and the guards
run before every map. Only Linux is searched: elsewhere workers start afresh and read their limits from the environment.
"""

import ctypes
import os
import re
from typing import NamedTuple

_KINDS = {
    b"gomp": "gnu-openmp",
    b"omp": "llvm-openmp",
    b"iomp": "llvm-openmp",
    b"openblas": "openblas",
    b"scipy_openblas": "openblas",
    b"mkl_rt": "mkl",
    b"blis": "blis",
    b"cuda.": "cuda",
}
_FILE_NAME = re.compile(rb"/lib(i?omp(?=[-.\d])|gomp|(?:scipy_)?openblas|mkl_rt|blis|cuda\.)[^/\n]*$", re.MULTILINE)


class Library(NamedTuple):
    kind: str
    path: str
    handle: ctypes.CDLL


_last_scan: tuple[bytes, tuple[Library, ...]] = (b"", ())


def read_small_file(path: str) -> bytes:
    """Return the start of a file under /proc or /sys, or nothing if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 16384)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def loaded_libraries() -> tuple[Library, ...]:
    """Return the loaded libraries that the guards care about. A forked worker inherits the answer."""
    global _last_scan
    # The size of the mapped library code changes with each library that is loaded, and is cheap to ask for.
    stamp = read_small_file("/proc/self/status").partition(b"VmLib:")[2].partition(b"\n")[0]
    if not stamp or stamp != _last_scan[0]:
        _last_scan = (stamp, _scan())
    return _last_scan[1]


def _scan() -> tuple[Library, ...]:
    try:
        with open("/proc/self/maps", "rb") as file:
            maps = file.read()
    except OSError:
        return ()
    kinds = {}
    for match in _FILE_NAME.finditer(maps):
        start = maps.index(b"/", maps.rfind(b"\n", 0, match.start()) + 1)
        kinds[os.fsdecode(maps[start : match.end()])] = _KINDS[match[1]]
    libraries = []
    for path, kind in kinds.items():
        try:
            libraries.append(Library(kind, path, ctypes.CDLL(path, mode=os.RTLD_NOLOAD)))
        except OSError:  # The file was replaced after it was loaded.
            continue
    return tuple(libraries)
