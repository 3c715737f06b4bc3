"""The parent's import path, folder and environment, for a worker that did not just inherit them."""

import contextlib
import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Surroundings:
    path: list[str]
    folder: str | None
    environment: dict[str, str] | None
    """None for a worker on another machine."""

    @classmethod
    def here(cls, *, with_environment: bool) -> "Surroundings":
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = None
        path = [entry or folder or "" for entry in map(str, sys.path)]
        return cls(path, folder, dict(os.environ) if with_environment else None)

    def enter(self, earlier: "Surroundings | None") -> None:
        """Adopt them. Only variables that changed since `earlier` are set, so the worker's own changes stay."""
        # On another machine the worker's own packages come first.
        sys.path[:] = dict.fromkeys([*sys.path, *self.path] if self.environment is None else [*self.path, *sys.path])
        if self.folder is not None:
            with contextlib.suppress(OSError):
                os.chdir(self.folder)
        if self.environment is not None and earlier is not None and earlier.environment is not None:
            old, new = earlier.environment, self.environment
            for name in old.keys() - new.keys():
                os.environ.pop(name, None)
            os.environ.update(new.items() - old.items())
