"""Backends by name: the built-in ones, those that were registered, and those that packages offer as entry points."""

from importlib import import_module
from typing import Any

from parmap.execution.interface.executor import Executor

_ENTRY_POINT_GROUP = "parmap.backends"
_BUILT_IN = {
    "serial": "SerialExecutor",
    "threads": "ThreadsExecutor",
    "multiprocessing": "MultiprocessingExecutor",
    "multiprocess": "MultiprocessExecutor",
    "pathos": "PathosExecutor",
    "loky": "LokyExecutor",
    "ray": "RayExecutor",
}
IN_PROCESS, PREFERRED, WITHOUT_FORK = "serial", "multiprocessing", "loky"
"""What "auto" chooses: for no workers, for workers, and for workers where a fork is not safe."""
_registered: dict[str, type[Executor]] = {}


def register_backend(name: str, cls: type[Executor]) -> None:
    """Make an `Executor` subclass known by name, for `backend=` and `PARMAP_BACKEND`.

    A package can do the same with an entry point in the group "parmap.backends".

        parmap.register_backend("slurm", SlurmExecutor)
        dataset.map(function, backend="slurm", num_proc=64)
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"a backend's name must be a string that is not empty, not {name!r}")
    if name == "auto" or name in _BUILT_IN:
        raise ValueError(f"the backend name {name!r} is parmap's own. Choose another.")
    _registered[name] = _checked(cls, f"the backend {name!r}")


def get_executor(name: str, /, **options: Any) -> Executor:
    """Return a backend with its own options. Its workers stay warm between maps, until it is closed.

    A warm worker keeps its imports and what `setup` returned.

        with parmap.get_executor("ray", num_gpus=1) as executor:
            dataset.map(embed, setup=load_model, num_proc=8, backend=executor)
    """
    if name == "auto":
        # The start method is then chosen for each map: fork where it is safe, else spawn.
        name = PREFERRED
    cls = backend_class(name, "get_executor()")
    if options and cls.__init__ is object.__init__:
        raise TypeError(
            f"the backend {name!r} has no options, but got {', '.join(options)}. "
            "num_proc, start_method and serializer are keywords of map()."
        )
    return cls(**options)


def executor_of_pool(pool: object) -> Executor:
    """Return the executor that works through a pool of the user's, or raise `TypeError` if it is no pool."""
    from parmap.execution.backends.pool import as_executor

    return as_executor(pool)


def backend_names() -> list[str]:
    """Return the names of all backends, whether or not their libraries are installed."""
    return list(dict.fromkeys([*_BUILT_IN, *_registered, *_entry_points()]))


def check_backend_name(name: object, origin: str) -> None:
    """Raise an error that lists the valid names, unless this is one. `origin` says where the name came from."""
    if not isinstance(name, str) or not (name in _BUILT_IN or name in _registered or name in _entry_points()):
        raise ValueError(
            f"unknown backend {name!r}, from {origin}. The backends are: {', '.join(['auto', *backend_names()])}."
        )


def backend_class(name: str, origin: str) -> type[Executor]:
    """Return a backend's class, and import it if need be."""
    check_backend_name(name, origin)
    if name in _BUILT_IN:
        cls: type[Executor] = getattr(import_module(f"parmap.execution.backends.{name}"), _BUILT_IN[name])
        return cls
    if name not in _registered:
        point = _entry_points()[name]
        _registered[name] = _checked(point.load(), f"the entry point {name} = {point.value}")
    return _registered[name]


def backend_name(executor: Executor) -> str:
    """Return the name under which an executor's class is known, else the name of the class."""
    cls = type(executor)
    for name in (*_BUILT_IN, "pool"):
        if cls.__module__ == f"parmap.execution.backends.{name}":
            return name
    return next((name for name, known in _registered.items() if known is cls), cls.__name__)


def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=_ENTRY_POINT_GROUP)}


def _checked(cls: object, what: str) -> type[Executor]:
    if not (isinstance(cls, type) and issubclass(cls, Executor)):
        raise TypeError(f"{what} must be a subclass of parmap.Executor, not {cls!r}")
    return cls
