"""The types of columns, and their Arrow form. Names, `repr` and metadata are those of Hugging Face `datasets`.

A column is *stored* in plain Arrow types (`arrow_type`). HF's extension types appear only in `Features.arrow_schema`.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from parmap.errors import SchemaError
from parmap.table.features.base import FeatureType, hf_features
from parmap.table.features.base import feature_to_dict as feature_to_dict
from parmap.table.features.base import portable_dict as portable_dict
from parmap.table.features.disguise import BorrowsFromHf
from parmap.table.features.dtypes import dtype_name
from parmap.table.features.types import FILE_LAYOUT as FILE_LAYOUT
from parmap.table.features.types import Array2D as Array2D
from parmap.table.features.types import Array3D as Array3D
from parmap.table.features.types import Array4D as Array4D
from parmap.table.features.types import Array5D as Array5D
from parmap.table.features.types import Audio as Audio
from parmap.table.features.types import ClassLabel as ClassLabel
from parmap.table.features.types import Feature as Feature
from parmap.table.features.types import Foreign as Foreign
from parmap.table.features.types import Image as Image
from parmap.table.features.types import Json as Json
from parmap.table.features.types import LargeList as LargeList
from parmap.table.features.types import List as List
from parmap.table.features.types import Sequence as Sequence
from parmap.table.features.types import Value as Value
from parmap.table.features.types import array_shape as array_shape
from parmap.table.features.types import as_feature as as_feature
from parmap.table.features.types import feature_from_dict as feature_from_dict
from parmap.table.features.types import is_file as is_file

_EXTENSION_NAME, _EXTENSION_DATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
_HF_EXTENSIONS = "datasets.features.features."


class Features(BorrowsFromHf, dict[str, Any]):
    """The feature of each column, in order.

    >>> Features({"text": Value("string"), "label": ClassLabel(names=["neg", "pos"])})
    {'text': Value('string'), 'label': ClassLabel(names=['neg', 'pos'])}
    """

    _type = "Features"

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.update(*args, **kwargs)

    def __setitem__(self, name: str, feature: Any) -> None:
        try:
            super().__setitem__(name, as_feature(feature))
        except SchemaError as error:
            raise SchemaError(f"Column {name!r}: {error}") from None

    def update(self, /, *args: Any, **kwargs: Any) -> None:
        """Add or replace columns, as a dict does: `features.update(label=Value("int8"))`."""
        for name, feature in dict(*args, **kwargs).items():
            self[name] = feature

    def __reduce__(self) -> tuple[Any, ...]:
        return Features, (dict(self),)

    def _as_hf(self) -> Any:
        return hf_features(self)

    @property
    def type(self) -> pa.StructType:
        """All columns as one Arrow struct type: `features.type.field("text").type == pa.string()`."""
        return pa.struct([_exchange_field(name, feature) for name, feature in self.items()])

    @property
    def arrow_schema(self) -> pa.Schema:
        """The Arrow schema, with the metadata that restores these features: `features.arrow_schema.names`."""
        schema = pa.schema(list(self.type), {"huggingface": json.dumps({"info": {"features": portable_dict(self)}})})
        if any(contains(feature, lambda inner: array_shape(inner) is not None) for feature in self.values()):
            # Reading turns the names of HF's array types into the types themselves, where HF has registered them.
            return pa.ipc.read_schema(schema.serialize())
        return schema

    @classmethod
    def from_arrow_schema(cls, pa_schema: pa.Schema) -> Features:
        """Read features from a schema. Its metadata counts for each column whose type agrees with it.

        >>> Features.from_arrow_schema(pa.schema({"n": pa.int8()}))
        {'n': Value('int8')}
        """
        metadata = json.loads((pa_schema.metadata or {}).get(b"huggingface", b"{}"))
        described = (metadata.get("info") or {}).get("features") or {}
        features = cls()
        for column in pa_schema:
            if column.name in features:
                raise SchemaError(f"There is more than one column named {column.name!r}. Rename one of them.")
            try:
                feature = _from_field(column)
                if column.name in described:
                    named = feature_from_dict(described[column.name])
                    feature = named if arrow_type(named) == arrow_type(feature) else feature
            except SchemaError as error:
                raise SchemaError(f"Column {column.name!r}: {error}") from None
            features[column.name] = feature
        return features

    @classmethod
    def from_dict(cls, dic: Mapping[str, Any]) -> Features:
        """Undo `to_dict`.

        >>> Features.from_dict({"n": {"dtype": "int8", "_type": "Value"}})
        {'n': Value('int8')}
        """
        return cls({name: feature_from_dict(described) for name, described in dic.items()})

    def to_dict(self) -> dict[str, Any]:
        """Describe the features in a form that JSON can hold.

        >>> Features(n=Value("int8")).to_dict()
        {'n': {'dtype': 'int8', '_type': 'Value'}}
        """
        return {name: feature_to_dict(feature) for name, feature in self.items()}

    def encode_example(self, example: Mapping[str, Any]) -> dict[str, Any]:
        """Return a row as it is stored: labels as numbers, `Json` as text, media as `{"bytes", "path"}`.

        >>> Features(label=ClassLabel(names=["neg", "pos"])).encode_example({"label": "pos"})
        {'label': 1}
        """
        batch = self.encode_batch({name: [value] for name, value in example.items()})
        return {name: batch[name][0] for name in self}

    def encode_batch(self, batch: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
        """Do `encode_example` for a list of values in each column: `features.encode_batch({"label": ["pos"]})`."""
        if set(batch) != set(self):
            raise SchemaError(f"The features name the columns {list(self)}, but the data has {list(batch)}.")
        return {name: self.encode_column(values, name) for name, values in batch.items()}

    def encode_column(self, column: Iterable[Any], column_name: str) -> list[Any]:
        """Do `encode_example` for one column: `features.encode_column(["pos", "neg"], "label")`."""
        return FeatureType._encode_values(column, self[column_name], column_name)

    def decode_example(self, example: Mapping[str, Any], token_per_repo_id: Any = None) -> dict[str, Any]:
        """Return a stored row as it is read, with `Json` parsed and media decoded.

        >>> Features(meta=Json()).decode_example({"meta": '{"a": 1}'})
        {'meta': {'a': 1}}
        """
        batch = self.decode_batch({name: [example[name]] for name in self if name in example}, token_per_repo_id)
        return {name: value for name, (value,) in batch.items()}

    def decode_batch(self, batch: Mapping[str, Iterable[Any]], token_per_repo_id: Any = None) -> dict[str, list[Any]]:
        """Do `decode_example` for a list of values in each column: `features.decode_batch({"meta": ["1"]})`."""
        return {name: self.decode_column(values, name, token_per_repo_id) for name, values in batch.items()}

    def decode_column(self, column: Iterable[Any], column_name: str, token_per_repo_id: Any = None) -> list[Any]:
        """Do `decode_example` for one column: `features.decode_column(["1", "[2]"], "meta")`."""
        if token_per_repo_id and contains(self[column_name], is_file):
            return list(self._as_hf().decode_column(column, column_name, token_per_repo_id))
        return FeatureType._decode_values(column, self[column_name])

    def copy(self) -> Features:
        """Return a deep copy, which is safe to change: `wider = ds.features.copy(); wider["n"] = Value("int64")`."""
        return copy.deepcopy(self)

    def flatten(self, max_depth: int = 16) -> Features:
        """Replace each struct by its fields.

        >>> Features(answer={"text": Value("string")}).flatten()
        {'answer.text': Value('string')}
        """
        flat = self
        for _ in range(1, max_depth):
            # As in HF, the fields of each level go after the columns that are flat already.
            opened = {name: fields for name, feature in flat.items() if (fields := fields_of(feature)) is not None}
            if not opened:
                break
            flat = Features({name: feature for name, feature in flat.items() if name not in opened})
            flat.update({f"{name}.{key}": inner for name, fields in opened.items() for key, inner in fields.items()})
        return flat.copy()


def as_features(features: Mapping[str, Any]) -> Features:
    """Accept our `Features`, HF's, or a plain dict of either's features. The result is a deep copy."""
    if not isinstance(features, Mapping):
        raise SchemaError(f"features must map each column's name to its feature, and is {features!r}.")
    return Features(features).copy()


def layout(feature: Feature) -> Value | List | LargeList | dict[str, Any]:
    """Return the plain feature that the top level of `feature` is stored as."""
    if isinstance(feature, Value | List | LargeList | dict):
        return feature
    if isinstance(feature, Foreign):
        return layout(feature._layout)
    if isinstance(feature, ClassLabel):
        return Value("int64")
    return Value("string") if isinstance(feature, Json) else FILE_LAYOUT


def arrow_type(feature: Feature) -> pa.DataType:
    """Return the plain Arrow type that a feature is stored as."""
    plain = layout(feature)
    if isinstance(plain, Value):
        return plain.pa_type
    if isinstance(plain, dict):
        return pa.struct([(name, arrow_type(inner)) for name, inner in plain.items()])
    item = arrow_type(plain.feature)
    return pa.large_list(item) if isinstance(plain, LargeList) else pa.list_(item, plain.length)


def storage_key(feature: Feature) -> Hashable:
    """Return what two features share if an array of one is, as it stands, an array of the other."""
    if isinstance(feature, Json) and feature.decode:
        return "json"
    plain = layout(feature)
    if isinstance(plain, Value):
        return plain.dtype
    if isinstance(plain, dict):
        return tuple((name, storage_key(inner)) for name, inner in plain.items())
    return "large" if isinstance(plain, LargeList) else plain.length, storage_key(plain.feature)


def contains(feature: Feature, test: Callable[[Feature], bool]) -> bool:
    """Tell whether a feature, or one inside it, passes a test."""
    if test(feature):
        return True
    if type(feature) is Value:
        return False
    if isinstance(feature, dict):
        return any(contains(inner, test) for inner in feature.values())
    return isinstance(feature, List | LargeList) and contains(feature.feature, test)


def feature_from_arrow(type_: pa.DataType) -> Feature:
    """Return the feature for an Arrow type. A dictionary counts as its values, a map as a list of key and value."""
    if isinstance(type_, pa.BaseExtensionType):
        if type_.extension_name == "arrow.json":
            return Json()
        if type_.extension_name.startswith(_HF_EXTENSIONS):
            return _from_extension(type_.extension_name, type_.__arrow_ext_serialize__())
        return feature_from_arrow(type_.storage_type)
    if pa.types.is_dictionary(type_) or pa.types.is_run_end_encoded(type_):
        return feature_from_arrow(type_.value_type)
    if pa.types.is_struct(type_):
        fields = {inner.name: _from_field(inner) for inner in type_}
        if len(fields) != type_.num_fields:
            raise SchemaError(f"The Arrow type {type_} has two fields of one name.")
        return fields
    if pa.types.is_map(type_):
        return List({inner.name: _from_field(inner) for inner in (type_.key_field, type_.item_field)})
    if pa.types.is_large_list(type_) or pa.types.is_large_list_view(type_):
        return LargeList(_from_field(type_.value_field))
    if pa.types.is_list(type_) or pa.types.is_list_view(type_) or pa.types.is_fixed_size_list(type_):
        return List(_from_field(type_.value_field), getattr(type_, "list_size", -1))
    return Value(dtype_name(type_))


def _from_field(field: pa.Field) -> Feature:
    # An extension type that this process has not registered arrives as its storage, with its name in the metadata.
    metadata = field.metadata or {}
    name = metadata.get(_EXTENSION_NAME, b"").decode()
    if name.startswith(_HF_EXTENSIONS):
        return _from_extension(name, metadata[_EXTENSION_DATA])
    return Json() if name == "arrow.json" else feature_from_arrow(field.type)


def _from_extension(name: str, data: bytes) -> Feature:
    shape, dtype = json.loads(data)
    feature_name = name.removeprefix(_HF_EXTENSIONS).removesuffix("ExtensionType")
    return feature_from_dict({"shape": shape, "dtype": dtype, "_type": feature_name})


def _exchange_field(name: str, feature: Feature) -> pa.Field:
    if isinstance(feature, Json):
        return pa.field(name, feature.pa_type)
    if isinstance(feature, dict):
        return pa.field(name, pa.struct([_exchange_field(key, inner) for key, inner in feature.items()]))
    if isinstance(feature, List):
        return pa.field(name, pa.list_(_exchange_field("item", feature.feature), feature.length))
    if isinstance(feature, LargeList):
        return pa.field(name, pa.large_list(_exchange_field("item", feature.feature)))
    metadata = None
    if isinstance(feature, Foreign) and (shape := array_shape(feature)) is not None:
        metadata = {
            _EXTENSION_NAME: f"{_HF_EXTENSIONS}{feature._type}ExtensionType",
            _EXTENSION_DATA: json.dumps([shape, feature.dtype]),
        }
    return pa.field(name, arrow_type(feature), metadata=metadata)


def fields_of(feature: Feature) -> dict[str, Any] | None:
    """Return the fields that `flatten` opens. A file that is decoded when read counts as one value."""
    if is_file(feature) and getattr(feature, "decode", True):
        return None
    plain = layout(feature)
    return plain if isinstance(plain, dict) else None
