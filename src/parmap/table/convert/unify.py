"""From the kinds of a column's chunks to its feature, and from each chunk to that feature's storage."""

import copy
from typing import NamedTuple

import pyarrow as pa

from parmap.alerts import warn
from parmap.table.arrow.location import Location
from parmap.table.convert.casting import Caster
from parmap.table.convert.rules import FeatureChooser, fits, token_feature
from parmap.table.convert.type_stats import TypeStats
from parmap.table.features import Feature, arrow_type, storage_key


class TypedArray(NamedTuple):
    """One chunk of one column. The array means what its own stats says, so the two stay together."""

    array: pa.Array | pa.ChunkedArray
    stats: TypeStats


def resolve(
    stats: TypeStats,
    *,
    column: str,
    previous: Feature | None = None,
    on_mixed_types: str | None = "use_json",
    token_widths: bool = True,
) -> Feature:
    """Choose the feature for all rows of a column. Warns of mixed kinds, or raises `SchemaError`.

    `previous` is the feature of the column that is overwritten. `token_widths` gives a tokenizer's columns HF's
    narrow types, which HF does for Python values but not for files.
    """
    if on_mixed_types not in ("use_json", None):
        raise ValueError(f'on_mixed_types must be "use_json" or None, and is {on_mixed_types!r}.')
    if not stats.inferred and len(stats.declared) == 1 and (previous is None or previous == stats.declared[0]):
        return copy.deepcopy(stats.declared[0])
    # Rows that kept their value count as the Python values that they would have been in a chunk with changed rows.
    declared = [feature for feature in stats.declared if feature != previous]
    if previous is not None:
        if keeps_feature(stats, previous):
            return copy.deepcopy(previous)
    elif token_widths and not declared and (narrow := token_feature(column, stats.node)) is not None:
        return narrow
    chooser = FeatureChooser(column, use_json=on_mixed_types is not None)
    feature = chooser.choose(stats.node, declared)
    for message in chooser.warnings:
        warn(message)
    return copy.deepcopy(feature)


def keeps_feature(stats: TypeStats, previous: Feature) -> bool:
    """Tell whether an overwritten column keeps its feature, whatever the rows that were left alone hold."""
    # Rows that come as Arrow bring a type of their own, which is the function's choice.
    types = (arrow_type(previous), pa.null())
    return all(arrow_type(feature) in types for feature in stats.declared) and fits(stats.node, previous)


def conforms(stats: TypeStats, feature: Feature) -> bool:
    """Tell whether the pieces of this stats are already in the storage form of a feature."""
    return stats.form_keys == (storage_key(feature),)


def conform(piece: TypedArray, feature: Feature) -> pa.Array | pa.ChunkedArray:
    """Store a piece as the feature that `resolve` chose for its column."""
    if conforms(piece.stats, feature):
        return piece.array
    if len(piece.stats.forms) > 1:
        raise ValueError("conform needs the piece's own stats, not a join of kinds that are stored differently")
    form = piece.stats.forms[0] if piece.stats.forms else feature
    return Caster(exact=True).cast_column(piece.array, form, feature, Location("", int))
