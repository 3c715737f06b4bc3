"""What the flags ask for, and what a suite asks of the supervisor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Settings:
    folder: Path
    workers: int = 2
    size: float = 1.0
    repeats: int = 5
    rounds: int = 1
    budget: float = 3.0
    timeout: float = 900.0
    workloads: Sequence[str] = ()
    systems: Sequence[str] = ()
    backends: Sequence[str] = ()

    def rows(self, full: int) -> int:
        """Scale a number of rows by `--size`."""
        return max(min(full, 20), round(full * self.size))

    def libraries(self) -> list[str]:
        """Return those of parmap and HF that `--systems` leaves in."""
        return [name for name in ("parmap", "hf") if name in (self.systems or [name])]


@dataclass(frozen=True)
class Trial:
    """A call of `function(bench, **arguments)` in a fresh process. `case` and `system` name its rows by default."""

    case: str
    system: str
    function: Callable[..., None]
    arguments: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
