"""Which names the installed Hugging Face `datasets` may have, found without importing it.

The import takes a second or more and starts threads. Programs probe objects all the time (`hasattr(ds, "keys")`), so
it is worth that only for a name that HF's source mentions. A wrong "yes" costs the import and nothing else.
"""

import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

HOMES = {
    "Dataset": "arrow_dataset",
    "DatasetDict": "dataset_dict",
    "IterableDataset": "iterable_dataset",
    "IterableDatasetDict": "dataset_dict",
}
# The top level takes all names of three packages.
_TOP_LEVEL_FILES = ("__init__.py", "download/__init__.py", "features/__init__.py", "utils/__init__.py")


def is_installed() -> bool:
    return _folder() is not None


def has_module(path: str) -> bool:
    """Tell whether `datasets.<path>` is a module."""
    if (folder := _folder()) is None:
        return False
    place = folder.joinpath(*path.split("."))
    return (place / "__init__.py").is_file() or place.with_suffix(".py").is_file()


def module_may_have(path: str, name: str) -> bool:
    """Tell whether a public name may be in `datasets.<path>`."""
    place = path.replace(".", "/")
    files = (f"{place}.py", f"{place}/__init__.py") if path else _TOP_LEVEL_FILES
    return not name.startswith("_") and name in _found(r"\w+", *files)


def class_may_have(owner: str, name: str) -> bool:
    """Tell whether HF's class or its instances may have an attribute.

    Only code that was written for HF reads private ones, and it has imported HF.
    """
    if name.startswith("__") or (name.startswith("_") and "datasets" not in sys.modules):
        return False
    # `Dataset` inherits from a class in search.py.
    return name in _found(r"(?:def |self\.(?=_))(\w+)", f"{HOMES[owner]}.py", "search.py")


def _folder() -> Path | None:
    try:
        spec = find_spec("datasets")
    except (ImportError, ValueError):  # blocked, or replaced by a mock
        return None
    folder = Path(spec.origin).parent if spec and spec.origin else None
    # Many projects have a module or a folder of their own named "datasets".
    return folder if folder and (folder / "arrow_dataset.py").is_file() else None


@cache
def _found(pattern: str, *globs: str) -> frozenset[str]:
    folder = _folder()
    files = [file for glob in globs for file in folder.glob(glob)] if folder else []
    return frozenset(name for file in files for name in re.findall(pattern, file.read_text(encoding="utf-8")))
