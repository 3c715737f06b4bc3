"""Lets our features and columns pass for those of Hugging Face `datasets`, where a program has imported it.

Libraries branch on `isinstance(feature, datasets.ClassLabel)`, and HF's functions keep the features that they are given
and call their methods. `type(feature)` stays ours.
"""

import sys
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any


def _find_shown_class(value: Any) -> type:
    ours = type(value)
    if ours._hf_module not in sys.modules or (theirs := value._hf_class()) is None:
        return ours
    # `dataclasses.replace` calls `feature.__class__(...)`, so this subclass of HF's class makes ours.
    mask = type(theirs.__name__, (theirs,), {"__new__": lambda _, /, *values, **named: ours(*values, **named)})
    ours._shown_class = mask
    return mask


class PassesForHf:
    """A base for a class that stands in for HF's class named `_type`."""

    _hf_module = "datasets.features"

    if TYPE_CHECKING:

        @property
        def _type(self) -> str: ...

    else:
        # Each `isinstance` that fails reads this, many times for a batch. Once HF is found, it runs no Python code.
        __class__ = property(attrgetter("_shown_class"))

        def __init_subclass__(cls, **keywords):
            super().__init_subclass__(**keywords)
            cls._shown_class = vars(cls).get("_shown_class", property(_find_shown_class))

    def _hf_class(self) -> type | None:
        return getattr(sys.modules.get(self._hf_module), self._type, None)


class BorrowsFromHf(PassesForHf):
    """It also has the attributes that only HF's class has, such as `cast_storage`."""

    def _as_hf(self) -> Any:
        """Return the same thing as an object of HF's class."""
        raise NotImplementedError

    def _borrowed(self, name: str) -> Any:
        if not name.startswith("__") and (theirs := self._hf_class()) and name in _names(theirs):
            return getattr(self._as_hf(), name)
        raise AttributeError(f"{self._type!r} object has no attribute {name!r}")

    if not TYPE_CHECKING:
        __getattr__ = _borrowed


def blank(cls: type) -> Any:
    """Stand for `copyreg.__newobj__`, which pickle refuses for an object whose `__class__` is not its type."""
    return object.__new__(cls)


@cache
def _names(theirs: type) -> frozenset[str]:
    return frozenset(dir(theirs)) | ({"_column_requires_decoding"} if issubclass(theirs, dict) else set())
