"""The classes that describe one column's type. Import them from `parmap.table.features`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeAlias, overload

import pyarrow as pa

from parmap.errors import SchemaError
from parmap.table.features.base import FeatureType, feature_to_dict, is_described
from parmap.table.features.dtypes import JsonText, parse_dtype

_FILE_STRUCT = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_PYTHON_TYPES = {"bool": bool, "int32": int, "int64": int, "float64": float, "string": str, "large_string": str}


def _named(name: str) -> Any:
    return field(default=name, init=False, repr=False)


@dataclass(eq=False, repr=False)
class Value(FeatureType):
    """A number, string, date or other single value, by the name of its Arrow type.

    >>> Value("int32")
    Value('int32')
    """

    dtype: str
    id: str | None = None
    _type: str = _named("Value")

    def __post_init__(self) -> None:
        self.dtype = {"double": "float64", "float": "float32"}.get(self.dtype, self.dtype)
        parse_dtype(self.dtype)

    @property
    def pa_type(self) -> pa.DataType:
        """The Arrow type: `Value("int32").pa_type == pa.int32()`."""
        return parse_dtype(self.dtype)

    def __call__(self) -> pa.DataType:
        return self.pa_type

    def encode_example(self, value: Any) -> Any:
        """Return a value as it is stored: `Value("string").encode_example(1) == "1"`."""
        # HF's functions call this for each value of a column.
        if type(value) is _PYTHON_TYPES.get(self.dtype):
            with suppress(OverflowError, ValueError):
                return pa.scalar(value, self.pa_type).as_py()
        return super().encode_example(value)

    def __repr__(self) -> str:
        return f"Value({self.dtype!r})"


class Sequence(FeatureType):
    """The older name of `List`. Around a dict it makes a dict of lists.

    >>> Sequence({"start": Value("int32")})
    {'start': List(Value('int32'))}
    """

    def __new__(cls, feature: Any = None, length: int = -1, id: str | None = None) -> Any:
        if cls is Sequence and isinstance(feature, dict) and not all(isinstance(f, List) for f in feature.values()):
            return {name: List(inner, length, id) for name, inner in feature.items()}
        return object.__new__(List if cls is Sequence else cls)


@dataclass(eq=False, repr=False)
class List(Sequence):
    """Lists of one feature, of any length unless `length` is given.

    >>> List(Value("float32"), length=3)
    List(Value('float32'), length=3)
    """

    feature: Any
    length: int = -1
    id: str | None = None
    _type: str = _named("List")

    def __post_init__(self) -> None:
        self.feature = as_feature(self.feature)

    def __repr__(self) -> str:
        return f"List({self.feature!r})" if self.length == -1 else f"List({self.feature!r}, length={self.length})"


@dataclass(eq=False, repr=False)
class LargeList(FeatureType):
    """A `List` with 64-bit offsets.

    >>> LargeList(Value("int8"))
    LargeList(Value('int8'))
    """

    feature: Any
    id: str | None = None
    _type: str = _named("LargeList")

    def __post_init__(self) -> None:
        self.feature = as_feature(self.feature)

    def __repr__(self) -> str:
        return f"LargeList({self.feature!r})"


@dataclass(eq=False, repr=False, init=False)
class ClassLabel(FeatureType):
    """Integer labels that have names. -1 stands for no label.

    >>> ClassLabel(names=["neg", "pos"]).num_classes
    2
    """

    names: list[str] = field(default_factory=list)
    id: str | None = None
    dtype: ClassVar[str] = "int64"
    pa_type: ClassVar[pa.DataType] = pa.int64()
    _type: str = _named("ClassLabel")

    def __init__(
        self,
        num_classes: int | None = None,
        names: Iterable[str] | None = None,
        names_file: str | Path | None = None,
        id: str | None = None,
    ) -> None:
        if names is not None and names_file is not None:
            raise ValueError("ClassLabel takes names or names_file, not both.")
        if isinstance(names, str | set | frozenset):
            raise TypeError(f"ClassLabel needs its names in order, as a list, and got a {type(names).__name__}.")
        if names_file is not None:
            names = filter(None, map(str.strip, Path(names_file).read_text(encoding="utf-8").split("\n")))
        if names is None:
            if num_classes is None:
                raise ValueError("ClassLabel needs one of num_classes, names and names_file.")
            names = map(str, range(num_classes))
        self.names = [name.item() if hasattr(name, "item") else name for name in names]
        self.id = id
        self._known: tuple[list[str], dict[str, int]] = ([], {})
        if num_classes is not None and num_classes != len(self.names):
            raise ValueError(f"ClassLabel got {len(self.names)} names, but num_classes={num_classes}.")
        if len(positions := self._positions()) != len(self.names):
            twice = next(name for index, name in enumerate(self.names) if positions[str(name)] != index)
            raise ValueError(f"ClassLabel got the name {twice!r} more than once.")

    @property
    def num_classes(self) -> int:
        """How many labels there are: `ClassLabel(names=["a", "b"]).num_classes == 2`."""
        return len(self.names)

    @overload
    def str2int(self, values: str) -> int: ...  # type: ignore[overload-overlap]
    @overload
    def str2int(self, values: Iterable[str]) -> list[int]: ...
    def str2int(self, values: str | Iterable[str]) -> int | list[int]:
        """Return the number of a name, or of each of several.

        >>> ClassLabel(names=["neg", "pos"]).str2int("pos")
        1
        """
        positions = self._positions()
        if isinstance(values, str):
            return self._number(values, positions)
        if not isinstance(values, Iterable):
            raise ValueError(f"str2int takes a name or several, and got {values!r}.")
        return [self._number(str(value), positions) for value in values]

    @overload
    def int2str(self, values: int) -> str: ...
    @overload
    def int2str(self, values: Iterable[int]) -> list[str]: ...
    def int2str(self, values: Any) -> str | list[str]:
        """Return the name of a number, or of each of several.

        >>> ClassLabel(names=["neg", "pos"]).int2str([1, 0])
        ['pos', 'neg']
        """
        if hasattr(values, "tolist"):
            values = values.tolist()
        if isinstance(values, Iterable) and not isinstance(values, str):
            return [self._name(value) for value in values]
        return self._name(values)

    def encode_example(self, value: Any) -> Any:
        """Return a label's number: `ClassLabel(names=["neg", "pos"]).encode_example("pos") == 1`."""
        # HF's functions call this for each value of a column.
        number = self._positions().get(value) if type(value) is str else value
        return number if type(number) is int and 0 <= number < len(self.names) else super().encode_example(value)

    def _name(self, value: Any) -> str:
        if not hasattr(value, "__index__") or not 0 <= value < len(self.names):
            raise ValueError(f"{value!r} is not a label: they run from 0 to {len(self.names) - 1}.")
        return str(self.names[operator.index(value)])

    def _positions(self) -> dict[str, int]:
        if self._known[0] != self.names:  # users assign to .names
            self._known = (list(self.names), {str(name): index for index, name in enumerate(self.names)})
        return self._known[1]

    def _number(self, name: str, positions: dict[str, int]) -> int:
        for spelling in (name, name.strip()):
            if spelling in positions:
                return positions[spelling]
        if name.strip().removeprefix("-").isdecimal() and -1 <= int(name) < len(self.names):
            return int(name)
        shown = ", ".join(map(repr, self.names[:10])) + (", ..." if len(self.names) > 10 else "")
        raise ValueError(f"{name!r} is not one of the labels ({shown}).")

    def __call__(self) -> pa.DataType:
        return self.pa_type

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ClassLabel):
            return (self.names, self.id) == (other.names, other.id)
        return super().__eq__(other)

    def __deepcopy__(self, memo: Any) -> Any:
        return ClassLabel(names=self.names, id=self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassLabel, (None, self.names, None, self.id)

    def __repr__(self) -> str:
        return f"ClassLabel(names={self.names!r})"


@dataclass(eq=False)
class Json(FeatureType):
    """Any value that JSON can hold, stored as its text. With `decode=False` the text is what is read.

    >>> Json()
    Json(decode=True)
    """

    decode: bool = True
    id: str | None = field(default=None, repr=False)
    pa_type: ClassVar[pa.DataType] = getattr(pa, "json_", JsonText)()
    _type: str = _named("Json")


@dataclass(eq=False)
class Audio(FeatureType):
    """Sound as a path, a URL or bytes, fetched when it is read. With `decode=False` it is read as `{"bytes", "path"}`.

    >>> ds.cast_column("audio", Audio(sampling_rate=16000))[0]["audio"]["array"]  # doctest: +SKIP
    """

    sampling_rate: int | None = None
    decode: bool = True
    num_channels: int | None = None
    stream_index: int | None = None
    id: str | None = field(default=None, repr=False)
    dtype: ClassVar[str] = "dict"
    _type: str = _named("Audio")
    pa_type: ClassVar[pa.DataType] = _FILE_STRUCT

    def __post_init__(self) -> None:
        for name in ("sampling_rate", "num_channels"):
            value = getattr(self, name)
            if value is not None:
                if not hasattr(value, "__index__") or value <= 0:
                    raise ValueError(f"Audio's {name} must be a positive integer or None, and is {value!r}.")
                setattr(self, name, operator.index(value))


@dataclass(eq=False)
class Image(FeatureType):
    """A picture as a path, a URL or bytes, read as a PIL image, or as `{"bytes", "path"}` with `decode=False`.

    >>> ds.cast_column("image", Image(mode="RGB"))[0]["image"].size  # doctest: +SKIP
    """

    mode: str | None = None
    decode: bool = True
    id: str | None = field(default=None, repr=False)
    dtype: ClassVar[str] = "PIL.Image.Image"
    _type: str = _named("Image")
    pa_type: ClassVar[pa.DataType] = _FILE_STRUCT


FILE_LAYOUT: dict[str, Any] = {"bytes": Value("binary"), "path": Value("string")}
_FOREIGN_FILES = ("Video", "Pdf", "Nifti", "Mesh", "BioSequence", "BioStructure")


class Foreign(FeatureType):
    """A feature that is carried as described, over plain storage, such as HF's `Video`."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self._description = {
            key: tuple(value) if key == "shape" else value for key, value in description.items() if value is not None
        }
        name = self._type
        layout: Any
        if name in _ARRAYS:
            layout = Value(description["dtype"])
            for _ in description["shape"]:
                layout = List(layout)
        elif name == "Translation":
            layout = {language: Value("string") for language in sorted(description["languages"])}
        elif name == "TranslationVariableLanguages":
            layout = {"language": List(Value("string")), "translation": List(Value("string"))}
        elif name in _FOREIGN_FILES:
            layout = FILE_LAYOUT
        else:
            raise SchemaError(
                f"parmap does not know the feature {name!r}. Open the data with Hugging Face datasets, "
                "and cast that column to a plain type or remove it."
            )
        self._layout: Feature = layout

    @property
    def _type(self) -> str:
        return str(self._description["_type"])

    @property
    def decode(self) -> bool:
        """Whether reading changes a stored value, as in `Array2D((2, 2), "int8").decode is False`."""
        return bool(self._description.get("decode", is_file(self)))

    @decode.setter
    def decode(self, value: bool) -> None:
        if is_file(self):
            self._description = {**self._description, "decode": value}

    @property
    def __dataclass_fields__(self) -> dict[str, Any]:
        # HF describes a feature by its fields.
        return _fields(*(name for name in self._description if name not in ("id", "_type")))

    @property
    def _shown_class(self) -> type:
        return self._hf_class() or type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_description":
            raise AttributeError(name)
        return self._description.get(name) if name in (*self._description, "id") else self._borrowed(name)

    def __eq__(self, other: object) -> bool:
        return self._description == other._description if isinstance(other, Foreign) else super().__eq__(other)

    def __repr__(self) -> str:
        settings = (f"{key}={value!r}" for key, value in self._description.items() if key not in ("_type", "id"))
        return f"{self._type}({', '.join(settings)})"


@cache
def _fields(*names: str) -> dict[str, Any]:
    settings: list[Any] = [*names, ("id", Any, None), ("_type", str, _named(""))]
    return {setting.name: setting for setting in dataclasses.fields(dataclasses.make_dataclass("Fields", settings))}


class _ArrayND(Foreign):
    __dataclass_fields__ = _fields("shape", "dtype")

    def __init__(self, shape: Iterable[int | None], dtype: str, id: str | None = None) -> None:
        name, shape = type(self).__name__, tuple(shape)
        if name != f"Array{len(shape)}D" or None in shape[1:]:
            raise ValueError(f"{name} needs {name[5]} sizes, of which only the first may be None, and got {shape}.")
        super().__init__({"shape": shape, "dtype": dtype, "id": id, "_type": name})


class Array2D(_ArrayND):
    """Arrays with two axes. The first size may be None, and then differs from row to row.

    >>> Array2D(shape=(None, 80), dtype="float32")
    Array2D(shape=(None, 80), dtype='float32')
    """


class Array3D(_ArrayND):
    """Like `Array2D`, with three axes: `Array3D((3, 224, 224), "uint8")`."""


class Array4D(_ArrayND):
    """Like `Array2D`, with four axes: `Array4D((16, 3, 224, 224), "uint8")`."""


class Array5D(_ArrayND):
    """Like `Array2D`, with five axes: `Array5D((2, 16, 3, 224, 224), "uint8")`."""


Feature: TypeAlias = Value | List | LargeList | ClassLabel | Json | Audio | Image | Foreign | dict[str, Any]
"""A dict of features is a struct."""

_OWN = {cls.__name__: cls for cls in (Value, List, LargeList, ClassLabel, Json, Audio, Image)}
_ARRAYS = {cls.__name__: cls for cls in (Array2D, Array3D, Array4D, Array5D)}


def is_file(feature: object) -> bool:
    """Tell whether a feature's values are files, stored as `{"bytes", "path"}`."""
    # Unlike `isinstance`, this does not ask for `__class__`. It runs for each column of each batch.
    is_own = issubclass(type(feature), (Audio, Image))
    return is_own or (type(feature) is Foreign and feature._type in _FOREIGN_FILES)


def array_shape(feature: object) -> tuple[int | None, ...] | None:
    """Return the shape of an `Array2D` or its kin, and None for other features."""
    return feature.shape if isinstance(feature, Foreign) and feature._type in _ARRAYS else None


def as_feature(feature: Any) -> Feature:
    """Accept one of our features, one of HF's, a dict of them, or the old `[feature]` for a list."""
    if isinstance(feature, FeatureType):
        return feature  # type: ignore[return-value]
    if isinstance(feature, Mapping):
        return {name: as_feature(inner) for name, inner in feature.items()}
    if isinstance(feature, list | tuple) and len(feature) == 1:
        return List(feature[0])
    if is_described(feature):
        return feature_from_dict(feature_to_dict(feature))
    hint = f" Did you mean Value({feature!r})?" if isinstance(feature, str) else ""
    if isinstance(feature, type):
        hint = f" Did you mean {feature.__name__}()?" if feature.__name__ in _OWN else ""
    raise SchemaError(f"{feature!r} is not a feature, such as Value('int64'), List(...) or a dict of features.{hint}")


def feature_from_dict(described: Any) -> Feature:
    """Undo `feature_to_dict`. Also reads what older versions of HF wrote."""
    if isinstance(described, list):
        return List(feature_from_dict(described[0]))
    if not isinstance(described, Mapping):
        raise SchemaError(f"{described!r} does not describe a feature.")
    if _describes_struct(described):
        return {key: feature_from_dict(inner) for key, inner in described.items()}
    name = described["_type"]
    cls: Any = List if name == "Sequence" else _OWN.get(name)
    if cls is None:
        foreign = object.__new__(_ARRAYS.get(name, Foreign))
        Foreign.__init__(foreign, described)
        return foreign
    settings = {key.name: described[key.name] for key in dataclasses.fields(cls) if key.init and key.name in described}
    if name == "Sequence" and _describes_struct(fields := settings["feature"]):
        return {key: feature_from_dict({**described, "feature": it, "_type": "List"}) for key, it in fields.items()}
    if "feature" in settings:
        settings["feature"] = feature_from_dict(settings["feature"])
    if cls is ClassLabel and settings.get("names") is None:
        settings["num_classes"] = described.get("num_classes")
    feature: Feature = cls(**settings)
    return feature


def _describes_struct(described: Any) -> bool:
    return isinstance(described, Mapping) and not isinstance(described.get("_type"), str)
