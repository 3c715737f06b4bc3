"""The key of a step, and what changed in it since the step last ran."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from parmap.files.scratch import write_atomically
from parmap.table.storage.stores import digest_of

_RUNS_KEPT = 8
_CHANGES_SHOWN = 6


@dataclass(frozen=True)
class Key:
    digest: str
    step: str | None = None
    """The same for each run of what a user would call the same step, whatever was edited in between."""
    parts: Mapping[str, str] | None = None
    """A digest for each thing in the key, by a readable name."""
    earlier: str | None = None
    """The digest that an earlier release gave this step, if another. It is looked up too, but never written."""

    def changes(self, cache: Path) -> str:
        """Say what differs from the most similar of this step's latest runs, and remember this run."""
        if self.step is None or self.parts is None:
            return "it is not in the cache"
        path, parts = cache / "steps" / f"{digest_of([self.step])}.json", dict(self.parts)
        runs = _read_runs(path)
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, json.dumps([parts, *(run for run in runs if run != parts)][:_RUNS_KEPT]))
        if not runs:
            return "this step has not run before"
        differences = ([name for name in parts | run if parts.get(name) != run.get(name)] for run in runs)
        changed = min(differences, key=len)
        if not changed:
            return "the cache holds no whole result that fits this run"
        return f"changed since this step last ran: {listed(changed)}"


def listed(changes: list[str]) -> str:
    more = f" and {len(changes) - _CHANGES_SHOWN:,} more" if len(changes) > _CHANGES_SHOWN else ""
    return ", ".join(changes[:_CHANGES_SHOWN]) + more


def _read_runs(path: Path) -> list[dict[str, str]]:
    try:
        return [dict(run) for run in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError):
        return []
