"""What a column's strings may stand for.

A chunk shows which *forms* its cells have. Forms add up over chunks and files, and their sum decides the column's
type. So the type does not depend on the order of the rows, or on how they were cut.
"""

import re
from enum import Enum, IntFlag, auto
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from parmap.formats.csv.options import CsvOptions
from parmap.table.arrow.arrays import arrow_to_numpy, numpy_to_arrow, present_values, text_array, validity

_NA_SPELLINGS = "#N/A|#N/A N/A|#NA|-1.#IND|-1.#QNAN|-NaN|-nan|1.#IND|1.#QNAN|<NA>|N/A|NA|NULL|NaN|None|n/a|nan|null"
NA_WORDS = tuple(_NA_SPELLINGS.split("|"))
_WHOLE = r"(?:0|[1-9]\d*)"
_EXPONENT = r"(?:[eE][+-]?\d+)"
_SPACES = r" \x{a0}\x{202f}"
_LEADING_GROUP = r"[+-]?[1-9]\d{0,2}"


class Form(IntFlag):
    EMPTY = auto()
    NA_WORD = auto()
    """Missing among numbers, and itself among words."""
    BOOL = auto()
    INT = auto()
    NEGATIVE = auto()
    PAST_FLOAT = auto()
    """An integer that a float may round."""
    PAST_INT64 = auto()
    FLOAT = auto()
    """A float with no mark to doubt: 1e5, inf, or one spelled as `decimal` and `thousands` say."""
    POINT = auto()
    POINT_OR_GROUP = auto()
    """1.234"""
    COMMA = auto()
    COMMA_OR_GROUP = auto()
    """1,234"""
    GROUPED = auto()
    """1,234.5 or 1.234.567"""
    TEXT = auto()


class ColumnType(Enum):
    EMPTY = auto()
    TEXT = auto()
    BOOL = auto()
    INT = auto()
    LARGE_INT = auto()
    UINT = auto()
    FLOAT = auto()
    COMMA_FLOAT = auto()


NO_FORM = Form(0)
_ARROW_TYPES = {ColumnType.INT: pa.int64(), ColumnType.LARGE_INT: pa.int64(), ColumnType.UINT: pa.uint64()}


def lengths(column: pa.Array) -> Any:
    return np.diff(_offsets(column))


def _offsets(column: pa.Array) -> Any:
    return np.frombuffer(column.buffers()[1], np.int32, len(column) + 1, 4 * column.offset)


def with_nulls(column: pa.Array, missing: Any) -> pa.Array:
    if not missing.any():
        return column
    valid = validity(column)
    bitmap = pa.py_buffer(np.packbits(~missing if valid is None else valid & ~missing, bitorder="little"))
    return pa.Array.from_buffers(pa.string(), len(column), [bitmap, *column.buffers()[1:]])


def _among(column: pa.Array, words: tuple[str, ...]) -> Any:
    if not words:
        return np.zeros(len(column), np.bool_)
    return arrow_to_numpy(pc.is_in(column, text_array(words)))


@cache
def _patterns(decimal: str | None, thousands: str | None) -> dict[Form, str]:
    """The first pattern that a cell matches gives its form. A code with leading zeros matches none."""
    grouped = (
        rf"|{_LEADING_GROUP}(?:\x{{{ord(thousands):x}}}\d{{2,3}})*\x{{{ord(thousands):x}}}\d{{3}}" if thousands else ""
    )
    whole, mark = rf"(?:[+-]?{_WHOLE}{grouped})", rf"\x{{{ord(decimal or '.'):x}}}"
    fraction = rf"(?:{whole}{mark}\d*|[+-]?{mark}\d+){_EXPONENT}?"
    unmarked = rf"{whole}{_EXPONENT}|[+-]?(?i:inf|infinity)"
    # A long number after a plus sign is a telephone's.
    patterns = {Form.TEXT: r"\+\d{7,}", Form.INT: whole}
    if decimal or thousands:
        return patterns | {Form.FLOAT: f"{fraction}|{unmarked}"}
    return patterns | {
        Form.POINT_OR_GROUP: rf"{_LEADING_GROUP}\.\d{{3}}",
        Form.POINT: fraction,
        Form.FLOAT: unmarked,
        Form.COMMA_OR_GROUP: rf"{_LEADING_GROUP},\d{{3}}",
        Form.COMMA: rf"(?:[+-]?{_WHOLE}|{_LEADING_GROUP}(?:[.{_SPACES}]\d{{3}})+),\d+{_EXPONENT}?",
        Form.GROUPED: rf"{_LEADING_GROUP}(?:[,.'{_SPACES}]\d{{3}})+(?:[.,]\d+)?",
    }


