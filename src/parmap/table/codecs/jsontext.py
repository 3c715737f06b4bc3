"""The text of `Json` values. Integers of any size, NaN, infinities and lone surrogates come back as they went in."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.errors import SchemaError
from parmap.table.arrow.arrays import split_nulls, text_array
from parmap.table.arrow.location import Location
from parmap.table.codecs.plain import plain_value


def _simpler(value: Any) -> Any:
    simpler = plain_value(value)
    if isinstance(simpler, np.ndarray | np.generic) and simpler.dtype.kind in "biuf":
        return simpler.tolist()
    if simpler is value:
        raise TypeError(f"Json cannot hold a value of type {type(value).__name__}")
    return simpler


_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_simpler, check_circular=False).encode
_dumps_escaped = json.JSONEncoder(separators=(",", ":"), default=_simpler).encode


def json_array(values: Sequence[Any], location: Location, *, texts_pass: bool = False) -> pa.Array:
    """Store values as JSON text. With `texts_pass`, a string that is JSON already is taken as that text, as in HF."""
    dense, valid = split_nulls(values)
    dumps = _passing(_dumps) if texts_pass else _dumps
    try:
        return text_array(list(map(dumps, dense)), valid)
    except (TypeError, ValueError):
        location = location.present(valid)
        return text_array([_carefully(value, dumps, location, index) for index, value in enumerate(dense)], valid)


def json_text(text: str) -> str:
    return _carefully(text, _dumps, Location("", int), 0)


def parse_texts(texts: list[str | None]) -> list[Any]:
    """Parse JSON texts, in one call of the parser."""
    try:
        values = json.loads(f"[{','.join(['null' if text is None else text for text in texts])}]")
        if len(values) == len(texts):
            return values  # type: ignore[no-any-return]
    except ValueError:
        pass
    bad = next(text for text in texts if text is not None and not _is_json(text))
    raise SchemaError(f"A Json column holds text that is not JSON: {bad[:80]!r}. Json(decode=False) reads it as text.")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _passing(dumps: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: value if isinstance(value, str) and _is_json(value) else dumps(value)


def _carefully(value: Any, dumps: Callable[[Any], str], location: Location, index: int) -> str:
    try:
        text = dumps(value)
        text.encode()
    except UnicodeEncodeError:
        escaped = _dumps_escaped(value)
        # Two escaped surrogates in a row would be read as the one character that they spell.
        if _dumps(json.loads(escaped)) == _dumps(value):
            return escaped
        raise location.error(index, "the text holds a UTF-16 surrogate pair, which cannot be stored as it is") from None
    except (TypeError, ValueError) as error:
        raise location.error(index, str(error)) from None
    return text
