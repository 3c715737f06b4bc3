"""A worker's log records and warnings go where the caller's own go.

    worker: logger ─▶ forwarder ─▶ status file ─▶ the next reply ─▶ caller: `replay` ─▶ the real handler

No handler travels, so any kind works, and no log file is opened twice. A worker has one forwarder in the place of each
handler, on a logger with the caller's level. Records wait in the status file, so a crash loses none.
"""

import contextlib
import itertools
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

from parmap.execution.guards.imports import ImportWatch
from parmap.system.launching import warning_filters

_ClassName = tuple[str, str]


class _LoggerState(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    handlers: tuple[tuple[int, int], ...]
    """The id and the level of each."""

    @classmethod
    def of(cls, logger: logging.Logger) -> "_LoggerState":
        handlers = tuple((id(it), sys.maxsize if _is_null(it) else it.level) for it in logger.handlers)
        return cls(logger.level, logger.propagate, logger.disabled, handlers)


_UNTOUCHED = _LoggerState(logging.NOTSET, True, False, ())


@dataclass(frozen=True)
class LogSetup:
    """The caller's loggers and warning filters, as plain data."""

    loggers: dict[str, _LoggerState]
    disabled_level: int
    files: frozenset[str]
    filters: tuple[tuple[Any, ...], ...]
    """Each category is given by name. Sending the class would import its library in every worker."""

    @classmethod
    def here(cls) -> "LogSetup":
        loggers = _loggers()
        handlers = [handler for logger in loggers.values() for handler in logger.handlers]
        return cls(
            {name: _LoggerState.of(logger) for name, logger in loggers.items()},
            logging.root.manager.disable,
            frozenset(handler.baseFilename for handler in handlers if isinstance(handler, logging.FileHandler)),
            tuple(
                (action, text, _name_of(category), *place)
                for action, text, categories, *place in warning_filters()
                for category in (categories if isinstance(categories, tuple) else [categories])
            ),
        )


class LogForwarding:
    """The worker's side. `send` takes each record, as bytes for `replay`."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._count = itertools.count()
        self._setup: LogSetup | None = None
        self._late_modules = ImportWatch()
        # Dropping an inherited handler would close its stream, and some streams write as they close.
        self._replaced: list[logging.Handler] = []
        warnings.showwarning = self._forward_warning

    def keep_inherited(self) -> None:
        """In a worker that was just forked, replace only the handlers whose output would stay in this process."""
        for name, logger in _loggers().items():
            for index, handler in enumerate(logger.handlers):
                if not (_is_null(handler) or _writes_to_open_file(handler)):
                    self._replaced.append(handler)
                    logger.handlers[index] = _Forwarder(self, name, id(handler), handler.level, is_filtered=True)

    @contextlib.contextmanager
    def loading(self, setup: LogSetup) -> Iterator[None]:
        """Follow the caller's setup. The block imports modules again that have had their say in the caller.

        So it is silent, and what it does to loggers and filters is undone. A warm worker takes only what the caller
        has changed since the last job, so that what its `setup` changed stays.
        """
        earlier, self._setup = self._setup, setup
        if earlier is None:
            logging.lastResort = _Forwarder(self, None, 0, logging.WARNING)
            self._keep_files_whole()
        if earlier is None or setup.filters != earlier.filters:
            warnings.resetwarnings()
            filters = warning_filters()
            filters += [(action, text, _category(name), *place) for action, text, name, *place in setup.filters]
        if earlier is None or setup.disabled_level != earlier.disabled_level:
            logging.disable(setup.disabled_level)
        known = {} if earlier is None else earlier.loggers
        self._mirror(name for name, now in setup.loggers.items() if not earlier or known.get(name, _UNTOUCHED) != now)

        before = {name: _LoggerState.of(logger) for name, logger in _loggers().items()}
        disabled_level = logging.root.manager.disable
        logging.disable(sys.maxsize)
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        finally:
            logging.disable(disabled_level)
            self._mirror(name for name, logger in _loggers().items() if _LoggerState.of(logger) != before.get(name))
            # A library that the function imports later sets up its own loggers, as transformers does.
            for name, state in setup.loggers.items():
                if state != _UNTOUCHED and (package := name.partition(".")[0]) not in sys.modules:
                    self._late_modules.after(package, partial(self._mirror_package, package))

    def forward(self, *content: object) -> None:
        # The process and the count make each record unlike all others, so that one that is read twice is known.
        self._send(pickle.dumps((os.getpid(), next(self._count), *content)))

    def _mirror(self, names: Iterable[str]) -> None:
        assert self._setup is not None
        existing = _loggers()
        for name in names:
            state = self._setup.loggers.get(name)
            if state is not None and (name in existing or state != _UNTOUCHED):
                logger = logging.getLogger(name)
                self._replaced += [handler for handler in logger.handlers if not isinstance(handler, _Forwarder)]
                logger.level, logger.propagate, logger.disabled = state[:3]
                logger.handlers = [_Forwarder(self, name, *handler) for handler in state.handlers]
        logging.root.setLevel(logging.root.level)  # This empties each logger's cache of levels, once for all.

    def _mirror_package(self, package: str) -> None:
        self._mirror(name for name in _loggers() if name.partition(".")[0] == package)

    def _keep_files_whole(self) -> None:
        """A module that opens the caller's log with mode "w" as it is imported would empty it, once for each worker."""
        open_file = logging.FileHandler._open

        def open_to_append(handler: logging.FileHandler) -> Any:
            if self._setup is not None and handler.baseFilename in self._setup.files:
                handler.mode = "a"
            return open_file(handler)

        logging.FileHandler._open = open_to_append  # type: ignore[method-assign,assignment]

    def _forward_warning(
        self, message: object, category: type[Warning], filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        self.forward(_show_warning, str(message), list(map(_name_of, category.__mro__)), filename, lineno)


class _Forwarder(logging.Handler):
    """It takes the place of one of the caller's handlers. With no logger, that is `logging.lastResort`."""

    def __init__(
        self, forwarding: LogForwarding, logger: str | None, handler_id: int, level: int, *, is_filtered: bool = False
    ) -> None:
        super().__init__(level)
        self._forward = partial(forwarding.forward, _handle_record, logger, handler_id, is_filtered)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {**vars(record), "args": (), "exc_info": None}
            if record.args or not isinstance(record.msg, dict):  # Formatters of JSON logs take a dict as it is.
                fields["msg"] = record.getMessage()
            if record.exc_info and not record.exc_text:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            self._forward({name: _plain(value) for name, value in fields.items()})
        except Exception:
            self.handleError(record)


def replay(records: Iterable[bytes]) -> None:
    """In the caller, pass a worker's records to their handlers, and show its warnings."""
    for record in records:
        _, _, action, *arguments = pickle.loads(record)
        action(*arguments)


def _handle_record(logger: str | None, handler_id: int, is_filtered: bool, fields: dict[str, Any]) -> None:
    record = logging.makeLogRecord({**fields, "levelname": logging.getLevelName(fields["levelno"])})
    verdict = is_filtered or logging.getLogger(record.name).filter(record)
    for handler in [logging.lastResort] if logger is None else logging.getLogger(logger).handlers:
        if verdict and handler is not None and (logger is None or id(handler) == handler_id):
            handler.handle(verdict if isinstance(verdict, logging.LogRecord) else record)


def _show_warning(text: str, lineage: list[_ClassName], filename: str, lineno: int) -> None:
    known, unvisited = {}, [Warning]
    while unvisited:
        cls = unvisited.pop()
        known[_name_of(cls)] = cls
        unvisited += cls.__subclasses__()
    category: Any = next(known[name] for name in lineage if name in known)
    # The class may be unknown here, or make its text from other arguments.
    if _name_of(category) != lineage[0] or category.__str__ is not Warning.__str__:
        category = type(lineage[0][1], (category,), {"__str__": Warning.__str__})
    warning = Warning.__new__(category)
    warning.args = (text,)
    warnings.showwarning(warning, category, filename, lineno)


class _CategoryByName(type):
    """The type of a filter's category that matches the classes of one name, and their subclasses."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _name_of(cls) in map(_name_of, other.__mro__)


def _category(name: _ClassName) -> type:
    if name[0] == "builtins":
        builtin: type = getattr(sys.modules["builtins"], name[1])
        return builtin
    return _CategoryByName(name[1], (Warning,), {"__module__": name[0]})


def _name_of(cls: type) -> _ClassName:
    return cls.__module__, cls.__name__


def _loggers() -> dict[str, logging.Logger]:
    named = list(logging.root.manager.loggerDict.items())
    return {"": logging.root, **{name: logger for name, logger in named if isinstance(logger, logging.Logger)}}


def _is_null(handler: logging.Handler) -> bool:
    return type(handler) is logging.NullHandler


def _writes_to_open_file(handler: Any) -> bool:
    """Tell whether a forked copy of this handler writes where the original does. A subclass may do anything."""
    if type(handler) not in (logging.StreamHandler, logging.FileHandler):
        return False
    try:
        return isinstance(handler.stream.fileno(), int)
    except Exception:  # Its stream is in memory, closed, or not yet open.
        return False


def _plain(value: object, depth: int = 0) -> object:
    """Return a field of a record in types that the caller can surely load. Any other object becomes its text."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if depth < 8 and isinstance(value, dict):
        return {_plain(key, 8): _plain(item, depth + 1) for key, item in value.items()}
    if depth < 8 and isinstance(value, list | tuple):
        items = [_plain(item, depth + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Real):  # Such as NumPy's, which a format like %(loss).2f needs as a number.
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value)
