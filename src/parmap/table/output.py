"""What a function or a reader made of a run of input rows."""

from dataclasses import dataclass, field
from typing import Any

from parmap.table.convert.join import Piece, TypeStats
from parmap.table.features import Feature
from parmap.table.storage.stores import Positions


@dataclass(slots=True)
class Output:
    """New values only. An input column that is in neither `pieces` nor `dropped` keeps its values."""

    start: int
    stop: int
    count: int
    """The number of output rows."""
    pieces: dict[str, Piece] = field(default_factory=dict)
    dropped: frozenset[str] = frozenset()
    rows: Positions | None = None
    """The input rows that are left, where some were filtered out or skipped."""
    returned: bool = True
    """False where the function gave nothing to store."""


def declared_piece(array: Any, feature: Feature) -> Piece:
    """Wrap values whose column's feature is fixed, so that nothing more needs to be known about them."""
    return Piece(array, TypeStats(forms=(feature,), declared=(feature,)))
