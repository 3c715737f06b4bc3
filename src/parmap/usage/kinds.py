"""A *record* maps each kind of thing to the names that were used, and each name to a stamp of what it was like then."""

import hashlib
import os
from typing import TypeAlias

Used: TypeAlias = dict[str, dict[str, str]]

MEDIA = "media"
"""An image or a sound that was decoded. It may be remote, so `cache/media.py` checks it."""
FILE = "file"
LISTING = "listing"
LOOK = "look"
"""A path of which only the status was asked, as by `os.path.exists`."""
NAMED = "named"
"""A file or a whole folder that compiled code may have read."""
DECLARED = "declared"
"""A file or a whole folder in `depends_on`."""
WRITTEN = "written"
"""A path that the job itself wrote, made or removed. It has no stamp, and cancels what else is known of the path."""
OUTPUT = "output"
"""A named path that changed while the job ran, which may write. It cancels that path among the named ones."""
ELSEWHERE = "elsewhere"
"""Marks the record of a worker that may not have the caller's files."""
FAILED = "failed "
"""Begins the kind of what only failed calls used. No stored row depends on that, but which rows were skipped does."""

CODE = frozenset({"variable", "environment", "source", "import", "module in memory"})
"""There are few of these, and each commit repeats them. All other kinds are on files, and each is told once."""

OUTDATED = "outdated"
"""The stamp of a thing that changed while it was in use. No check accepts it."""


def hidden(name: str, value: str | None) -> str:
    """Stamp a value that may be a secret."""
    return "unset" if value is None else hashlib.sha256(os.fsencode(f"{name}={value}")).hexdigest()[:32]


def of_code(used: Used) -> Used:
    return {kind: stamps for kind, stamps in used.items() if kind in CODE}


def of_files(used: Used) -> Used:
    return {kind: stamps for kind, stamps in used.items() if kind not in CODE}


def of_kept_rows(used: Used) -> Used:
    return {kind: stamps for kind, stamps in used.items() if not kind.startswith(FAILED)}


def of_failed_calls(used: Used) -> Used:
    return {kind.removeprefix(FAILED): stamps for kind, stamps in used.items() if kind.startswith(FAILED)}
