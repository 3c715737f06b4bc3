"""What is known about the values of a column, chunk by chunk, and how that knowledge is merged.

Type stats hold facts and no decisions: which value types occur at each depth, their ranges, the keys of dicts. They
are merged by min, max and union, so the order and the size of chunks cannot matter. `unify` decides at the end.
"""

from __future__ import annotations

import json
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from parmap.table.features import Feature, feature_from_dict, feature_to_dict, storage_key

MAX_FIELDS = 4096
"""Dicts that differ in more keys than this are mappings, not records: each key would cost a slot in every row."""

JSON_TYPES = frozenset({"bool", "int", "float", "str", "list", "dict", "Json"})


class ValueStats(NamedTuple):
    """About the values of one value type at one depth.

    | value type                  | low, high           | precision          | types                |
    | int                         | the range           |                    | dtypes               |
    | float                       |                     | bits needed        | dtypes               |
    | str                         |                     | 1: lone surrogates |                      |
    | bytes, list                 | the range of length |                    |                      |
    | datetime, time, timedelta   | range, in seconds   | decimals needed    | dtypes               |
    | Decimal                     | see below           | decimals written   |                      |
    | Audio, Image, Video, ...    |                     |                    | features, as JSON    |

    For decimals `high` is the digits before the point, and `-low` those after it, less the zeros at the end.
    """

    row: int
    low: int = 0
    high: int = 0
    precision: int = 0
    types: frozenset[str] = frozenset()


class Node(NamedTuple):
    """About the values at one depth. Nulls leave no trace."""

    by_type: dict[str, ValueStats]
    item: Node | None = None
    fields: dict[str, Node] | None = None
    """None where there are dicts: they have too many keys."""
    ragged: bool = False
    """The keys of the dicts differ."""
    opaque: tuple[int, str] | None = None
    """The first row, and the value type, of a value here or deeper that Json cannot hold."""
    hint: tuple[int, str] | None = None
    """The depth and dtype of an empty NumPy array, which count only where no value is ever seen."""


EMPTY = Node({})


def leaf(value_type: str, stats: ValueStats) -> Node:
    """Return the node for values of one value type that have no parts."""
    return Node({value_type: stats}, opaque=None if value_type in JSON_TYPES else (stats.row, value_type))


def media_name(feature: Feature) -> str:
    """Spell a media feature for `ValueStats.types`."""
    return json.dumps(feature_to_dict(feature), sort_keys=True)


def list_node(stats: ValueStats, item: Node) -> Node:
    return Node({"list": stats}, item=item, opaque=item.opaque)


def dict_node(row: int, fields: dict[str, Node], *, ragged: bool = False) -> Node:
    opaque = min((node.opaque for node in fields.values() if node.opaque), default=None)
    too_many = ragged and len(fields) > MAX_FIELDS
    return Node({"dict": ValueStats(row)}, fields=None if too_many else fields, ragged=ragged, opaque=opaque)


def has_too_many_keys(node: Node) -> bool:
    """Tell whether dicts, with those inside them, differ in too many keys to be stored as structs."""
    late, waiting = 0, [node]
    while waiting:
        node = waiting.pop()
        waiting += [node.item] if node.item else []
        if dicts := node.by_type.get("dict"):
            if node.fields is None:
                return True
            waiting += node.fields.values()
            # Only keys that the first dict lacks count, so that a wide record with a few optional ones passes.
            for field in node.fields.values() if node.ragged else ():
                late += min((stats.row for stats in field.by_type.values()), default=0) > dicts.row
    return late > MAX_FIELDS


