"""Acting on a library as soon as the user's function imports it, so that parmap never has to import it first."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatch:
    """An import hook that calls a function once, right after a module's code has run."""

    def __init__(self) -> None:
        self._callbacks: dict[str, Callable[[], object]] = {}
        self._searching = False

    def after(self, module: str, callback: Callable[[], object]) -> None:
        """Set the callback for a module that is not imported yet, in place of any earlier one."""
        self._callbacks[module] = callback
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        self._callbacks.clear()
        # A new list, since another thread's import may be walking the old one.
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._callbacks or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        # The loader of built-in modules is a class, which they all share.
        if spec is None or not hasattr(spec.loader, "exec_module") or isinstance(spec.loader, type):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if module.__name__ == name and (callback := self._callbacks.pop(name, None)) is not None:
                callback()

        loader.exec_module = execute_and_call
        return spec
