"""Which feature holds which values: pure functions of their type stats."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from parmap.errors import SchemaError
from parmap.table.arrow.location import name_location
from parmap.table.convert import leaves
from parmap.table.convert.type_stats import EMPTY, MAX_FIELDS, Node, ValueStats, has_too_many_keys, media_name
from parmap.table.convert.value_types import type_of_feature
from parmap.table.features import array_shape, feature_from_dict, is_file, layout
from parmap.table.features.dtypes import dtype_name
from parmap.table.features.types import ClassLabel, Feature, Json, LargeList, List, Value

_EXACT_INTS = {16: 2**11, 32: 2**24, 64: 2**53}
_TOKEN_WIDTHS = {
    "input_ids": "int32",
    "attention_mask": "int8",
    "token_type_ids": "int8",
    "special_tokens_mask": "int8",
}


def fits(node: Node, feature: Feature) -> bool:
    """Tell whether a feature holds all the values exactly."""
    value_types = node.by_type
    if not value_types:
        return True
    if isinstance(feature, Value):
        return _fits_value(node, feature)
    if isinstance(feature, Json):
        return feature.decode and node.opaque is None
    if len(value_types) > 1:
        return False
    if isinstance(feature, ClassLabel):
        return _fits_value(node, Value("int64")) and value_types["int"].high < len(feature.names)
    if is_file(feature) and not isinstance(feature, dict):
        return feature._type in value_types and value_types[feature._type].types == {media_name(feature)}
    if not _has_shape(node, array_shape(feature) or ()):
        return False
    plain = layout(feature)
    if isinstance(plain, dict):
        if node.fields is None or node.ragged or node.fields.keys() != plain.keys():
            return False
        return all(fits(inner, plain[name]) for name, inner in node.fields.items())
    if node.item is None or isinstance(plain, Value):
        return False
    if isinstance(plain, List) and plain.length >= 0 and not _has_shape(node, (plain.length,)):
        return False
    return fits(node.item, plain.feature)


def can_undo(form: Feature, feature: Feature) -> bool:
    """Tell whether values stored as `form` would be the same, types and key order too, once stored as `feature`."""
    if isinstance(form, Json) or isinstance(feature, Json):
        return isinstance(feature, Json)
    have, want = layout(form), layout(feature)
    if isinstance(have, Value):
        return have.dtype == "null" or (isinstance(want, Value) and type_of_feature(have) == type_of_feature(want))
    if isinstance(have, dict):
        return isinstance(want, dict) and list(have) == list(want) and all(map(can_undo, have.values(), want.values()))
    return isinstance(want, List | LargeList) and can_undo(have.feature, want.feature)


def _has_shape(node: Node, shape: Sequence[int | None]) -> bool:
    for size in shape:
        stats = node.by_type.get("list")
        if stats and size is not None and not stats.low == stats.high == size:
            return False
        node = node.item or EMPTY
    return True


def _fits_value(node: Node, feature: Value) -> bool:
    value_type, type_ = type_of_feature(feature), feature.pa_type
    if value_type == "float":
        ints, floats = node.by_type.get("int"), node.by_type.get("float")
        if not node.by_type.keys() <= {"int", "float"} or (floats and floats.precision > type_.bit_width):
            return False
        return ints is None or max(-ints.low, ints.high) <= _EXACT_INTS[type_.bit_width]
    stats = node.by_type.get(value_type)
    if stats is None or len(node.by_type) > 1:
        return False
    if value_type == "int":
        return leaves.holds_ints(feature.dtype, stats.low, stats.high)
    if value_type == "bytes":
        return not pa.types.is_fixed_size_binary(type_) or stats.low == stats.high == type_.byte_width
    if value_type == "Decimal":
        return bool(-stats.low <= type_.scale and stats.high <= type_.precision - type_.scale)
    if value_type in ("bool", "str", "date"):
        return not stats.precision
    if value_type == "datetime with a time zone" and leaves.finest_temporal(stats.types).tz != type_.tz:
        return False
    return stats.precision <= leaves.DECIMALS[type_.unit] and _in_range(stats, type_)


def _in_range(stats: ValueStats, type_: pa.DataType) -> bool:
    per_second = 10 ** leaves.DECIMALS[type_.unit]
    return leaves.holds_ints("int64", stats.low * per_second, (stats.high + 1) * per_second - 1)


def merges_as_float(node: Node) -> bool:
    """Tell whether the values are ints beside floats, and a float holds each of the ints exactly."""
    return node.by_type.keys() == {"int", "float"} and _fits_value(node, Value("float64"))


def token_feature(column: str, node: Node) -> Feature | None:
    """Return the narrow feature that HF gives to a tokenizer's column of 64-bit ints, if the values fit it."""
    dtype = _TOKEN_WIDTHS.get(column)
    if dtype is None:
        return None
    feature: Feature = Value(dtype)
    inner = node
    for _ in range(2):
        if inner.item is not None:
            feature, inner = List(feature), inner.item
    ints = inner.by_type.get("int")
    if ints is None or leaves.int_type(ints.low, ints.high, ints.types) != "int64":
        return None
    return feature if fits(node, feature) else None


def no_common_type(node: Node, column: str, path: str) -> SchemaError:
    """Return the error for values that need Json and that Json cannot hold."""
    assert node.opaque is not None
    row, value_type = node.opaque
    where = name_location(column, path)
    if len(node.by_type) > 1:
        return SchemaError(
            f"{where} {_mixture(node)}. No feature holds them all: Json cannot hold the {value_type} in row {row:,}. "
            "Convert them to one type."
        )
    advice = "Give all dicts the same keys, or pass on_mixed_types=None to read missing keys as None"
    if has_too_many_keys(node):
        advice = 'They have too many keys for a struct, so store each as a list of {"key": ..., "value": ...}'
    return SchemaError(
        f"{where} holds dicts whose keys differ, which are stored as Json, but Json cannot hold the {value_type} in "
        f"row {row:,}. {advice}."
    )


