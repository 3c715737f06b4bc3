"""Puts the hooks in place while a job runs, and takes them away again.

Python's audit hook sees each file that is opened, whatever name the code has for `open`. But it can never be removed,
and it slows each call of `id` in the process, and so `copy.deepcopy`. So it is started only for a job that uses a
file. A *tripwire* is a replaced function that notices the first such use in time for the audit hook to see it.
"""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

Hook: TypeAlias = tuple[Any, str, Callable[..., Any]]
"""A class or a module's name, the name of a function in it, and what is called instead, with that function first."""

HOOKS: list[Hook] = []
TRIPWIRES: list[Hook] = []
AUDITS: dict[str, Callable[..., None]] = {}
"""What to call for each audit event."""

_replaced: list[tuple[Any, str, Any, Any]] = []
_audits: dict[str, Callable[..., None]] = {}
_is_auditing = False


class _StandIn:
    """Takes the place of a module's function. Like a compiled one, it is no method where a class holds it."""

    def __init__(self, hook: Callable[..., Any], original: Any) -> None:
        self._hook, self.__wrapped__, self.__name__ = hook, original, getattr(original, "__name__", "")

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._hook(self.__wrapped__, *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__wrapped__, "__call__")


def install() -> None:
    def method(hook: Callable[..., Any], original: Any) -> Any:
        return lambda *arguments, **keywords: hook(original, *arguments, **keywords)

    for home, name, hook in HOOKS + ([] if _is_auditing else TRIPWIRES):
        owner = sys.modules.get(home) if isinstance(home, str) else home
        if (original := getattr(owner, name, None)) is not None:
            setattr(owner, name, wrapper := (_StandIn if isinstance(home, str) else method)(hook, original))
            _replaced.append((owner, name, original, wrapper))
            for supported in _supporting(original):
                supported.add(wrapper)
    _audits.update(AUDITS)


def remove() -> None:
    _audits.clear()
    while _replaced:
        owner, name, original, wrapper = _replaced.pop()
        for supported in _supporting(wrapper):
            supported.remove(wrapper)
        # A library may have put a hook of its own on top, which must stay. Ours then only passes calls on.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


def start_auditing() -> None:
    global _is_auditing
    if not _is_auditing:
        sys.addaudithook(_audit)
        _is_auditing = True


def _audit(event: str, arguments: tuple[Any, ...], audits: dict[str, Any] = _audits) -> None:
    if event in audits and (audit := audits.get(event)):
        audit(*arguments)


def _supporting(function: Any) -> list[set[Any]]:
    """`shutil` and others ask these sets what a function of `os` can do."""
    return [known for known in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks) if function in known]
