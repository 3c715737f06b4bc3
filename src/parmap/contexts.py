"""`contextmanager`, for blocks in which the user's code runs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import FrozenInstanceError
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Block(Generic[T]):
    def __init__(self, manager: contextlib.AbstractContextManager[T]) -> None:
        self._manager = manager

    def __enter__(self) -> T:
        return self._manager.__enter__()

    def __exit__(self, cause: Any, error: BaseException | None, traceback: Any) -> bool | None:
        try:
            return self._manager.__exit__(cause, error, traceback)
        except FrozenInstanceError as refusal:
            if refusal.__context__ is not error or error is None:
                raise
            return False


def contextmanager(function: Callable[P, Iterator[T]]) -> Callable[P, contextlib.AbstractContextManager[T]]:
    """The standard one assigns to an exception that passes through it, which a frozen dataclass refuses."""
    standard = contextlib.contextmanager(function)

    @wraps(function)
    def make(*arguments: P.args, **keywords: P.kwargs) -> _Block[T]:
        return _Block(standard(*arguments, **keywords))

    return make
