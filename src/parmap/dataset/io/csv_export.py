"""`to_csv`, in bounded memory. `formats/csv/declared.py` reads its cells back."""

import csv
import math
import re
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.dataset.io.exporting import ExportFile, Options, Rendered, json_text, rendered, write_texts
from parmap.table.convert.decode import to_python
from parmap.table.features import ClassLabel, Feature, Features, Value
from parmap.table.formatting import to_frame
from parmap.table.table import Table

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_HARMLESS = re.compile(r"\s*(?:[+-]?\d*\.?\d*|[^\s=+\-@\uff1d\uff0b\uff0d\uff20].*)", re.DOTALL)
# Python's writer cannot quote just the empty strings. No stored text has lone surrogates, so they stand in.
_EMPTY_TEXT = "\udfff\ud800"


def write_csv(table: Table, file: ExportFile, options: Options, for_spreadsheet: bool) -> int:
    compression, encoding = options.pop("compression", "infer"), options.pop("encoding", "utf-8")
    render = partial(_csv_text, table.features, options, for_spreadsheet)
    if not len(table):
        return write_texts([render(table.to_arrow(), 0)], encoding, file, compression)
    with closing(rendered(table, render, file, "Writing CSV")) as results:
        return write_texts(results, encoding, file, compression)


def _csv_text(features: Features, options: Options, for_spreadsheet: bool, batch: pa.Table, start: int) -> Rendered:
    writer = _CsvWriter(features, options.copy(), for_spreadsheet)
    return writer.text(batch, start), writer.notes


class _CsvWriter:
    """`notes` has one warning for each topic, about the first cell that gave cause for it."""

    def __init__(self, features: Features, options: Options, for_spreadsheet: bool) -> None:
        self._header, self._index = options.pop("header", True), options.pop("index", False)
        self._features, self._options, self._for_spreadsheet = features, options, for_spreadsheet
        self._names = list(features if options.get("columns") is None else options["columns"])
        self._needs_pandas = self._index or not isinstance(self._header, bool) or not options.keys() <= {"sep"}
        self.notes: dict[str, str] = {}

    def text(self, batch: pa.Table, start: int) -> str:
        titles = False if start else self._header
        if titles is not False and titles is not None:
            titles = self._guarded(self._names if titles is True else list(map(str, titles)), "the header")
        text = self._by_pandas(batch, start, titles) if self._needs_pandas else self._plain(batch, titles)
        # A reader takes the first of these for a byte order mark.
        return "\ufeff" + text if not start and text.startswith("\ufeff") else text

    def _plain(self, batch: pa.Table, titles: Any) -> str:
        lines = _LineList()
        # The writer quotes a value with a lone carriage return only if that is part of its line end.
        writer = csv.writer(lines, delimiter=self._options.get("sep", ","), lineterminator="\r\n")
        writer.writerows([titles] if titles else [])
        writer.writerows(zip(*(self._cells(batch[name], name) for name in self._names), strict=True))
        return "".join([line[:-2] + "\n" for line in lines]).replace(_EMPTY_TEXT, '""')

    def _by_pandas(self, batch: pa.Table, start: int, titles: Any) -> str:
        frame = to_frame(batch, self._features, integer_object_nulls=True)
        frame.index += start
        for name in filter(self._features.__contains__, self._names):
            cells, feature = self._cells(batch[name], name), self._features[name]
            # pandas' keywords spell numbers and instants.
            if not isinstance(feature, Value) or "string" in feature.dtype or "duration" in feature.dtype:
                frame[name] = np.array(cells, object)
        return str(frame.to_csv(header=titles, index=self._index, **{"lineterminator": "\n", **self._options}))

    def _cells(self, column: pa.ChunkedArray, name: str) -> list[Any]:
        feature, where = self._features[name], f"the column {name!r}"
        values = to_python(column, feature)
        if isinstance(feature, ClassLabel):
            return self._labels(values, feature, where)
        if not isinstance(feature, Value):
            return self._as_json(values, column, feature, where)
        if pa.types.is_floating(column.type):
            # The shortest text that reads back as the same number of this width.
            width = np.dtype(f"float{column.type.bit_width}").type
            values = [None if value is None or math.isnan(value) else str(width(value)) for value in values]
            if values.count(None) > column.null_count:
                self._note_loss("NaN", where)
        elif pa.types.is_duration(column.type) and self._for_spreadsheet:
            return self._guarded([None if value is None else str(value) for value in values], where)
        elif "string" in feature.dtype:
            values = self._guarded(values, where)
            if "" in values and (self._needs_pandas or len(self._names) == 1):
                self._note_loss("empty text", where)
            elif "" in values:
                return [_EMPTY_TEXT if value == "" else value for value in values]
        return values

    def _labels(self, values: list[Any], feature: ClassLabel, where: str) -> list[Any]:
        names = feature.names
        if not any(name.isdecimal() and index != int(name) < len(names) for index, name in enumerate(names)):
            return values
        self.notes.setdefault(
            "labels", f"to_csv wrote the names of the labels in {where}, since their numbers would be read as names."
        )
        texts = self._guarded(list(names), where)
        return [value if value is None or value < 0 else texts[value] for value in values]

    def _as_json(self, values: list[Any], column: pa.ChunkedArray, feature: Feature, where: str) -> list[Any]:
        from parmap.formats.json.declared import writer_for

        convert = writer_for(column, feature)
        values = list(map(convert, values)) if convert else values
        if "float" in repr(feature) and any(map(_has_no_json, values)):
            self._note_loss("NaN or infinity within a list or dict", where)
        return [None if value is None else json_text(value) for value in values]

    def _guarded(self, cells: list[Any], where: str) -> list[Any]:
        """Keep text that a spreadsheet would run as a formula from running, or else warn of it."""
        if self._for_spreadsheet:
            return ["'" + cell if cell and _FORMULA.match(cell) else cell for cell in cells]
        if "formula" not in self.notes:
            suspects = filter(_FORMULA.match, filter(None, cells))
            if cell := next((cell for cell in suspects if not _HARMLESS.fullmatch(cell)), None):
                self.notes["formula"] = (
                    f"to_csv wrote {cell[:40]!r} in {where} as it is, and a spreadsheet would run such text as a "
                    "formula. That is right for training data. If people will open the file, pass "
                    "for_spreadsheet=True, which puts an apostrophe before such text."
                )
        return cells

    def _note_loss(self, what: str, where: str) -> None:
        self.notes.setdefault(
            what,
            f"to_csv wrote {what} in {where} as it writes None, and it will be read back as None. "
            "Use to_parquet() to keep it.",
        )


def _has_no_json(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_no_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and not math.isfinite(value)


class _LineList(list[str]):
    write = list.append
