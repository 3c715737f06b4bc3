"""Lets our features and columns pass for those of Hugging Face `datasets`, where a program has imported it.

Libraries branch on `isinstance(feature, datasets.ClassLabel)`, and HF's functions keep the features that they are given
and call their methods. `type(feature)` stays ours.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any


class PassesForHf:
    """A base for a class that stands in for HF's class named `_type`."""

    _hf_module = "datasets.features"

    if TYPE_CHECKING:

        @property
        def _type(self) -> str: ...

        def _as_hf(self) -> Any:
            """Return the same thing in HF's class. A class that lacks none of HF's attributes needs no such method."""

    else:

        @property
        def __class__(self):
            theirs = self._hf_class()
            return type(self) if theirs is None else _mask(theirs, self._constructor())

        def __getattr__(self, name):
            return self._from_hf(name)

    def _constructor(self) -> Callable[..., Any]:
        return type(self)

    def _hf_class(self) -> type | None:
        return getattr(sys.modules.get(self._hf_module), self._type, None)

    def _from_hf(self, name: str) -> Any:
        """Return an attribute that only HF's class has, such as `cast_storage`."""
        if not name.startswith("__") and (theirs := self._hf_class()) and name in _names(theirs):
            return getattr(self._as_hf(), name)
        raise AttributeError(f"{self._type!r} object has no attribute {name!r}")


def blank(cls: type) -> Any:
    """Stand for `copyreg.__newobj__`, which pickle refuses for an object whose `__class__` is not its type."""
    return object.__new__(cls)


@cache
def _names(theirs: type) -> frozenset[str]:
    return frozenset(dir(theirs)) | ({"_column_requires_decoding"} if issubclass(theirs, dict) else set())


@cache
def _mask(theirs: type, ours: Callable[..., Any]) -> type:
    """Return a subclass of HF's class that makes ours, since `dataclasses.replace` calls `feature.__class__(...)`."""
    return type(theirs.__name__, (theirs,), {"__new__": lambda _, /, *values, **named: ours(*values, **named)})
