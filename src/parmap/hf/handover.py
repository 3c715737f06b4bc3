"""Hands the names that parmap lacks to the installed Hugging Face `datasets`.

Functions and methods run there, with our datasets and features converted on the way in, and HF's on the way out.
Classes and constants are HF's own objects.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from opcode import opmap
from types import ModuleType
from typing import Any

from parmap.hf import names

# Results become the public classes, which are built on this module. They are looked up when a call needs them.
parmap: Any = import_module("parmap")

# Scripts import parmap's own names from these, so they exist without HF too.
_ALWAYS_THERE = "arrow_dataset combine dataset_dict features.features fingerprint info iterable_dataset load splits"
_INSTALL = "If this is a name of Hugging Face datasets, parmap hands it to that package: pip install datasets"


def attribute(owner: Any, name: str) -> Any:
    """Return what HF's class has under a name that `owner`, one of our four classes or an instance, lacks."""
    is_class = isinstance(owner, type)
    theirs = owner._hf_name
    if names.class_may_have(theirs, name):
        cls = getattr(import_module("datasets"), theirs)
        found = inspect.getattr_static(cls, name, None)
        # A private method's caller takes the dataset for HF's, and expects HF's objects back.
        call = _call_as_hf if name.startswith("_") else _call
        if inspect.isroutine(found):
            bound = () if is_class or isinstance(found, staticmethod | classmethod) else (owner,)
            return _wrap(call, getattr(cls, name), *bound)
        if is_class and found is not None:
            return found
        if not is_class and hasattr(twin := owner._as_hf(), name):
            return getattr(twin, name)
    raise AttributeError(_message(f"{theirs!r} object", name))


def module_attribute(module: str, name: str) -> Any:
    """Return what HF has under a name that our module lacks. Call this from the module's `__getattr__`."""
    path = module.removeprefix("parmap").lstrip(".")
    inner = f"{path}.{name}".lstrip(".")
    # `from parmap import errors` asks for an attribute before it looks for the module.
    if not name.startswith("_") and _is_our_file(module, name):
        if names.has_module(inner):
            return import_module(f"{module}.{name}")
    elif not name.startswith("_"):
        if name in parmap.__all__ and (path in _ALWAYS_THERE.split() or _has_it_from_the_top(path, name)):
            return getattr(parmap, name)
        if names.module_may_have(path, name):
            with suppress(AttributeError):
                found = getattr(import_module(f"datasets.{path}".rstrip(".")), name)
                # One of HF's own submodules is reached through a stand-in, which knows parmap's names.
                if not isinstance(found, ModuleType) or found.__name__ != f"datasets.{inner}":
                    return _wrap(_call, found) if inspect.isfunction(found) else found
        if hasattr(sys.modules[module], "__path__") and find_stand_in(f"{module}.{name}"):
            return import_module(f"{module}.{name}")
        # `from parmap import name` would drop an AttributeError, and its advice, for a bare ImportError.
        frame = sys._getframe(1).f_back
        if not names.is_installed() and frame and frame.f_code.co_code[frame.f_lasti] == opmap["IMPORT_FROM"]:
            raise ImportError(_message(f"module {module!r}", name))
    raise AttributeError(_message(f"module {module!r}", name))


def find_stand_in(module: str) -> ModuleSpec | None:
    """Return the spec of a module such as `parmap.arrow_dataset`, which only HF has a file for."""
    path = module.removeprefix("parmap.")
    if path in _ALWAYS_THERE.split() or names.has_module(path):
        return ModuleSpec(module, _StandInLoader(), is_package=True)  # type: ignore[arg-type]
    return None


class _StandInLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: module_attribute(module.__name__, name)


def as_hf(value: Any) -> Any:
    """Convert one of our datasets, features or infos, also inside a list, tuple or dict. Leave anything else."""
    return value._as_hf() if hasattr(type(value), "_as_hf") else _inside(as_hf, value)


def as_ours(value: Any) -> Any:
    """Convert one of HF's datasets or `Features`, also inside a list, tuple or dict. Leave anything else."""
    datasets = import_module("datasets")
    for name in names.HOMES:
        if issubclass(type(value), getattr(datasets, name)):
            return getattr(parmap, name).from_hf(value)
    return parmap.Features(value) if type(value) is datasets.Features else _inside(as_ours, value)


def _inside(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert the items of a container. One with nothing to convert stays the same object, which a callee may fill."""
    if type(value) not in (list, tuple, dict):
        return value
    old = value.values() if type(value) is dict else value
    new = [item if type(item) in (int, float, str) else convert(item) for item in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)


def _wrap(call: Callable[..., Any], function: Callable[..., Any], *bound: Any) -> Any:
    # Unlike a closure, a partial pickles, and the cache's key of a function that holds it covers its dataset.
    wrapper = update_wrapper(partial(call, function, *bound), function, updated=())
    if bound:
        vars(wrapper)["__wrapped__"] = partial(function, *bound)  # The signature lacks `self`.
    return wrapper


def _call_as_hf(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return function(*as_hf(arguments), **as_hf(keywords))


def _call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    converted = as_hf(arguments)
    result = function(*converted, **as_hf(keywords))
    # `add_faiss_index` changes its dataset and returns it.
    return arguments[0] if arguments and result is converted[0] else as_ours(result)


def _is_our_file(package: str, name: str) -> bool:
    return PathFinder.find_spec(f"{package}.{name}", vars(sys.modules[package]).get("__path__", [])) is not None


def _has_it_from_the_top(path: str, name: str) -> bool:
    """Tell `datasets.builder.Dataset` from a namesake, such as the `Sequence` that a module takes from `typing`."""
    if not names.module_may_have(path, name):
        return False
    top = getattr(import_module("datasets"), name, None)
    return top is not None and getattr(import_module(f"datasets.{path}"), name, None) is top


def _message(owner: str, name: str) -> str:
    hint = "" if name.startswith("_") or names.is_installed() else f". {_INSTALL}"
    return f"{owner} has no attribute {name!r}{hint}"
