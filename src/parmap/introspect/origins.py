"""Whose code a module is, and the version of an installed package.

`importlib.metadata` is not used. In an environment with torch it took 67 ms to import and 235 ms to map modules to
distributions, in each process, where this file takes under 1 ms. It also looks a distribution up by name on `sys.path`,
which need not be the copy that was imported. So versions are read from the names of the `.dist-info` folders.
"""

import enum
import functools
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import xxhash

_SITE_FOLDERS = ("site-packages", "dist-packages")
# Modules without a file, in which compiled extensions keep the classes of their functions.
_RUNTIMES = ("_cython_", "cython_runtime", "pybind11_builtins", "pyo3_runtime", "swig_runtime")
# Windows keeps the compiled modules apart.
_STANDARD_FOLDERS = os.path.dirname(os.__file__) + os.sep, os.path.join(sys.base_prefix, "DLLs", "")
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# What every release of parmap puts in a key, so that entries outlive an upgrade. An entry notes who really wrote it.
_OWN_VERSION = "0.1.0"


class Origin(enum.Enum):
    USER = enum.auto()
    """A script, a notebook, a module beside them or an editable install: it counts by its code."""
    INSTALLED = enum.auto()
    """It counts by its name and version."""
    STANDARD = enum.auto()
    """It counts by Python's version."""


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's globals, without waking a module that loads at its first use."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def origin_of(module_name: object) -> Origin:
    """Tell whose a module is, without importing it. A module that is nowhere to be found counts as the user's."""
    if not isinstance(module_name, str) or module_name == "__main__":
        return Origin.USER
    top = module_name.partition(".")[0]
    if top == "parmap":
        return Origin.INSTALLED
    location = locate(module_name)
    if location is None:
        is_standard = top in sys.stdlib_module_names or top in sys.builtin_module_names or top.startswith(_RUNTIMES)
        return Origin.STANDARD if is_standard else Origin.USER
    return _origin_at(top, location)


def origin_in(namespace: dict[str, Any]) -> Origin:
    """Tell whose the module with these globals is. A file can be loaded under any name, such as `code` or `numpy`."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(name, str) or namespace_of(sys.modules.get(name)) is namespace:
        return origin_of(name)
    if isinstance(file, str):
        return origin_of_file(file, name)
    # A compiled package makes submodules that have no file, and a built-in module has a spec.
    return origin_of(name) if "." in name or namespace.get("__spec__") else Origin.USER


def origin_of_file(path: str, module_name: str | None = None) -> Origin:
    """Tell whose a source file is."""
    path = os.path.abspath(path)
    top = (module_name or os.path.basename(path)).partition(".")[0]
    return Origin.INSTALLED if path.startswith(_OWN_FOLDER) else _origin_at(top, path)


def locate(module_name: str) -> str | None:
    """Return the file or folder of a module, or else of the nearest package above it."""
    name = module_name
    while name:
        namespace = namespace_of(sys.modules.get(name))
        if isinstance(file := namespace.get("__file__"), str) and os.path.isabs(file):
            return file
        for folder in namespace.get("__path__") or ():
            return str(folder)
        name = name.rpartition(".")[0]
    top = module_name.partition(".")[0]
    if top in sys.modules:
        return None
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)


def find_by_name(module_name: object, qualified_name: object) -> object:
    """Return what pickle would find under this name, or None."""
    if not isinstance(module_name, str) or not isinstance(qualified_name, str):
        return None
    first, *rest = qualified_name.split(".")
    found = namespace_of(sys.modules.get(module_name)).get(first)
    for name in rest:
        found = getattr(found, name, None) if isinstance(found, type) else None
    return found


def is_importable(module_name: object) -> bool:
    """Tell whether a worker would import this module for itself, where it would not import `__main__`."""
    return module_name != "__main__" and issubclass(type(sys.modules.get(str(module_name))), ModuleType)


def version_of(module_name: str) -> str:
    """Return a text that changes with the release of an installed package."""
    top = module_name.partition(".")[0]
    if top == "parmap":
        return _OWN_VERSION
    location = locate(module_name) or ""
    root = _root(top, location)
    releases = [_release(root, folder) for folder in _owners(root, top, _stamp(root))] or [_contents(root, top)]
    # After an upgrade on disk, this process still runs the release that it imported.
    running = namespace_of(sys.modules.get(top)).get("__version__")
    if isinstance(running, str) and not any(f"-{running}." in release for release in releases):
        releases.append(str(running))
    return " ".join(releases)


def file_digest(path: str) -> str:
    """Hash a file's bytes."""
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


