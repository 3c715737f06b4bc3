"""The stats of some rows of a stored chunk: the same that a scan of just those rows would have found.

The stored values tell nearly all. What they hide are the dtypes that the values came in, such as `np.float32`, and the
features of media. So a chunk can be divided only if it has one of those at each place.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import pyarrow as pa

from parmap.table.arrow.arrays import chunks_of
from parmap.table.arrow.location import Location
from parmap.table.convert.decode import MIXED_NUMBERS, to_python
from parmap.table.convert.scan import ValueScanner
from parmap.table.convert.survey import survey
from parmap.table.convert.type_stats import (
    EMPTY,
    JSON_TYPES,
    Node,
    TypeStats,
    ValueStats,
    leaf,
    merge_nodes,
)
from parmap.table.features import Feature, Json, Value, contains

_Path: TypeAlias = tuple[str | None, ...]
"""The keys that lead to a place inside a value. None stands for the items of a list."""
Hidden: TypeAlias = frozenset[tuple[_Path, str, str]]
"""Each place, value type and dtype that is not Python's own."""

_PYTHONS = frozenset({"int64", "float64"})


def hidden_types(stats: TypeStats) -> Hidden | None:
    """Return what the stored values do not show, or None if that differs between the rows."""
    if not stats.inferred:
        return frozenset() if len(stats.declared) == 1 else None
    found = set()
    for path, node in _places(stats.node):
        # A struct has filled in the keys that Json could not leave out, and decimals have got one scale.
        is_filled = "dict" in node.by_type and (node.fields is None or (node.ragged and node.opaque))
        if stats.declared or is_filled or node.hint or "Decimal" in node.by_type:
            return None
        for value_type, values in node.by_type.items():
            if len(values.types) > 1:
                return None
            found |= {(path, value_type, dtype) for dtype in values.types - _PYTHONS}
    return frozenset(found)


def stats_of_part(whole: TypeStats, hidden: Hidden, arrays: Iterable[tuple[Any, Location]]) -> TypeStats:
    """Return the stats of some rows, given those of a chunk that holds them, or of another that is stored alike."""
    if not whole.inferred and not whole.node.by_type:
        return whole
    node, form = EMPTY, whole.forms[0]
    needs_values = whole.inferred and contains(form, _needs_values)
    for array, location in arrays:
        whole_array = chunks[0] if len(chunks := chunks_of(array)) == 1 else pa.concat_arrays(chunks)
        if needs_values:
            node = merge_nodes(node, ValueScanner().scan(to_python(whole_array, form), location, None).node)
        else:
            node = merge_nodes(node, survey(whole_array, form, location))
        # One text tells all that there is to know of a column of them, which spares reading the rest.
        if node.by_type and form in (Value("string"), Value("large_string")):
            break
    return TypeStats(_with_hidden(node, hidden, ()), whole.forms, whole.declared, whole.inferred)


def moved_to(node: Node, row: int) -> Node:
    """Return stats that name this row as the first of each kind of value."""
    return node._replace(
        by_type={value_type: values._replace(row=row) for value_type, values in node.by_type.items()},
        item=node.item and moved_to(node.item, row),
        fields=node.fields and {name: moved_to(inner, row) for name, inner in node.fields.items()},
        opaque=node.opaque and (row, node.opaque[1]),
    )


def is_ragged(node: Node) -> bool:
    return any(inner.ragged for _, inner in _places(node))


def in_order_of_rows(node: Node, values: Iterable[tuple[int, Any]]) -> Node:
    """Order the keys of dicts by the row that first has each. The values come with their rows, in any order."""
    firsts: dict[_Path, tuple[int, int]] = {}
    for row, value in values:
        for number, path in enumerate(_keys(value, ())):
            firsts[path] = min(firsts.get(path, (row, number)), (row, number))

    def ordered(node: Node, path: _Path) -> Node:
        names = sorted(node.fields or (), key=lambda name: firsts.get((*path, name), (0, 0)))
        return node._replace(
            item=node.item and ordered(node.item, (*path, None)),
            fields=node.fields and {name: ordered(node.fields[name], (*path, name)) for name in names},
        )

    return ordered(node, ())


def _keys(value: Any, path: _Path) -> Iterator[_Path]:
    if type(value) is dict:
        for name, inner in value.items():
            yield (*path, name)
            yield from _keys(inner, (*path, name))
    elif type(value) is list:
        for item in value:
            yield from _keys(item, (*path, None))


def _places(node: Node, path: _Path = ()) -> Iterator[tuple[_Path, Node]]:
    yield path, node
    if node.item is not None:
        yield from _places(node.item, (*path, None))
    for name, inner in (node.fields or {}).items():
        yield from _places(inner, (*path, name))


def _needs_values(form: Feature) -> bool:
    """Tell whether a survey of the Arrow form would find less than a scan of the values."""
    return isinstance(form, Json) or form == MIXED_NUMBERS or (isinstance(form, Value) and "binary" in form.dtype)


def _with_hidden(node: Node, hidden: Hidden, path: _Path) -> Node:
    if not hidden or not node.by_type:
        return node
    dtypes = {value_type: frozenset([dtype]) for place, value_type, dtype in hidden if place == path}
    # Media are stored as dicts, and share a place with nothing else.
    if "dict" in node.by_type and (media := dtypes.keys() - JSON_TYPES):
        return leaf(min(media), ValueStats(node.by_type["dict"].row, types=dtypes[min(media)]))
    item = node.item and _with_hidden(node.item, hidden, (*path, None))
    fields = node.fields and {name: _with_hidden(inner, hidden, (*path, name)) for name, inner in node.fields.items()}
    parts = [*filter(None, [item]), *(fields or {}).values()]
    return node._replace(
        by_type={name: values._replace(types=dtypes.get(name, values.types)) for name, values in node.by_type.items()},
        item=item,
        fields=fields,
        opaque=min((part.opaque for part in parts if part.opaque), default=node.opaque),
    )
