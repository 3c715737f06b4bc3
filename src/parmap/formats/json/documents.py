"""The rows of a file that is one JSON value: an array, or an object in which `field` says where they are."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from parmap.errors import DataFileError
from parmap.formats.json.exact import JsonCursor, TextPosition

Record = tuple[Any, TextPosition]
"""A row as Python's parser gives it, and where it starts."""
Advise = Callable[[str], None]

KEY_COLUMN = "_key"
_TYPE_NAMES = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}
# With fewer, the object is as likely one ordinary row.
_LEAST_KEYED, _LEAST_LISTED = 3, 20


def records(cursor: JsonCursor, field: str | None, advise: Advise) -> Iterator[Record]:
    """`advise` gets a warning where `field` is probably not what the caller means."""
    if field is None:
        yield from _array(cursor)
    elif cursor.peek() == "[":
        raise cursor.error(f"the file is an array, so it has no field {field!r}. Leave out field=.")
    elif field == "*":
        yield from _by_key(cursor)
    elif field == ".":
        yield from _by_column(cursor, field, advise)
    else:
        yield from _under_field(cursor, field, advise)
    if cursor.peek():
        raise cursor.error(
            "more follows the file's first value. With field= a file is one object; without, it is one array, "
            'or an object on each line. To get lines as they are, call load_dataset("text", ...).'
        )


def field_advice(document: dict[str, Any]) -> str | None:
    """Say which `field` gives the rows that an object seems to hold, if it seems to be more than one row."""
    values = list(document.values())
    if _are_labelled_columns(values) or (len(values) > 1 and _are_listed_columns(values, _LEAST_LISTED)):
        return 'If its values are columns, pass field=".".'
    if _are_records(values):
        return f'To get a row for each of its {len(values):,} records, pass field="*".'
    for key, value in document.items():
        if type(value) is list and len(value) >= _LEAST_LISTED and all(type(item) is dict for item in value):
            return f"To get a row for each of the {len(value):,} records in {key!r}, pass field={_quoted(key)}."
        if type(value) is dict and _are_records(list(value.values())):
            return f"To get a row for each of the {len(value):,} records in {key!r}, pass field={_quoted(key + '.*')}."
    return None


def not_an_object(value: object, position: TextPosition) -> DataFileError:
    return position.place().error(
        f"a row must be an object, but this is {_TYPE_NAMES.get(type(value), 'a number')}. "
        'To get lines as they are, call load_dataset("text", ...).'
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _are_records(values: list[Any]) -> bool:
    if len(values) < _LEAST_KEYED or not all(type(value) is dict for value in values):
        return False
    return 2 * sum(not value.keys().isdisjoint(values[0]) for value in values) > len(values)


def _are_labelled_columns(values: list[Any]) -> bool:
    """pandas writes each column as an object keyed by the numbers of the rows."""
    if not values or not all(type(value) is dict and value.keys() == values[0].keys() for value in values):
        return False
    return len(values[0]) >= _LEAST_KEYED and all(map(str.isdigit, values[0]))


def _are_listed_columns(values: list[Any], least: int = 0) -> bool:
    return bool(values) and all(type(value) is list and len(value) == len(values[0]) >= least for value in values)


def _array(cursor: JsonCursor) -> Iterator[Record]:
    """Yield an array's items, which are all objects or all plain values."""
    of_objects = None
    for _ in cursor.items("[]"):
        position, value = cursor.position(), cursor.value()
        if of_objects is None:
            of_objects = type(value) is dict
        if type(value) is dict and not of_objects:
            raise position.place().error(
                "an object follows plain values in the array, so it is not clear what a row is."
            )
        if of_objects and type(value) is not dict:
            raise not_an_object(value, position)
        yield value, position


def _by_key(cursor: JsonCursor) -> Iterator[Record]:
    """Yield each value of an object as a row, with its key in a column of its own."""
    for key in cursor.members():
        position, value = cursor.position(), cursor.value()
        if type(value) is not dict:
            raise not_an_object(value, position)
        if value.get(KEY_COLUMN, key) != key:
            raise position.place().error(f"the record {key!r} has another value in {KEY_COLUMN!r}, where its key goes.")
        yield {KEY_COLUMN: key, **value}, position


def _under_field(cursor: JsonCursor, field: str, advise: Advise) -> Iterator[Record]:
    start, found = cursor.position().place(), False
    keys: list[str] = []
    for key in cursor.members():
        keys += [key] * (len(keys) < 20)
        is_keyed = field == f"{key}.*" and cursor.peek() == "{"
        if key == field or is_keyed:
            if found:
                raise cursor.error(f"the key {key!r} comes twice, so it is not clear which field= means.")
            found = True
            if cursor.peek() == "[":
                yield from _array(cursor)
            else:
                yield from _by_key(cursor) if is_keyed else _by_column(cursor, field, advise)
        elif cursor.peek() == "[":
            for _ in cursor.items("[]"):
                cursor.value()
        else:
            cursor.value()
    if not found:
        raise start.error(f'there is no field {field!r}. Pass one of {keys} as field=, or "*" if each is a row.')


def _by_column(cursor: JsonCursor, field: str, advise: Advise) -> Iterator[Record]:
    """Read an object of columns, each a list or, as pandas writes them, an object keyed by row."""
    position, columns = cursor.position(), cursor.value()
    values = list(columns.values()) if isinstance(columns, dict) else []
    rows: Iterable[dict[str, Any]]
    if _are_listed_columns(values):
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))
    elif values and all(isinstance(value, dict) for value in values):
        by_label: dict[str, dict[str, Any]] = {label: {} for label in chain.from_iterable(values)}
        if field != "." and _are_records(values) and len(values) > len(by_label) and not _are_labelled_columns(values):
            advise(
                f"{position.origin.file.name}: the {len(values):,} objects in {field!r} are read as columns. To get "
                f"a row for each, pass field={_quoted(field + '.*')}."
            )
        # The first row names all columns. Filling up the others could take far more room than the file.
        next(iter(by_label.values()), {}).update(dict.fromkeys(columns))
        for name, column in columns.items():
            for label, value in column.items():
                by_label[label][name] = value
        rows = by_label.values()
    else:
        raise position.place().error(f"field={field!r} holds neither a list of rows nor columns of one length.")
    return ((row, position) for row in rows)
