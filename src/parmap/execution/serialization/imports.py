"""Which libraries a worker will import for a job, so that a backend can have that done before the worker starts."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType

from parmap.introspect import Findings
from parmap.introspect.origins import Origin, namespace_of, origin_of

_SETTING_VARIABLES = frozenset({"environ", "putenv"})


@dataclass
class Imports:
    """A guess that decides only speed: a worker imports whatever else it needs."""

    modules: list[str]
    awaiting_variables: list[str]
    """Packages that the function imports itself, maybe after it has set a variable that they read as they load."""
    reasons: dict[str, None] = field(default_factory=dict)
    """Lines for the report, in which the backend tells what it did."""


def home_of(value: object) -> str:
    """Name the module that must be imported for a value to exist."""
    if issubclass(type(value), ModuleType):
        return str(namespace_of(value).get("__name__"))
    return str(getattr(value if issubclass(type(value), (type, FunctionType)) else type(value), "__module__", None))


def predict_imports(pickled: Iterable[str], own: Iterable[str], findings: Findings) -> Imports:
    """`pickled` are the homes of the job's objects, and `own` the user's modules that a worker imports.

    Each of the user's modules stands for the homes of its globals.
    """
    names = list(dict.fromkeys([*(name for name in pickled if origin_of(name) is not Origin.USER), *own]))
    seen = {*names, "__main__"}
    for name in names:
        if name in sys.modules and origin_of(name) is Origin.USER:
            # A package's attributes include every submodule that anyone has imported.
            values = [value for key, value in list(namespace_of(sys.modules[name]).items()) if key[:2] != "__"]
            homes = [home_of(value) for value in values if not _is_submodule(value, name)]
            new = [home for home in dict.fromkeys([name.rpartition(".")[0], *homes]) if home not in seen]
            seen.update(new)
            names += new
    inside = sorted(findings.packages.intersection(sys.modules) - {name.partition(".")[0] for name in names})
    return Imports([*names, *inside], inside if findings.names & _SETTING_VARIABLES else [])


def _is_submodule(value: object, package: str) -> bool:
    return issubclass(type(value), ModuleType) and home_of(value).startswith(f"{package}.")
