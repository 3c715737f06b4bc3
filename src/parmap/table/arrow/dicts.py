"""From columns of Python values to rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, cast

_Maker = Callable[..., Iterator[dict[str, Any]]]


def each_row(columns: Mapping[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """Yield a new dict for each position in columns of equal length. Without a column there are no rows."""
    return _maker(len(columns))(*columns, *columns.values()) if columns else iter(())


@lru_cache(maxsize=64)
def _maker(width: int) -> _Maker:
    # A dict display builds a row three times as fast as dict(zip(...)). Only numbers go into this source.
    keys, columns, values = (", ".join(f"{letter}{i}" for i in range(width)) for letter in "kcv")
    items = ", ".join(f"k{i}: v{i}" for i in range(width))
    return cast(_Maker, eval(f"lambda {keys}, {columns}: ({{{items}}} for {values}, in zip({columns}))"))
