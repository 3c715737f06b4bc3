"""`cast`, `cast_column` and `features=`: values become what a `Dataset` with those features would give back."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import xxhash

from parmap.errors import SchemaError
from parmap.stream.core.media import Encoded
from parmap.stream.core.operation import RowOperation
from parmap.stream.core.plan import Step, last_known_features
from parmap.stream.core.rows import Row, Rows, Stored, from_columns
from parmap.table.codecs.media import has_media
from parmap.table.convert.casting import cast_array
from parmap.table.convert.decode import holds_json, quote_kept, to_python
from parmap.table.convert.encode import encode
from parmap.table.features import ClassLabel, Feature, Features, Json, List, Value, arrow_type, contains

_PLAIN_TYPES = {"string": str, "large_string": str, "binary": bytes, "bool": bool, "float64": float}


@dataclass(frozen=True, eq=False)
class Cast(RowOperation):
    targets: Features
    is_whole: bool
    """The targets are the stream's features, and one that a row lacks is None."""
    keeps_others: bool = True
    """Other columns pass as they are. If not, they are an error."""
    sources: Mapping[str, Feature] | None = None
    """The features so far of the columns whose Python values do not show them. See `cast_of`."""
    are_sources_sure: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_checks"}

    def describe(self) -> str:
        digest = xxhash.xxh3_64_hexdigest(json.dumps(self.targets.to_dict(), sort_keys=True).encode())
        return f"cast({digest[:8]})" if self.is_whole else f"cast_column({', '.join(self.targets)}, {digest[:8]})"

    def features(self, before: Features | None) -> Features | None:
        if before is not None:
            self._check(before)
        return self.targets if self.is_whole else before and Features({**before, **self.targets})

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        return before | self.targets

    def has_media(self, before: bool) -> bool:
        return any(map(has_media, self.targets.values())) or (before and self.keeps_others)

    def _check(self, names: Any) -> None:
        if not self.keeps_others and (extra := [name for name in names if name not in self.targets]):
            raise SchemaError(
                f"The stream has the columns {extra}, but the features name only {list(self.targets)}. "
                "Add them to the features, or remove them first."
            )
        if not self.is_whole and (missing := [name for name in self.targets if name not in names]):
            raise SchemaError(f"cast_column names {missing}, but the stream's columns are {list(names)}.")

    @cached_property
    def _checks(self) -> dict[str, Callable[[Any], bool]]:
        return {name: _already_is(feature) for name, feature in self.targets.items()}

    def on_row(self, row: Row, position: int) -> Row:
        if row.keys() != self.targets.keys():
            self._check(row)
        result = row.copy() if self.keeps_others else {}
        for name, is_ready in self._checks.items():
            value = row.get(name)
            result[name] = value if is_ready(value) else self._cast([value], name, range(position, position + 1))[0]
        return result

    def on_run(self, rows: Rows, positions: range) -> Rows | None:
        try:
            if isinstance(rows, Stored):
                return self._cast_stored(rows, positions)
            for names in {tuple(row) for row in rows}:
                self._check(names)
            columns = {name: self._cast([row.get(name) for row in rows], name, positions) for name in self.targets}
        except SchemaError:
            return None
        cast = from_columns(columns)
        return [row | cells for row, cells in zip(rows, cast, strict=True)] if self.keeps_others else cast

    def _cast_stored(self, rows: Stored, positions: range) -> Stored:
        self._check(rows.features)
        features = Features({**rows.features, **self.targets}) if self.keeps_others else self.targets
        columns = {}
        for name, feature in features.items():
            if name not in rows.features:
                columns[name] = pa.nulls(len(rows), arrow_type(feature))
            elif feature == rows.features[name]:
                columns[name] = rows.table.column(name)
            else:
                array, source = rows.table.column(name), rows.features[name]
                columns[name] = cast_array(array, source, feature, column=name, row_of=positions.__getitem__)
        return Stored(pa.Table.from_arrays(list(columns.values()), list(columns)), features)

    def _cast(self, values: list[Any], name: str, positions: range) -> list[Any]:
        feature, source = self.targets[name], (self.sources or {}).get(name)
        values = [value.stored if type(value) is Encoded else value for value in values]
        first = source if source is not None and self.are_sources_sure else feature
        if source is not None and holds_json(source):
            values = [quote_kept(value, value, source, first) for value in values]
        array = encode(values, first, column=name, row_of=positions.__getitem__)
        values = to_python(cast_array(array, first, feature, column=name, row_of=positions.__getitem__), feature)
        return [Encoded(value, feature) for value in values] if has_media(feature) else values


def cast_of(plan: Step, targets: Features, *, is_whole: bool) -> Cast:
    """Return a cast that gives the same values whether the plan's rows come as Arrow or as Python values."""
    known = plan.features(peek=False)
    before = json_columns(plan, targets) if known is None else known
    sources = {name: before[name] for name in targets if name in before and contains(before[name], _is_hidden)}
    return Cast(targets, is_whole, not is_whole, deepcopy(sources), known is not None)


def json_columns(plan: Step, targets: Features) -> dict[str, Feature]:
    """Return the columns that held Json where their features were last known, if the targets have any Json."""
    known = last_known_features(plan) if holds_json(targets) else {}
    return {name: feature for name, feature in known.items() if holds_json(feature)}


def _is_hidden(feature: Feature) -> bool:
    """Tell whether a Python value does not show this feature, which decides what a cast makes of it."""
    if isinstance(feature, Value):
        return feature.dtype in ("float16", "float32") or pa.types.is_temporal(feature.pa_type)
    return isinstance(feature, Json)


def _already_is(feature: Feature) -> Callable[[Any], bool]:
    """Return a quick test that passes only values which a cast would leave as they are."""
    if isinstance(feature, Value) and feature.dtype in _PLAIN_TYPES:
        plain = _PLAIN_TYPES[feature.dtype]
        return lambda value: type(value) is plain
    if (whole := _whole_numbers(feature)) is not None:
        return lambda value: type(value) is int and value in whole
    if isinstance(feature, List) and feature.length < 0:
        if (items := _whole_numbers(feature.feature)) is not None:
            return lambda v: type(v) is list and set(map(type, v)) == {int} and min(v) in items and max(v) in items
        is_ready = _already_is(feature.feature)
        return lambda value: type(value) is list and all(map(is_ready, value))
    return lambda value: False


def _whole_numbers(feature: Feature) -> range | None:
    if isinstance(feature, ClassLabel):
        return range(feature.num_classes)
    if not isinstance(feature, Value) or not pa.types.is_integer(kind := arrow_type(feature)):
        return None
    low = -(1 << kind.bit_width - 1) if pa.types.is_signed_integer(kind) else 0
    return range(low, low + (1 << kind.bit_width))
