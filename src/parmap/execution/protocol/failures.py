"""Carrying an exception from a worker to the caller, even one that pickle cannot carry."""

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any

from parmap.errors import SerializationError, WorkerDiedError
from parmap.execution.protocol.messages import dumps_value


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker: its traceback there, as text."""

    def __str__(self) -> str:
        return f'in the worker:\n"""\n{self.args[0]}"""'


@dataclass(frozen=True)
class Failure:
    """An exception in a form that always pickles and unpickles."""

    name: str
    message: str
    notes: tuple[str, ...]
    traceback: str
    whole: bytes | None
    parts: bytes | None
    """The class, arguments and attributes apart, for a class whose `__init__` does not take its `args` back."""
    exits: bool

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(
            name=type(error).__qualname__,
            message=message_of(error),
            notes=tuple(map(str, getattr(error, "__notes__", ()))),
            traceback="".join(traceback.format_exception(error)),
            whole=_try_dumps(error),
            parts=_try_dumps((type(error), error.args, vars(error))),
            exits=isinstance(error, SystemExit),
        )

    def rebuild(self) -> BaseException:
        """Return the exception as its own type if that can be done, else an error that tells of it."""
        if self.exits:
            error: BaseException = WorkerDiedError(
                f"the function called sys.exit in a worker (SystemExit: {self.message}). Raise an exception instead."
            )
        elif (copy := self._copy()) is not None:
            error = copy
        else:
            error = SerializationError(
                f"the worker raised an exception that cannot be sent between processes. {self.name}: {self.message}"
            )
        if self.notes:
            object.__setattr__(error, "__notes__", list(self.notes))
        object.__setattr__(error, "__cause__", RemoteTraceback(self.traceback))
        return error

    def _copy(self) -> BaseException | None:
        copies: list[Any] = []
        if self.whole is not None:
            with contextlib.suppress(Exception):
                copies.append(pickle.loads(self.whole))
        if self.parts is not None:
            with contextlib.suppress(Exception):
                parts: Any = pickle.loads(self.parts)
                cls, args, attributes = parts
                copy = cls.__new__(cls, *args)
                object.__setattr__(copy, "args", args)
                vars(copy).update(attributes)
                copies.append(copy)
        copies = [copy for copy in copies if isinstance(copy, BaseException)]
        # Unpickling calls __init__ again, which garbles the message of a class that formats its own.
        return min(copies, key=lambda copy: message_of(copy) != self.message, default=None)


def add_note(error: BaseException, note: str) -> None:
    """Add a note, even to an exception that is a frozen dataclass."""
    object.__setattr__(error, "__notes__", [*getattr(error, "__notes__", ()), note])


def not_an_end(stop: StopIteration) -> RuntimeError:
    """Return what to raise in place of the function's `StopIteration`, which would end the caller's loop.

    Python's own substitute has lost the note that names the row.
    """
    error = RuntimeError("The function raised StopIteration, as next() does on an iterator that has run out")
    error.__cause__, error.__notes__ = stop, list(getattr(stop, "__notes__", ()))
    return error


def message_of(error: BaseException) -> str:
    """Return an exception's message, even if its `__str__` fails."""
    try:
        return str(error)
    except Exception:
        return "<its message cannot be printed>"


def _try_dumps(value: object) -> bytes | None:
    try:
        return dumps_value(value)
    except Exception:
        return None
