"""Lets our four classes pass `isinstance(x, datasets.Dataset)` and its like, where `datasets` is imported.

Other libraries decide by that test. For an object that fails it, TRL's trainers raise, Trainer ignores the length
column, and accelerate's `split_between_processes` silently gives every rank all rows. `isinstance` asks `__class__`
when the true type does not match, so that is the one thing that lies: `type(x)` and all methods stay ours.
"""

import sys
from abc import ABCMeta
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex

from parmap.hf import handover
from parmap.hf.names import HOMES

# `ds.description` is short for `ds.info.description`.
IN_INFO = {
    *("builder_name", "citation", "config_name", "dataset_size", "description", "download_checksums"),
    *("download_size", "homepage", "license", "size_in_bytes", "supervised_keys", "version"),
}


def hf_class(name: str) -> type | None:
    """Return HF's class of this name, or None where the program has not imported it."""
    return getattr(sys.modules.get(f"datasets.{HOMES[name]}"), name, None)


def is_hf(value: object, name: str) -> bool:
    """Tell whether `value` really is an instance of HF's class of this name, and not one of ours in disguise."""
    theirs = hf_class(name)
    return theirs is not None and issubclass(type(value), theirs)


class _DisguisedType(ABCMeta):
    if not TYPE_CHECKING:

        def __getattr__(cls, name):
            return handover.attribute(cls, name)


class Disguised(metaclass=_DisguisedType):
    """A base for a class that stands in for HF's class named `_hf_name`.

    It hands the attributes that it lacks to HF, and pickles and copies as the true class. What it pickles is
    `__getstate__()`, and the items of a dict.
    """

    _hf_name: ClassVar[str] = "Dataset"

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            return hf_class(self._hf_name) or type(self)

        def __getattr__(self, name):
            if any(name in vars(cls) for cls in type(self).__mro__):
                # A property raised AttributeError, which Python has dropped. Let it say what was really missing.
                return object.__getattribute__(self, name)
            if name in IN_INFO and not isinstance(self, dict):
                return getattr(self.info, name)
            return handover.attribute(self, name)

    def _as_hf(self) -> Any:
        """Return the object of HF's on which a handed-over method runs."""
        return self.to_hf()  # type: ignore[attr-defined]

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *vars(self)})

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The default takes the class from `__class__`, and would rebuild our state inside one of HF's objects.
        items = iter(self.items()) if isinstance(self, dict) else None
        return _blank, (type(self),), self.__getstate__(), None, items


def _blank(cls: Any) -> Any:
    return cls.__new__(cls)
