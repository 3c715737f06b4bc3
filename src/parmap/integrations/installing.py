"""Puts parmap behind the `map` and `filter` of Hugging Face's own classes.

This module imports neither `datasets` nor NumPy, so a script under `parmap run` can still set the environment variables
that those read as they are imported.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from parmap.execution import Report
from parmap.execution.guards.imports import ImportWatch

_import_watch = ImportWatch()
_replaced: list[tuple[type, str, object]] = []
# Beside the datasets, since a report among their attributes would make their pickles need parmap.
_reports: "weakref.WeakKeyDictionary[Any, Report]" = weakref.WeakKeyDictionary()
_for_each_split: ContextVar[Mapping[str, Any] | None] = ContextVar("for_each_split", default=None)


class _ReportOf:
    """Unlike a property, it gives way to an attribute that the program sets."""

    def __get__(self, dataset: Any, owner: type) -> Report | None:
        return None if dataset is None else _reports.get(dataset)


def install() -> None:
    """Make `map` and `filter` of `datasets.Dataset` and `datasets.DatasetDict` run on parmap, wherever they are called.

    They take parmap's keywords too, and return HF's own classes, with a `report`. `datasets` may be imported before or
    after. A call that parmap cannot do exactly goes to HF's method, with a log line.

    >>> parmap.install()
    >>> datasets.Dataset.from_dict({"n": [1, 2]}).map(lambda row: {"m": -row["n"]}, backend="serial").report.backend
    'serial'
    >>> parmap.uninstall()
    """
    if "datasets" in sys.modules:
        _patch()
    else:
        _import_watch.after("datasets", _patch)


def uninstall() -> None:
    """Undo `install()`. The datasets that were made meanwhile stay valid.

    >>> parmap.uninstall()
    """
    _import_watch.cancel()
    while _replaced:
        owner, name, before = _replaced.pop()
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _patch() -> None:
    # Many projects have a module of their own by this name.
    if _replaced or "datasets.dataset_dict" not in sys.modules:
        return
    datasets = sys.modules["datasets"]
    changes: list[tuple[type, str, object]] = [(datasets.Dataset, "report", _ReportOf())]
    for name in ("map", "filter"):
        changes.append((datasets.Dataset, name, _for_dataset(getattr(datasets.Dataset, name), name)))
        changes.append((datasets.DatasetDict, name, _for_splits(getattr(datasets.DatasetDict, name), name)))
    for owner, name, value in changes:
        _replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, value)


def _take_ours(keywords: dict[str, Any], name: str) -> dict[str, Any]:
    """Take out the keywords that parmap's method of this name has beyond HF's."""
    from parmap.dataset.dataset import Dataset

    parameters = inspect.signature(getattr(Dataset, name)).parameters.values()
    return {it.name: keywords.pop(it.name) for it in parameters if it.kind is it.KEYWORD_ONLY and it.name in keywords}


def _for_dataset(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        from parmap.integrations.hf_calls import HfCall

        caller = sys._getframe(1).f_globals.get("__name__")
        # HF builds cast, filter and more on map, and counts on the details of its own.
        if caller == "datasets.arrow_dataset" or not _replaced:
            return original(self, *arguments, **keywords)
        ours = {**(_for_each_split.get() or {}), **_take_ours(keywords, name)}
        given = dict(list(signature.bind(self, *arguments, **keywords).arguments.items())[1:])
        token = _for_each_split.set(None)
        try:
            result, _reports[result] = HfCall(original, name, self, given, ours).run()
        finally:
            _for_each_split.reset(token)
        return result

    return method


def _for_splits(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    """HF's method calls that of each split, but would refuse our keywords. They go around it."""

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # A split that is parmap's would never see them, so then HF does refuse them.
        is_patched = all(issubclass(type(split), sys.modules["datasets"].Dataset) for split in self.values())
        token = _for_each_split.set(_take_ours(keywords, name) if is_patched else None)
        try:
            return original(self, *arguments, **keywords)
        finally:
            _for_each_split.reset(token)

    return method
