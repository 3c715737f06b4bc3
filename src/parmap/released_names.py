"""The names that stored data holds of this code, where the code has another name today.

A pickle names the module of each class in it, and so does a cache key. To move or rename such a class, add a line to
`_MOVED`. `tests/released` fails until you do.
"""

import sys
from importlib import import_module
from types import ModuleType

# As stored, and as it is today. A line for one name ("module:Name") beats the line for its module.
_MOVED = {
    "dataset.dataset_dict": "dataset.split_methods",
    "dataset.dataset_dict:DatasetDict": "dataset.dataset:DatasetDict",
    "dataset.indexable": "dataset.indexable_methods",
    "dataset.indexable:IndexedDataset": "dataset.dataset:IndexedDataset",
    "execution.executor": "execution.interface.executor",
    "execution.identity": "execution.serialization.identity",
    "execution.picklers": "execution.serialization.picklers",
    "execution.replicas": "execution.serialization.replicas",
    "execution.report": "execution.interface.report",
    "execution.serializers": "execution.serialization.serializers",
    "formats.csv.deciding": "formats.csv.inference",
    "formats.csv.deciding:Setting": "formats.csv.inference:MarkContext",
    "stream.base:Column": "stream.base:IterableColumn",
    "stream.loaders": "stream.core.loaders",
    "stream.plan": "stream.core.plan",
    "stream.presenting": "stream.core.presenting",
    "stream.randomness": "stream.core.randomness",
    "stream.signature": "stream.core.signature",
    "stream.sources.source": "stream.sources.step",
    "stream.sources.source:Source": "stream.sources.step:SourceStep",
    "stream.stage": "stream.runtime.stage",
    "stream.state": "stream.runtime.state",
    "stream.steps.deal": "stream.steps.stride_shard",
    "stream.steps.deal:Deal": "stream.steps.stride_shard:StrideShard",
    "table.audio": "table.codecs.audio",
    "table.feature_types": "table.features.types",
    "table.mapped": "table.arrow.mapped",
    "table.stores": "table.storage.stores",
}
_STORED = {today: stored for stored, today in _MOVED.items()}
# What does the work of something that cache keys know by another name.
_KNOWN_AS = {
    ("parmap.table.features.disguise", "blank"): ("copyreg", "__newobj__"),
    **{("parmap.table.features.types", f"Array{n}D"): ("parmap.table.feature_types", "Foreign") for n in range(2, 6)},
}


def stored_name(module: str, name: str) -> tuple[str, str]:
    """Return the module and name by which cache keys know a function or class."""
    if not module.startswith("parmap."):
        return module, name
    return _KNOWN_AS.get((module, name)) or _translate(_STORED, module, name)


def provide_old_modules(package: str) -> None:
    """Let pickle import the modules that this package no longer has. Python imports a package before its modules."""
    for module in (f"parmap.{stored}" for stored in _MOVED if ":" not in stored):
        if module.rpartition(".")[0] == package:
            sys.modules[module] = _OldModule(module)


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        module, name = _translate(_MOVED, self.__name__, name)
        return getattr(import_module(module), name)


def _translate(table: dict[str, str], module: str, name: str) -> tuple[str, str]:
    inner = module.removeprefix("parmap.")
    inner, _, renamed = table.get(f"{inner}:{name}", table.get(inner, inner)).partition(":")
    return f"parmap.{inner}", renamed or name
