"""Keeps a class that travels by value one class, so that its instances come home as the caller's own.

cloudpickle also tracks classes, but each time one arrives it builds the class again, which runs `__init_subclass__`,
and then overwrites the original's methods with copies that see a snapshot of their globals.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from parmap.introspect.origins import find_by_name, is_importable

_tokens: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()
_classes: WeakValueDictionary[bytes, type] = WeakValueDictionary()
_made_in: WeakKeyDictionary[type, int] = WeakKeyDictionary()
"""The process that gave each class its token, or that met it in a value. Its peers may not know the class."""
_copies: WeakSet[type] = WeakSet()
"""The classes that were built here from a pickle."""
_empty: WeakSet[type] = WeakSet()
"""Those of them whose attributes the pickle has yet to set."""
_forking_process: int | None = None


def before_fork(classes: Iterable[type]) -> None:
    """Give tokens to the classes that workers are about to inherit."""
    global _forking_process
    _forking_process = os.getpid()
    for cls in classes:
        if not (is_importable(cls.__module__) and find_by_name(cls.__module__, cls.__qualname__) is cls):
            _token(cls)


def shares_main(definition: Any) -> bool:
    """Tell whether this is a forked worker, whose parent has the same definition in its `__main__`."""
    forked = _forking_process not in (None, os.getpid())
    return forked and find_by_name("__main__", getattr(definition, "__qualname__", None)) is definition


def reduce_to_token(cls: type) -> Any:
    """Reduce a class that came with the job to its token alone."""
    if cls in _tokens and _made_in.get(cls) != os.getpid():
        return _known, (_tokens[cls],)
    return NotImplemented


def reduce_with_token(cls: type, reduced: tuple[Any, ...], is_job: bool) -> tuple[Any, ...]:
    """Wrap cloudpickle's reduction of a class, so that a process that has the class leaves it alone."""
    make, arguments, state, _, _, fill = reduced
    return _find_or_make, (_token(cls), make, arguments, is_job), (fill, state), None, None, _fill


def _token(cls: type) -> bytes:
    if cls not in _tokens:
        token = _tokens[cls] = os.urandom(16)
        _classes[token] = cls
        _made_in[cls] = os.getpid()
    return _tokens[cls]


def _known(token: bytes) -> type:
    return _classes[token]


def _find_or_make(token: bytes, make: Callable[..., type], arguments: tuple[object, ...], is_job: bool) -> type:
    cls = _classes.get(token)
    is_original = cls is not None and is_job and _made_in.get(cls) == os.getpid() and cls not in _copies
    if cls is not None and (not is_job or is_original):
        return cls
    # A warm worker takes the class of each new job afresh, since the caller may have changed it.
    cls = _classes[token] = make(*arguments)
    _tokens[cls] = token
    _empty.add(cls)
    _copies.add(cls)
    if is_job:
        _made_in.pop(cls, None)
    else:
        _made_in[cls] = os.getpid()
    return cls


def _fill(cls: type, content: tuple[Callable[[type, object], object], object]) -> None:
    if cls in _empty:
        _empty.discard(cls)
        fill, state = content
        fill(cls, state)