def _mixture(node: Node) -> str:
    firsts = sorted((stats.row, value_type) for value_type, stats in node.by_type.items())
    text = "mixes " + " and ".join(f"{value_type} (row {row:,})" for row, value_type in firsts)
    return text + (", with ints too large for a float" if node.by_type.keys() == {"int", "float"} else "")


@dataclass
class FeatureChooser:
    """Finds the feature for a column's values, and notes what the user should be warned of."""

    column: str
    use_json: bool
    warnings: list[str] = field(default_factory=list)

    def choose(self, node: Node, declared: Sequence[Feature], path: str = "") -> Feature:
        """`declared` are the features that some of the values came with. The widest that holds all of them is kept."""
        declared = [feature for feature in declared if not (isinstance(feature, Value) and feature.dtype == "null")]
        labels = [feature for feature in declared if isinstance(feature, ClassLabel)]
        if any(other != labels[0] for other in labels):
            raise SchemaError(
                f"{name_location(self.column, path)} has class labels with different names in different parts, so one "
                "number would mean two things. Give all parts the same ClassLabel, or cast them to Value('int64')."
            )
        fitting = [feature for feature in declared if fits(node, feature)]
        if fitting and all(feature == declared[0] for feature in declared):
            return fitting[0]
        value_types = node.by_type
        if "Json" in value_types or (len(value_types) > 1 and not merges_as_float(node)):
            return self._json(node, path, None if "Json" in value_types else _mixture(node))
        plain = list(map(layout, declared))
        if node.item is not None:
            items = [feature.feature for feature in plain if isinstance(feature, List | LargeList)]
            item = self.choose(node.item, items, f"{path}[*]")
            return LargeList(item) if any(isinstance(feature, LargeList) for feature in plain) else List(item)
        if "dict" in value_types:
            return self._struct(node, [feature for feature in plain if isinstance(feature, dict)], path)
        if fitting:
            return max(fitting, key=_width)
        return self._flat(node, path) if value_types else _from_hint(node)

    def _struct(self, node: Node, declared: list[dict[str, Feature]], path: str) -> Feature:
        if self.use_json and (node.ragged or not node.fields):
            return self._json(node, path, None)
        if node.fields is None or (node.ragged and has_too_many_keys(node)):
            if node.opaque:
                raise no_common_type(node, self.column, path)
            raise SchemaError(
                f"{name_location(self.column, path)} holds dicts with over {MAX_FIELDS:,} different keys, too many "
                'for a struct. Pass on_mixed_types="use_json" to store them as Json.'
            )
        return {
            name: self.choose(inner, [fields[name] for fields in declared if name in fields], f"{path}[{name!r}]")
            for name, inner in node.fields.items()
        }

    def _flat(self, node: Node, path: str) -> Feature:
        if "float" in node.by_type:
            feature = Value(max(node.by_type["float"].types))
            return feature if fits(node, feature) else Value("float64")
        ((value_type, stats),) = node.by_type.items()
        if value_type == "int":
            dtype = leaves.int_type(stats.low, stats.high, stats.types)
            problem = f"holds ints that no 64-bit type covers (they start in row {stats.row:,})"
            return Value(dtype) if dtype else self._json(node, path, problem)
        if value_type == "str" and stats.precision:
            return self._json(node, path, "holds text with a lone surrogate, which UTF-8 cannot encode")
        if dtype := {"bool": "bool", "str": "string", "bytes": "binary", "date": "date32"}.get(value_type):
            return Value(dtype)
        if value_type == "Decimal":
            type_ = leaves.decimal_type(stats)
        elif value_type.startswith(("datetime", "time")):
            type_ = leaves.finest_temporal(stats.types)
            type_ = type_ if _in_range(stats, type_) else None
        else:
            return self._media(stats, path)
        if type_ is None:
            raise SchemaError(
                f"{name_location(self.column, path)}: no one type has both the range and the precision of its "
                f"{value_type} values, which start in row {stats.row:,}. Round them, or store them as text."
            )
        return Value(dtype_name(type_))

    def _media(self, stats: ValueStats, path: str) -> Feature:
        # A stored file may rely on a setting to be read as it was, so the feature with the most settings wins.
        feature = feature_from_dict(json.loads(max(sorted(stats.types), key=len)))
        if len(stats.types) > 1:
            self.warnings.append(
                f"{name_location(self.column, path)} is read as {feature!r}, which converts some of its values. "
                "Pass features= to choose other settings."
            )
        return feature

    def _json(self, node: Node, path: str, problem: str | None) -> Json:
        if node.opaque:
            raise no_common_type(node, self.column, path)
        if problem is not None:
            where = name_location(self.column, path)
            if not self.use_json:
                raise SchemaError(
                    f'{where} {problem}. Convert the values, or pass on_mixed_types="use_json" to store them as Json.'
                )
            self.warnings.append(f"{where} {problem}, so it is stored as Json. Each value reads back as it was.")
        return Json()


def _width(feature: Feature) -> tuple[int, bool, str]:
    if not isinstance(feature, Value):
        return 0, False, repr(feature)
    fixed = pa.types.is_primitive(feature.pa_type) or pa.types.is_decimal(feature.pa_type)
    return feature.pa_type.bit_width if fixed else 1, feature.dtype.startswith(("large", "float")), feature.dtype


def _from_hint(node: Node) -> Feature:
    depth, dtype = node.hint or (0, "null")
    feature: Feature = Value(dtype)
    for _ in range(depth):
        feature = List(feature)
    return feature
