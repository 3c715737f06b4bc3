"""The grammar of one dialect of CSV: where its records end, and what their fields hold."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from parmap.formats.chunks import MOST_COLUMNS, Lines

_QUOTING = (
    "If quotes are plain text in this file, pass quoting=3. "
    'If it writes a quote within a field as \\", pass escapechar="\\\\".'
)
_UNCLOSED = f"a quote is never closed. {_QUOTING}"
_TOO_WIDE = (
    f"there are more fields than the limit of {MOST_COLUMNS:,} columns. "
    'Store the values as one list for each row, or read the lines with load_dataset("text", ...).'
)


class _Quoted(bytes):
    __slots__ = ()


QUOTED_EMPTY = _Quoted()
"""The field `""`. It equals a bare empty field, and only `is` tells them apart."""


class Record(NamedTuple):
    start: int
    end: int
    fields: list[bytes]
    """Empty for a blank line or a comment."""
    fault: str | None = None

    @property
    def is_unclosed(self) -> bool:
        return self.fault == _UNCLOSED


class _Patterns(NamedTuple):
    record: re.Pattern[bytes]
    sound_record: re.Pattern[bytes]
    field: re.Pattern[bytes]
    blank: re.Pattern[bytes]
    escape: re.Pattern[bytes]


@dataclass(frozen=True)
class Dialect:
    """A quote opens a field only at its start. Anywhere else it is text, as in `5" disk`."""

    sep: bytes
    """One character, or else a regular expression, as in pandas."""
    quote: bytes = b'"'
    doublequote: bool = True
    escape: bytes = b""
    comment: bytes = b""
    terminator: bytes = b""
    skips_spaces: bool = False

    def suits_arrow(self, data: bytes) -> bool:
        """Tell whether Arrow's parser, which forgives any quote, splits these whole records as `records` does."""
        if not self._is_plain(data):
            return False
        quotes = self.paired_quotes(data)
        if quotes is not None:
            return len(quotes) % 2 == 0
        end, data = 0, data + b"\n"
        while match := self.patterns.sound_record.match(data, end):
            end = match.end()
        return end == len(data)

    def records(self, data: bytes, position: int = 0) -> Iterator[Record]:
        """Split whole records into fields. After a quote that is never closed, no record follows."""
        patterns = self.patterns
        while position < len(data):
            start, fields, fault = position, list[bytes](), None
            if blank := patterns.blank.match(data, position):
                position = blank.end()
                yield Record(start, position, [])
                continue
            while True:
                match = patterns.field.match(data, position)
                if match is None or len(fields) == MOST_COLUMNS:
                    yield Record(start, len(data), fields, _TOO_WIDE if match else _UNCLOSED)
                    return
                quoted, plain = match["quoted"], match["plain"]
                if quoted is not None and plain.strip(b" "):
                    fault = fault or f"{plain[:20].decode(errors='replace')!r} follows a closing quote. {_QUOTING}"
                fields.append(self._unescaped(plain, False) if quoted is None else self._unescaped(quoted, True))
                position = match.end()
                if match["sep"] is None:
                    break
            yield Record(start, position, fields, fault)

    def _unescaped(self, text: bytes, quoted: bool) -> bytes:
        if self.escape and self.escape in text:
            doubled = self.quote * 2
            return self.patterns.escape.sub(lambda m: m[1] or (self.quote if quoted else doubled), text)
        return (text.replace(self.quote * 2, self.quote) or QUOTED_EMPTY) if quoted else text

    def _is_plain(self, data: bytes) -> bool:
        """Tell whether only a one-byte separator, quotes and line ends have a meaning in these bytes."""
        if len(self.sep) > 1 or self.terminator not in (b"", b"\n") or (self.terminator and b"\r" in data):
            return False
        if self.skips_spaces or (self.quote and not self.doublequote and self.quote * 2 in data):
            return False
        return not any(mark and mark in data for mark in (self.escape, self.comment))

    def paired_quotes(self, data: bytes) -> Any:
        """Return the quotes' offsets, if they open and close fields by turns. Counting them then finds records."""
        if not self._is_plain(data):
            return None
        if not self.quote or self.quote not in data:
            return np.empty(0, np.int64)
        array = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(array == self.quote[0])
        borders = np.zeros(256, np.bool_)
        borders[list(self.sep + self.quote + b"\r\n")] = True
        # At either end of the data, clipping makes a quote its own neighbour.
        before, after = array.take(quotes[::2] - 1, mode="clip"), array.take(quotes[1::2] + 1, mode="clip")
        return quotes if borders[before].all() and borders[after].all() else None

    @cached_property
    def patterns(self) -> _Patterns:
        quote, escape, comment = map(re.escape, (self.quote, self.escape, self.comment))
        enders = re.escape(self.terminator) or rb"\r\n"
        end = rb"(?:%s)" % (re.escape(self.terminator) or rb"\r\n|\n|\r")
        escaped = rb"|%s.?" % escape if escape else b""
        if len(self.sep) == 1:
            sep = re.escape(self.sep)
            letter = rb"[^%s]++" % (sep + enders + escape + comment)
        else:
            sep = rb"(?:%s)" % self.sep.replace(rb"\s", rb"[^\S\r\n]")
            letter = rb"(?!%s)[^%s]" % (sep, enders + escape + comment)
        plain = rb"(?>(?:%s%s)*)" % (letter, escaped)
        doubled = rb"|%s" % (quote * 2) if self.doublequote else b""
        inside = rb"(?>(?:[^%s]++%s%s)*)" % (quote + escape, doubled, escaped) if quote else b""
        quote = quote or rb"(?!)"
        lead = rb"[ ]*+" if self.skips_spaces else b""
        tail = rb"(?:%s[^%s]*+)?" % (comment, enders) if comment else b""
        if self.sep == rb"\s+":
            lead, tail = rb"[ \t]*+", rb"[ \t]*+" + tail
            sep += rb"(?![ \t%s]|\Z)" % (enders + comment)

        def record(after_quote: bytes) -> bytes:
            field = rb"%s(?>%s%s%s%s|(?!%s)%s)" % (lead, quote, inside, quote, after_quote, quote, plain)
            return rb"%s(?>(?:%s%s)*)%s%s" % (field, sep, field, tail, end)

        field = rb"%s(?:%s(?P<quoted>%s)%s|(?!%s))(?P<plain>%s)" % (lead, quote, inside, quote, quote, plain)
        spaces = rb"[ ]*+" if self.sep == b"\t" else rb"[ \t]*+"
        sources = (
            record(plain),
            record(b""),
            rb"%s(?:(?P<sep>%s)|%s(?:%s|\Z))" % (field, sep, tail, end),
            rb"%s%s(?:%s|\x1a?\Z)" % (spaces, tail, end),
            rb"%s(.)|%s" % (escape, quote * 2),
        )
        return _Patterns(*(re.compile(source, re.DOTALL) for source in sources))


class RecordEnds(Lines):
    """Where the records of one block end."""

    too_long = "A quote that is never closed is the usual cause. If quotes are plain text here, pass quoting=3."

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._paired = False

    def last_end(self, data: bytes) -> int:
        quotes = self._dialect.paired_quotes(data)
        if quotes is None:
            end, limit = 0, len(data) - data.endswith(b"\r")
            while match := self._dialect.patterns.record.match(data, end, limit):
                end = match.end()
        else:
            end = super().last_end(data)
            while (before := int(np.searchsorted(quotes, end))) % 2:
                end = super().last_end(data[: quotes[before - 1] + 1])
        self._paired = quotes is not None and end > 0
        return end

    def first_end(self, data: bytes) -> int:
        match = self._dialect.patterns.record.match(data, 0, len(data) - data.endswith(b"\r"))
        self._paired = self._paired and match is not None and self._dialect.suits_arrow(match[0])
        return match.end() if match else 0

    def were_paired(self) -> bool:
        """Tell, once, whether finding the end of the latest chunk showed that it suits Arrow."""
        paired, self._paired = self._paired, False
        return paired
