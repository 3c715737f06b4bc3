"""`load_dataset`'s keywords for CSV, which are those of `pandas.read_csv`."""

import csv
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from parmap.formats.base import check_choice
from parmap.formats.csv.dialect import Dialect
from parmap.formats.encodings import Decoding
from parmap.keywords import accept_defaults

_LACKING = {"converters": None, "dialect": None, "prefix": None, "date_format": None, "mangle_dupe_cols": True}
_LACKING |= {"index_col": None, "error_bad_lines": True, "warn_bad_lines": True}
_TUNING = ("chunksize", "engine", "memory_map", "float_precision", "verbose")
_ALIASES = {"delimiter": "sep", "column_names": "names"}


@dataclass(frozen=True)
class CsvOptions:
    """None, for `sep`, `quoting`, `decimal` and `skipinitialspace`, means that the file decides.

    The `repr` is part of cache keys and stream states.
    """

    decoding: Decoding
    sep: str | None = None
    quotechar: str | None = '"'
    quoting: int | None = None
    doublequote: bool = True
    escapechar: str | None = None
    comment: str | None = None
    lineterminator: str | None = None
    skipinitialspace: bool | None = None
    header: int | str | None = "infer"
    names: tuple[str, ...] | None = None
    usecols: tuple[str | int, ...] | None = None
    skiprows: int | tuple[int, ...] | None = None
    skipfooter: int = 0
    nrows: int | None = None
    skip_blank_lines: bool = True
    on_bad_lines: str = "error"
    decimal: str | None = None
    thousands: str | None = None
    true_values: tuple[str, ...] = ()
    false_values: tuple[str, ...] = ()
    na_values: tuple[tuple[str | None, tuple[str, ...]], ...] = ()
    """The words for each column's name, or under None for all columns."""
    keep_default_na: bool = True
    na_filter: bool = True
    declared: tuple[str, ...] = field(default=(), repr=False)
    """The columns of `features`."""
    declares_text: bool = field(default=False, repr=False)

    @property
    def is_stated(self) -> bool:
        """Tell whether the caller said anything about the table's shape, which a guess must then not overrule."""
        return self.sep is not None or self.header != "infer" or self.names is not None or bool(self.declared)

    @property
    def lacks_header(self) -> bool:
        return self.header is None or (self.header == "infer" and self.names is not None)

    @property
    def tells_empty_text(self) -> bool:
        return self.declares_text and self.keep_default_na and self.na_filter

    @property
    def counts_rows(self) -> bool:
        """Tell whether a record's fate depends on its number, which rules out reading from the middle."""
        return isinstance(self.skiprows, tuple) or self.skipfooter > 0 or self.nrows is not None

    def dialect(self, sep: bytes) -> Dialect:
        marks = (self.quotechar, self.escapechar, self.comment, self.lineterminator)
        quote, escape, comment, terminator = ((mark or "").encode() for mark in marks)
        sep = b"\t" if sep == rb"\t" else sep
        try:
            sep = re.escape(sep) if len(sep) > 1 and re.match(sep, b"") else sep
        except re.error as error:
            raise ValueError(f"A long sep is a regular expression, and this is not one: {error}") from None
        return Dialect(sep, quote, self.doublequote, escape, comment, terminator, bool(self.skipinitialspace))


def parse_options(keywords: Mapping[str, Any]) -> CsvOptions:
    given = {key: value for key, value in keywords.items() if key not in _TUNING and key not in _ALIASES}
    given |= {name: keywords[alias] for alias, name in _ALIASES.items() if keywords.get(alias) is not None}
    decoding = Decoding.of(given.pop("encoding", None), given.pop("encoding_errors", None))
    if given.get("quoting") is not None:
        check_choice("quoting", given["quoting"], range(4))
    if given.get("quoting") == csv.QUOTE_NONE:
        given["quotechar"] = None
    if given.get("index_col") is False:
        del given["index_col"]
    known = {option.name for option in fields(CsvOptions)[1:] if option.repr}
    accept_defaults("load_dataset", {key: given.pop(key) for key in list(given) if key not in known}, _LACKING)

    for key in ("usecols", "skiprows"):
        if callable(given.get(key)):
            raise NotImplementedError(f"load_dataset() does not support a function as {key}=. Pass a list.")
    for key in ("true_values", "false_values"):
        given[key] = tuple(sorted(_words(given.get(key))))
    if given.get("names") is not None:
        given["names"] = _words(given["names"])
        if len(set(given["names"])) < len(given["names"]):
            raise ValueError(f"names= has a name twice: {list(given['names'])}")
    if given.get("usecols") is not None:
        given["usecols"] = tuple(sorted(given["usecols"], key=repr))
    if isinstance(given.get("skiprows"), Iterable):
        given["skiprows"] = tuple(sorted(given["skiprows"]))
    missing = given.get("na_values")
    by_column = missing.items() if isinstance(missing, Mapping) else [(None, missing)]
    given["na_values"] = tuple((name, _spellings(_words(words))) for name, words in by_column)
    if given.get("thousands") == "." and given.get("decimal") is None:
        given["decimal"] = ","
    return _checked(CsvOptions(decoding, **given))


def _words(values: Any) -> tuple[str, ...]:
    if values is None:
        return ()
    return tuple(map(str, values if isinstance(values, Iterable) and not isinstance(values, str) else [values]))


def _spellings(words: tuple[str, ...]) -> tuple[str, ...]:
    """A whole number stands for a missing value with or without ".0"."""
    whole = [word.removesuffix(".0") for word in words if re.fullmatch(r"-?\d+(\.0)?", word)]
    return tuple(sorted({*words, *whole, *(f"{word}.0" for word in whole)}))


def _checked(options: CsvOptions) -> CsvOptions:
    check_choice("on_bad_lines", options.on_bad_lines, ("error", "warn", "skip"))
    for key in ("quotechar", "escapechar", "comment", "lineterminator"):
        value = getattr(options, key)
        if value is not None and not (isinstance(value, str) and len(value) == 1 and value.isascii()):
            raise ValueError(f"{key} must be one ASCII character, not {value!r}")
    for key in ("decimal", "thousands"):
        value = getattr(options, key)
        if value is not None and not (isinstance(value, str) and len(value) == 1):
            raise ValueError(f"{key} must be one character, not {value!r}")
    if options.decimal is not None and options.decimal == options.thousands:
        raise ValueError(f"decimal and thousands are both {options.decimal!r}")
    if options.sep is not None and (not isinstance(options.sep, str) or options.sep in ("", "\n", options.quotechar)):
        raise ValueError(f"sep={options.sep!r} cannot separate fields")
    if options.header not in ("infer", None) and (type(options.header) is not int or options.header < 0):
        raise ValueError(f'header must be "infer", None or the number of a row, not {options.header!r}')
    for key in ("skiprows", "skipfooter", "nrows"):
        value = getattr(options, key)
        if not isinstance(value, tuple | None) and (not isinstance(value, int) or value < 0):
            raise ValueError(f"{key} must be a number of rows, not {value!r}")
    return options