class TextColumn:
    """One chunk of one column."""

    def __init__(self, cells: pa.Array, name: str, options: CsvOptions, keeps_empty: bool = False) -> None:
        self._options = options
        by_default = options.na_filter and options.keep_default_na
        self._na_words = NA_WORDS if by_default else ()
        given = tuple(word for key, words in options.na_values if key in (None, name) for word in words)
        self._given = given if options.na_filter else ()
        missing = _among(cells, self._given)
        self.text = with_nulls(cells, missing | (lengths(cells) == 0) if by_default and not keeps_empty else missing)
        self._numbers: pa.Array | None = None

    def forms(self) -> Form:
        forms = Form.EMPTY if self.text.null_count else NO_FORM
        if self.text.null_count == len(self.text):
            return forms
        if plain := self._plain_numbers():
            return forms | plain
        # A few cells show most text columns for what they are.
        if Form.TEXT in self._forms_of(self.text.slice(0, 8)):
            return Form.TEXT
        return forms | self._forms_of(self.text)

    def first_with(self, form: Form) -> int:
        """Find a cell of a form that the chunk has."""
        start, stop = 0, len(self.text)
        while stop - start > 1:
            middle = (start + stop) // 2
            found = form & self._forms_of(self.text.slice(start, middle - start))
            start, stop = (start, middle) if found else (middle, stop)
        return start

    def convert(self, type: ColumnType) -> pa.Array:
        """Give the cells a type that their forms allow."""
        if type is ColumnType.TEXT:
            return self.text
        if type is ColumnType.EMPTY:
            return pa.nulls(len(self.text), pa.float64())
        if type is ColumnType.BOOL:
            return self.booleans()
        target = _ARROW_TYPES.get(type, pa.float64())
        if self._numbers is not None and type is not ColumnType.COMMA_FLOAT:
            return self._numbers.cast(target)
        return self.spelled_plainly(type is ColumnType.COMMA_FLOAT).cast(target)

    def trimmed(self) -> pa.Array:
        """The cells as any type but text sees them."""
        return self._trim(self.text)

    def spelled_plainly(self, comma: bool = False) -> pa.Array:
        """The cells as Arrow's casts to numbers need them."""
        return self._respell(self.trimmed(), comma)

    def booleans(self) -> pa.Array:
        cells = self.trimmed()
        true = _among(cells, self._options.true_values) | _among(pc.ascii_lower(cells), ("true",))
        return numpy_to_arrow(true, validity(cells))

    def _trim(self, cells: pa.Array) -> pa.Array:
        valid = validity(cells)
        cells = pc.utf8_trim_whitespace(cells)
        missing = _among(cells, self._na_words + self._given + ("",) * bool(self._na_words))
        return with_nulls(cells, missing if valid is None else missing | ~valid)

    def _respell(self, cells: pa.Array, comma: bool) -> pa.Array:
        thousands, decimal = self._options.thousands, "," if comma else self._options.decimal
        if comma:
            cells = pc.replace_substring_regex(cells, f"[.{_SPACES}]", "")
        elif thousands:
            cells = pc.replace_substring(cells, thousands, "")
        if decimal and decimal != ".":
            cells = pc.replace_substring(cells, decimal, ".")
        return pc.ascii_ltrim(cells, "+")

    def _plain_numbers(self) -> Form:
        """Convert at once a chunk of numbers as programs write them. Its bytes show that faster than patterns."""
        options, offsets = self._options, _offsets(self.text)
        if options.true_values or options.false_values or options.thousands or options.decimal not in (None, "."):
            return NO_FORM
        data = self.text.buffers()[2][offsets[0] : offsets[-1]]
        if data[:64].to_pybytes().translate(None, b"0123456789-.e"):
            return NO_FORM
        marks = data.to_pybytes().translate(None, b"0123456789-")
        if marks.translate(None, b".e"):
            return NO_FORM
        try:
            numbers = self.text.cast(pa.float64() if marks else pa.int64())
        except pa.ArrowInvalid:
            return NO_FORM
        valid = validity(self.text)
        starts, ends = (offsets[:-1], offsets[1:]) if valid is None else (offsets[:-1][valid], offsets[1:][valid])
        array = np.frombuffer(self.text.buffers()[2], np.uint8)
        starts = starts + (array[starts] == ord("-"))
        zeros = starts[(array[starts] == ord("0")) & (ends - starts > 1)]
        values = present_values(numbers)
        least, most = values.min().item(), values.max().item()
        if (array[zeros + 1] - np.uint8(ord("0")) < 10).any() or max(-least, most) >= 2**53:
            return NO_FORM
        if marks:
            sample = self.text.slice(0, 16).to_pylist()
            if not any(cell and re.fullmatch(r"-?(0\.\d*|\d*\.(\d{0,2}|\d{4,}))", cell) for cell in sample):
                return NO_FORM
        self._numbers = numbers
        return (Form.FLOAT if options.decimal else Form.POINT) if marks else Form.INT | (least < 0 and Form.NEGATIVE)

    def _forms_of(self, text: pa.Array) -> Form:
        options = self._options
        text = pc.unique(text).drop_null()
        cells = self._trim(text).drop_null()
        forms = Form.NA_WORD if len(cells) < len(text) else NO_FORM
        if not len(cells):
            return forms
        words = options.true_values + options.false_values
        if (_among(cells, words) | _among(pc.ascii_lower(cells), ("true", "false"))).all():
            return forms | Form.BOOL
        for form, pattern in _patterns(options.decimal, options.thousands).items():
            matches = pc.match_substring_regex(cells, f"^(?:{pattern})$")
            if matches.true_count:
                forms |= form | self._extent(cells.filter(matches), form)
                cells = cells.filter(pc.invert(matches))
            if not len(cells):
                return forms
        return forms | Form.TEXT

    def _extent(self, cells: pa.Array, form: Form) -> Form:
        """Tell how large the numbers are. One that no type holds is text."""
        if form not in (Form.INT, Form.FLOAT, Form.POINT):
            return NO_FORM
        cells = self._respell(cells, comma=False)
        floats = arrow_to_numpy(cells.cast(pa.float64()))
        if form is not Form.INT:
            overflowed = np.isinf(floats) & ~arrow_to_numpy(pc.match_substring(cells, "inf", ignore_case=True))
            return Form.TEXT if overflowed.any() else NO_FORM
        forms = Form.NEGATIVE if np.signbit(floats).any() else NO_FORM
        if np.abs(floats).max() < 2**53:
            return forms
        for extent, type in ((Form.PAST_FLOAT, pa.int64()), (Form.PAST_INT64, pa.uint64())):
            try:
                cells.cast(type)
            except pa.ArrowInvalid:
                continue
            return forms | Form.PAST_FLOAT | extent
        return Form.TEXT
