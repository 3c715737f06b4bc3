"""What the rest of parmap knows of a shortcut that works inside the function's calls, as the tokenizer's does."""

from collections.abc import Collection, Iterable
from typing import Protocol


class ShortcutError(Exception):
    """A shortcut gave another result than the plain way. All that it had a part in must be made again without it."""


class ShortcutSession(Protocol):
    """One worker's part. The calls are made inside `with session`, which raises `ShortcutError` as it ends."""

    @property
    def reasons(self) -> Collection[str]:
        """Lines for the report: whether the shortcut ran, or why not."""

    def __enter__(self) -> None: ...

    def __exit__(self, cause: type[BaseException] | None, /, *_: object) -> None: ...

    def close(self) -> None: ...


class CallShortcut(Protocol):
    """It is made before the first call, and travels with the job."""

    def before_fork(self) -> None:
        """Build what the workers can share."""

    def open(self) -> ShortcutSession: ...

    def summary(self, reasons: Iterable[str]) -> list[str]:
        """Return the lines for the report, given those of all the sessions."""

    def give_up(self, error: ShortcutError, consequence: str, lost_state: str | None = None) -> str:
        """Warn and return a line for the report, or raise if calls that are made again could give other rows.

        `lost_state` is what the function changed in workers whose rows are kept.
        """