@functools.cache
def _origin_at(top: str, location: str) -> Origin:
    entry = os.path.join(_root(top, location), top)
    if os.path.islink(entry) or os.path.islink(entry + ".py"):
        location = os.path.realpath(location)  # Some editable installs are a link to the checkout.
    if any(folder in _SITE_FOLDERS for folder in location.split(os.sep)):
        return Origin.INSTALLED
    if location.startswith(_STANDARD_FOLDERS):
        return Origin.STANDARD
    root = _root(top, location)
    # `pip install --target` leaves `.dist-info` folders anywhere; an `.egg-info` outside a site folder is a checkout's.
    if any(folder.endswith(".dist-info") for folder in _owners(root, top, _stamp(root))):
        return Origin.INSTALLED
    return Origin.USER


def _root(top: str, location: str) -> str:
    """Return the folder on `sys.path` that holds a top-level module."""
    folders = location.split(os.sep)
    for at in reversed(range(len(folders))):
        if folders[at] in _SITE_FOLDERS:
            return os.sep.join(folders[: at + 1])
    head, found, _ = (location + os.sep).rpartition(os.sep + top + os.sep)
    return head if found else os.path.dirname(location)


def _stamp(folder: str) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0


@functools.cache
def _distributions(root: str, stamp: int) -> list[str]:
    try:
        return sorted(name for name in os.listdir(root) if name.endswith((".dist-info", ".egg-info")))
    except OSError:
        return []


@functools.cache
def _owners(root: str, top: str, stamp: int) -> list[str]:
    """Return the metadata folders of the distributions that provide a top-level module."""
    folders = _distributions(root, stamp)
    prefix = top.lower() + "-"
    return [folder for folder in folders if folder.lower().startswith(prefix)] or [
        folder for folder in folders if _provides(os.path.join(root, folder), top.encode())
    ]


def _provides(folder: str, top: bytes) -> bool:
    if names := _read(folder, "top_level.txt").split():
        return top in names
    record = b"\n" + _read(folder, "RECORD")
    return b"\n" + top + b"/" in record or b"\n" + top + b"." in record


def _release(root: str, folder: str) -> str:
    path = os.path.join(root, folder)
    if os.path.exists(os.path.join(path, "direct_url.json")):
        # Installed from a folder or a repository, whose code changes under one version. RECORD holds its files' hashes.
        return f"{folder} {xxhash.xxh3_128_hexdigest(_read(path, 'RECORD'))}"
    if "-" not in folder.rpartition(".")[0]:
        return f"{folder} {xxhash.xxh3_128_hexdigest(_read(path, 'PKG-INFO'))}"
    return folder


def _contents(root: str, top: str) -> str:
    """Stand in for the version of a module that was copied into a site folder without metadata."""
    try:
        paths = [os.path.join(root, name) for name in os.listdir(root) if name.startswith(top + ".")]
    except OSError:
        paths = []
    for folder, _, names in os.walk(os.path.join(root, top)):
        paths += [os.path.join(folder, name) for name in names if name.endswith((".py", *EXTENSION_SUFFIXES))]
    return xxhash.xxh3_128_hexdigest("".join(file_digest(p) for p in sorted(paths) if os.path.isfile(p)).encode())


def _read(folder: str, name: str) -> bytes:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return file.read()
    except OSError:
        return b""
