"""What a map or filter computes, and what its workers are told of it."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

from parmap.execution.interface.job import check_call_keywords
from parmap.execution.interface.policy import CallPolicy
from parmap.table.features import Features
from parmap.table.formatting import Format
from parmap.table.storage.stores import Rows


def as_names(names: str | Sequence[str] | None) -> tuple[str, ...] | None:
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


@dataclass(frozen=True)
class Spec:
    """The keywords that affect the result."""

    function: Callable[..., Any]
    is_filter: bool = False
    with_indices: bool = False
    with_rank: bool = False
    input_columns: tuple[str, ...] | None = None
    batched: bool = False
    batch_size: int | None = 1000
    drop_last_batch: bool = False
    remove_columns: tuple[str, ...] = ()
    features: Features | None = None
    fn_kwargs: Mapping[str, Any] = field(default_factory=dict)
    setup: Callable[..., Any] | None = None
    seed: int | None = None
    try_original_type: bool = True
    on_mixed_types: str | None = "use_json"

    def __post_init__(self) -> None:
        check_call_keywords(self.function, self.setup, self.seed)
        if not isinstance(self.fn_kwargs, Mapping):
            raise TypeError(f"fn_kwargs must be a dict, not {type(self.fn_kwargs).__name__}.")
        if not isinstance(self.batch_size, Integral | None):
            raise TypeError(f"batch_size must be a whole number or None, not {self.batch_size!r}.")
        if self.on_mixed_types not in ("use_json", None):
            raise ValueError(f'on_mixed_types must be "use_json" or None, not {self.on_mixed_types!r}.')

    @property
    def operation(self) -> str:
        return "filter" if self.is_filter else "map"

    def roots(self, format: Format) -> dict[str, object]:
        """Return the user's own objects, by name."""
        roots: dict[str, object] = {"function": self.function, "fn_kwargs": self.fn_kwargs or None, "setup": self.setup}
        roots |= {"transform": format.transform, "format_kwargs": format.kwargs or None}
        return {name: root for name, root in roots.items() if root is not None}

    def check_columns(self, columns: Sequence[str]) -> None:
        for keyword in ("input_columns", "remove_columns"):
            if missing := [name for name in getattr(self, keyword) or () if name not in columns]:
                raise ValueError(f"{keyword} names {missing}, but the dataset's columns are {list(columns)}.")

    def previous(self, features: Features) -> Features:
        """The features that overwritten columns keep if their values fit."""
        return features if self.try_original_type or not self.batched else Features()

    def keywords(self) -> dict[str, object]:
        """All that affects the result but the user's own objects, as plain values."""
        others = {"function", "fn_kwargs", "setup"} | (set() if self.batched else {"batch_size", "drop_last_batch"})
        keywords = {item.name: getattr(self, item.name) for item in fields(self) if item.name not in others}
        features = None if self.features is None else self.features.to_dict()
        return keywords | {"features": features, "remove_columns": sorted(self.remove_columns)}


@dataclass(frozen=True)
class Batches:
    """The rows of each call. They depend on position alone; unbatched, each is one row."""

    size: int
    rows: int
    """How many rows are processed."""
    batched: bool
    picked: Rows | None = field(default=None, compare=False)
    """Which rows those are, in rising order, if not the first ones."""

    @classmethod
    def of(cls, spec: Spec, num_rows: int) -> "Batches":
        if not spec.batched:
            return cls(1, num_rows, batched=False)
        size = int(spec.batch_size) if spec.batch_size and spec.batch_size > 0 else max(1, num_rows)
        return cls(size, num_rows - num_rows % size if spec.drop_last_batch else num_rows, batched=True)

    def __len__(self) -> int:
        return -(-self.rows // self.size)

    def rows_of(self, start: int, stop: int) -> Rows:
        first, end = start * self.size, min(stop * self.size, self.rows)
        return range(first, end) if self.picked is None else self.picked[first:end]

    def describe(self, first_row: int) -> str:
        if not self.batched:
            return f"row {first_row:,}"
        unit = (first_row if self.picked is None else bisect_left(self.picked, first_row)) // self.size
        rows = self.rows_of(unit, unit + 1)
        some = "" if len(rows) == rows[-1] + 1 - first_row else f"{len(rows):,} of the "
        return f"the batch of {some}rows {first_row:,} to {rows[-1]:,}"


@dataclass(frozen=True)
class MapConfig:
    """All that a worker needs to know of a map or filter, but for the rows."""

    spec: Spec
    batches: Batches
    format: Format
    on_error: str
    timeout: float | None
    needs_exact_dicts: bool = False
    """The function may be able to tell a lazy dict subclass from a dict."""
    shortcuts: bool = True
    policy: CallPolicy = CallPolicy()  # noqa: RUF009
    is_incremental: bool = False
    """Later runs may take just some of a stored chunk's rows, so each chunk must hold rows of one shape."""
    may_draw: bool = False
    """A draw from a global generator is not taken for state, since the caller keeps track of those."""
