"""What a function or a reader made of a run of input rows."""

from dataclasses import dataclass, field
from typing import Any

from parmap.table.convert.type_stats import TypeStats
from parmap.table.convert.unify import TypedArray
from parmap.table.features import Feature
from parmap.table.storage.stores import Positions


@dataclass(slots=True)
class Output:
    """New values only. An input column that is in neither `columns` nor `dropped` keeps its values."""

    start: int
    stop: int
    count: int
    """The number of output rows."""
    columns: dict[str, TypedArray] = field(default_factory=dict)
    dropped: frozenset[str] = frozenset()
    rows: Positions | None = None
    """The input rows that are left, where some were filtered out or skipped."""
    returned: bool = True
    """False where the function gave nothing to store."""


def declared_array(array: Any, feature: Feature) -> TypedArray:
    """Wrap values whose column's feature is fixed, so that nothing more needs to be known about them."""
    return TypedArray(array, TypeStats(forms=(feature,), declared=(feature,)))
