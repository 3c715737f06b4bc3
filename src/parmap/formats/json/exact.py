"""Python's JSON parser, run over a file value by value, so that an array of any length needs little memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from parmap.errors import DataFileError
from parmap.formats.chunks import LONGEST_RECORD, Chunk, FileLine, count_lines
from parmap.formats.json.fast import DEEPEST, depth

# Files that were joined have a byte order mark in the middle. DOS ends a file with Ctrl-Z.
_BETWEEN = re.compile(r"[ \t\r\n\ufeff\x1a\x1e]*")
_LONGEST_TOKEN = 32
_ENDS = "the file ends in the middle of a value, so it is probably cut short"
_HINTS = {
    r"'": "JSON needs double quotes; this looks like Python's repr, so write the file with json.dumps",
    r"None|True|False": "JSON spells these null, true and false, so write the file with json.dumps",
    r"//|/\*|#": "JSON has no comments",
    r"```": "Delete the lines of the Markdown code fence",
    r",\s*[]}]": "JSON allows no comma before a closing bracket",
    r",$": "Objects are either on lines of their own, without commas, or within [ and ]",
}


class _RepeatedKeyError(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if json.dumps(members[key]) != json.dumps(value):
                raise _RepeatedKeyError(key)
    return members


_decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode


class TextPosition(NamedTuple):
    """A position in the text, which is cheap to keep for each row."""

    text: str
    offset: int
    origin: FileLine

    def place(self) -> FileLine:
        return self.origin.after(count_lines(self.text[: self.offset].encode()))


class JsonCursor:
    """A cursor over chunks. `by_line` says that each chunk ends with a line, so that no token is cut in two."""

    def __init__(self, chunks: Iterator[Chunk], place: FileLine, by_line: bool) -> None:
        self._chunks = chunks
        self._margin = 0 if by_line else _LONGEST_TOKEN
        self._text, self._offset, self._place = "", 0, place

    def start_at(self, chunk: Chunk) -> None:
        self._text, self._offset, self._place = chunk.data.decode(), 0, chunk.place

    def position(self) -> TextPosition:
        return TextPosition(self._text, self._offset, self._place)

    def error(self, cause: str) -> DataFileError:
        return self.position().place().error(cause)

    def peek(self, read_on: bool = True) -> str:
        """Return the next character that is not a space, or "" at the end of the file (or else of the chunk)."""
        while True:
            self._offset = _BETWEEN.match(self._text, self._offset).end()  # type: ignore[union-attr]
            if self._offset < len(self._text) or not read_on or not self._extend():
                return self._text[self._offset : self._offset + 1]

    def take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            expected = " or ".join(map(repr, allowed))
            cause = f"found {found!r}" if found else _ENDS
            raise self.error(f"invalid JSON: expected {expected}, but {cause}.{self._hint(self._offset)}")
        self._offset += 1
        return found

    def value(self) -> Any:
        """Parse the value at the cursor, which `peek` has put on its first character."""
        while True:
            try:
                value, end = _decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                cut_off = error.pos >= len(self._text) - self._margin or error.msg.startswith("Unterminated string")
                if cut_off and self._extend():
                    continue
                raise self._invalid(error) from None
            except _RepeatedKeyError as error:
                raise self.error(f"an object has the key {error.args[0]!r} twice, with different values.") from None
            except RecursionError:
                raise self._too_deep() from None
            except ValueError as error:
                raise self.error(f"a number is too long to read: {error}") from None
            if end > len(self._text) - self._margin and self._extend():
                continue
            text, start = self._text, self._offset
            brackets = text.count("{", start, end) + text.count("[", start, end)
            if brackets > DEEPEST and depth(text[start:end].encode()) > DEEPEST:
                raise self._too_deep()
            self._offset = end
            return value

    def items(self, brackets: str) -> Iterator[None]:
        """Enter an array or an object, and stop at each of its items, which the caller must consume."""
        self.take(brackets[0])
        if self.peek() == brackets[1]:
            self.take(brackets[1])
            return
        while True:
            yield
            if self.take("," + brackets[1]) != ",":
                return
            self.peek()

    def members(self) -> Iterator[str]:
        """Enter an object, and stop with the key at each value, which the caller must consume."""
        for _ in self.items("{}"):
            if self.peek() != '"':
                self.take('"')
            key = self.value()
            self.take(":")
            self.peek()
            yield key

    def _extend(self) -> bool:
        """Read on, until the unread text has doubled: a long value is then parsed only a few times."""
        rest = self._text[self._offset :]
        if len(rest) > LONGEST_RECORD:
            raise self.error(
                f"a value is longer than the limit of {LONGEST_RECORD >> 20} MiB. "
                "If it holds a list of rows, name that with field=."
            )
        parts, size = [rest], 0
        for chunk in self._chunks:
            parts.append(chunk.data.decode())
            size += len(parts[-1])
            if size >= min(len(rest), LONGEST_RECORD + 1 - len(rest)):
                break
        if len(parts) == 1:
            return False
        self._text, self._offset, self._place = "".join(parts), 0, self.position().place()
        return True

    def _too_deep(self) -> DataFileError:
        return self.error(f"values are nested deeper than the limit of {DEEPEST} levels.")

    def _invalid(self, error: json.JSONDecodeError) -> DataFileError:
        text, start = self._text, self.position().place()
        found = text[error.pos : error.pos + 30].splitlines()[:1]
        cause = f"{error.msg.removesuffix(' at')} at {found[0]!r}" if found else _ENDS
        if found == [""]:
            cause = "the line ends inside a string"
        later = count_lines(text[self._offset : error.pos].encode()) if found else 0
        # In JSON Lines the fault is on the line that stopped short, not on the next, where the parser notices.
        if later and not self._margin and text[error.pos - 1] in "\r\n" and text[error.pos] == "{":
            later, cause = 0, "the object is not closed"
        return start.after(later).error(f"invalid JSON: {cause[0].lower()}{cause[1:]}.{self._hint(error.pos)}")

    def _hint(self, offset: int) -> str:
        """Name the usual mistake that the text at an offset shows, if any."""
        after_comma = self._text[max(offset - 80, 0) : offset].rstrip().endswith(",")
        near = "," * after_comma + "".join(self._text[offset : offset + 30].splitlines()[:1])
        return next((f" {hint}." for pattern, hint in _HINTS.items() if re.match(f",?(?:{pattern})", near)), "")
