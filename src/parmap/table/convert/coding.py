"""Python values into the form that a feature stores, and back: the work behind `encode_example` and its kin."""

from collections.abc import Iterable
from typing import Any

from parmap.table.codecs.jsontext import parse_texts
from parmap.table.codecs.media import decode_media
from parmap.table.convert.encode import encode
from parmap.table.features import Feature, Json, LargeList, List, contains


def encode_values(values: Iterable[Any], feature: Feature, column: str) -> list[Any]:
    return list(encode(values, feature, column=column).to_pylist())


def decode_values(values: Iterable[Any], feature: Feature) -> list[Any]:
    return decode_media([_parsed(value, feature) for value in values], feature)


def _parsed(value: Any, feature: Feature) -> Any:
    if value is None or not contains(feature, lambda inner: isinstance(inner, Json) and inner.decode):
        return value
    if isinstance(feature, List | LargeList):
        return [_parsed(item, feature.feature) for item in value]
    if isinstance(feature, dict):
        return {name: _parsed(item, feature[name]) if name in feature else item for name, item in value.items()}
    return parse_texts([value])[0] if isinstance(value, str) else value
