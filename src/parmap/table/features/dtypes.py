"""The names that `Value` gives to flat Arrow types. They are those of Hugging Face `datasets`."""

import re
from functools import cache

import pyarrow as pa

from parmap.errors import SchemaError

_PLAIN = {
    name: pa.type_for_alias(name)
    for name in (
        *("null", "bool", "float16", "float32", "float64", "date32", "date64"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("binary", "large_binary", "binary_view", "string", "large_string", "string_view"),
    )
}
_NAMES = {type_: name for name, type_ in _PLAIN.items()}
_ALIASES = {"bool_": "bool", "utf8": "string", "large_utf8": "large_string"}
_WITH_PARAMETERS = {
    r"timestamp\[(s|ms|us|ns)(?:,\s*tz=(.+))?\]": pa.timestamp,
    r"duration\[(s|ms|us|ns)\]": pa.duration,
    r"time32\[(s|ms)\]": pa.time32,
    r"time64\[(us|ns)\]": pa.time64,
    r"decimal128\((\d+),\s*(-?\d+)\)": lambda precision, scale: pa.decimal128(int(precision), int(scale)),
    r"decimal256\((\d+),\s*(-?\d+)\)": lambda precision, scale: pa.decimal256(int(precision), int(scale)),
    r"fixed_size_binary\[(\d+)\]": lambda width: pa.binary(int(width)),
}


class JsonText(pa.ExtensionType):  # type: ignore[misc]
    """Stands for `pa.json_()`, which pyarrow 18 lacks. Files get the same bytes."""

    def __init__(self) -> None:
        super().__init__(pa.string(), "arrow.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, serialized: bytes) -> "JsonText":
        return cls()


@cache
def parse_dtype(dtype: str) -> pa.DataType:
    """Return the Arrow type that a name stands for."""
    if not isinstance(dtype, str):
        raise SchemaError(f"Value takes the name of a type, such as 'int64' or 'string', and got {dtype!r}.")
    if (type_ := _PLAIN.get(_ALIASES.get(dtype, dtype))) is not None:
        return type_
    for pattern, make in _WITH_PARAMETERS.items():
        if match := re.fullmatch(pattern, dtype):
            return make(*match.groups())
    raise SchemaError(
        f"{dtype!r} is not a type that Value knows. Use one of {', '.join(_PLAIN)}, or a form such as "
        "timestamp[us], timestamp[us, tz=UTC], duration[ms], time32[s], time64[us], decimal128(10, 2) "
        "or fixed_size_binary[16]."
    )


def dtype_name(type_: pa.DataType) -> str:
    """Return the name of a flat Arrow type."""
    if type_ in _NAMES:
        return _NAMES[type_]
    if pa.types.is_decimal(type_) and type_.bit_width < 128:
        return f"decimal128({type_.precision}, {type_.scale})"
    name = str(type_)
    if not any(re.fullmatch(pattern, name) for pattern in _WITH_PARAMETERS):
        raise SchemaError(f"No feature holds the Arrow type {type_}. Cast the column to another type first.")
    return name