def merge_nodes(a: Node, b: Node) -> Node:
    """Return the node for the values of both."""
    if a is EMPTY or a is b:
        return b
    if b is EMPTY:
        return a
    value_types = dict(a.by_type)
    for value_type, y in b.by_type.items():
        x = value_types.get(value_type, y)
        value_types[value_type] = ValueStats(
            min(x.row, y.row), min(x.low, y.low), max(x.high, y.high), max(x.precision, y.precision), x.types | y.types
        )
    item = merge_nodes(a.item, b.item) if a.item and b.item else a.item or b.item
    ragged = a.ragged or b.ragged
    if "dict" not in a.by_type or "dict" not in b.by_type:
        fields = a.fields if "dict" in a.by_type else b.fields
    elif a.fields is None or b.fields is None:
        fields = None
    else:
        ragged = ragged or a.fields.keys() != b.fields.keys()
        fields = a.fields | b.fields if a.by_type["dict"].row <= b.by_type["dict"].row else b.fields | a.fields
        for name in a.fields.keys() & b.fields.keys():
            fields[name] = merge_nodes(a.fields[name], b.fields[name])
        if ragged and len(fields) > MAX_FIELDS:
            fields = None
    opaque = min(filter(None, (a.opaque, b.opaque)), default=None)
    return Node(value_types, item, fields, ragged, opaque, max(filter(None, (a.hint, b.hint)), default=None))


@dataclass(frozen=True)
class TypeStats:
    """What is known about some rows of a column."""

    node: Node = EMPTY
    forms: tuple[Feature, ...] = ()
    """How the rows are stored now: one feature for one chunk, and at most two, to show that they differ, for many."""
    declared: tuple[Feature, ...] = ()
    """The features that rows came with."""
    inferred: bool = False
    """Some rows came with no feature."""

    @cached_property
    def form_keys(self) -> tuple[Hashable, ...]:
        return tuple(map(storage_key, self.forms))

    def to_json(self) -> dict[str, Any]:
        """Return a form that `json.dumps` takes. The order of its keys is that of struct fields, so keep it."""
        return {
            "node": _node_to_json(self.node),
            "forms": list(map(feature_to_dict, self.forms)),
            "declared": list(map(feature_to_dict, self.declared)),
            "inferred": self.inferred,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> TypeStats:
        forms, declared = (tuple(map(feature_from_dict, data[name])) for name in ("forms", "declared"))
        return cls(_node_from_json(data["node"]), forms, declared, data["inferred"])


NO_STATS = TypeStats()
"""The stats of no rows at all."""


def merge_stats(a: TypeStats, b: TypeStats) -> TypeStats:
    """Return the stats of the rows of both. Associative and commutative."""
    if a is NO_STATS or a is b:
        return b
    if b is NO_STATS:
        return a
    forms, declared = a.forms, a.declared
    if a.form_keys != b.form_keys:
        by_key = dict(zip(a.form_keys + b.form_keys, a.forms + b.forms, strict=True))
        forms = tuple(by_key[key] for key in sorted(by_key, key=repr)[:2])
    if declared != b.declared:
        declared = tuple(sorted([*declared, *(new for new in b.declared if new not in declared)], key=repr))
    return TypeStats(merge_nodes(a.node, b.node), forms, declared, a.inferred or b.inferred)


def _node_to_json(node: Node) -> dict[str, Any]:
    # Bounds are text, since many JSON readers round large integers.
    value_types = {
        value_type: [int(stats.row), hex(stats.low), hex(stats.high), stats.precision, sorted(stats.types)]
        for value_type, stats in sorted(node.by_type.items())
    }
    rest = {
        "item": node.item and _node_to_json(node.item),
        "fields": None if node.fields is None else [[name, _node_to_json(f)] for name, f in node.fields.items()],
        "ragged": node.ragged or None,
        "opaque": node.opaque and [int(node.opaque[0]), node.opaque[1]],
        "hint": node.hint and list(node.hint),
    }
    return {"sorts": value_types, **{name: value for name, value in rest.items() if value is not None}}


def _node_from_json(data: dict[str, Any]) -> Node:
    return Node(
        {
            value_type: ValueStats(row, int(low, 16), int(high, 16), precision, frozenset(types))
            for value_type, (row, low, high, precision, types) in data["sorts"].items()
        },
        _node_from_json(data["item"]) if "item" in data else None,
        {name: _node_from_json(inner) for name, inner in data["fields"]} if "fields" in data else None,
        data.get("ragged", False),
        tuple(data["opaque"]) if "opaque" in data else None,
        tuple(data["hint"]) if "hint" in data else None,
    )
