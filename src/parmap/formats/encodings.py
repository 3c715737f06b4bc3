"""Naming a text file's encoding. The readers know only UTF-8."""

import codecs
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from parmap.files import DataFile
from parmap.files.opening import FIRST_READ, open_content

_ONE_BYTE = re.compile(r"ascii|iso8859-\d+|cp125\d|cp437|cp85\d|cp866|cp874|koi8-\w|mac-\w+")
ASCII, _CONTINUATIONS = bytes(range(128)), bytes(range(128, 192))

# Given a few words and all that it knows, chardet takes "città" for Baltic and "à" for Russian.
_UNICODE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_LATIN = ("cp1252", "cp1250", "cp1254")
_OTHERS = ("cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874", "gb18030", "big5", "cp932", "euc-jp", "cp949")
_NO_EVIDENCE = 0.002
_UNKNOWN = "unknown"


@dataclass(frozen=True)
class Decoding:
    """The `encoding` and `encoding_errors` keywords. No encoding means that the file's bytes decide."""

    encoding: str | None = None
    errors: str = "strict"

    @classmethod
    def of(cls, encoding: str | None, errors: str | None) -> "Decoding":
        try:
            codecs.lookup_error(errors or "strict")
            name = encoding and codecs.lookup(encoding).name
        except LookupError as error:
            raise ValueError(f"encoding={encoding!r}, encoding_errors={errors!r}: {error}") from None
        return cls("utf-8" if name == "utf-8-sig" else name, errors or "strict")

    def codec(self, file: DataFile, head: bytes | None = None) -> str | None:
        """Name the file's codec. With `head`, its first bytes, return None if only later ones can tell."""
        if self.encoding is not None:
            return self.encoding
        if head is not None and b"\0" not in head:
            if head.removeprefix(codecs.BOM_UTF8).isascii():
                return None
            if utf8_share(head) > 0.99:  # The last character may be cut off.
                return "utf-8"
        codec = detect_encoding(file).codec
        # Whoever says what to do with bad bytes takes the file for Unicode.
        is_usable = codec != _UNKNOWN and (self.errors == "strict" or codec.startswith("utf"))
        return codec if is_usable else "utf-8"

    def was_misread(self, file: DataFile) -> bool:
        """Tell whether the first release, which took any code page for Windows-1252, may have given other letters."""
        was_guessed = self.encoding is None and self.errors == "strict"
        return was_guessed and not detect_encoding(file).codec.startswith(("utf", "cp1252"))


class Detected(NamedTuple):
    codec: str
    offset: int = 0
    """Where the first byte beyond ASCII is."""


@lru_cache(maxsize=1024)
def detect_encoding(file: DataFile) -> Detected:
    """Ask chardet about the file's first text beyond ASCII, so that every block and process gets one answer."""
    with open_content(file) as content:
        offset = len(content.read(3)) if content.peek(3) == codecs.BOM_UTF8 else 0
        data = content.read(FIRST_READ)
        is_wide = b"\0" in data or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if is_wide and not offset:
            codec = next(iter(_scores(data[: len(data) & ~3] or data, _UNICODE)), "utf-8")
            # A few NULs are enough for chardet to read pairs of ASCII letters as Chinese.
            text = data.decode(codec, "ignore")
            is_misread = utf8_share(data) > 0.99 and 4 * sum(letter >= "\u0900" for letter in text) > len(text)
            return Detected("utf-8" if is_misread else codec)
        while data and data.isascii():
            offset, data = offset + len(data), content.read(FIRST_READ)
        data += content.read(FIRST_READ)
        data += content.read(3 - len(content.peek(3).ljust(3).lstrip(_CONTINUATIONS)))
    # Damaged UTF-8 is still UTF-8, and chardet would name a code page for it.
    if utf8_share(data) > 0.5 or re.search(rb"\A[\0-\x7f]*+[\xc2\xc3]\Z|\n\xff\xfe", data):
        return Detected("utf-8")
    return Detected(_code_page(data), offset + len(data) - len(data.lstrip(ASCII)))


def _code_page(data: bytes) -> str:
    # chardet weighs all that it gets, and a table's numbers and English words would drown the few that matter.
    words = b" %s " % b" ".join(word for word in dict.fromkeys(re.split(rb'[\s,;|"]', data)) if not word.isascii())
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", words)]
    scores = _scores(words, _LATIN if 2 * runs.count(1) >= len(runs) else _LATIN + _OTHERS)
    western = scores.pop("cp1252", 0)
    codec, score = next(iter(scores.items()), (_UNKNOWN, 0))
    # A list of Western names scores about as well in Windows-1250, so that must be well ahead. A tie is no doubt:
    # chardet gives the best score to both code pages of a pair that it confuses.
    if score < _NO_EVIDENCE or (score != western and score < 2 * western):
        # In Windows-1252 the Polish letter of "Gdańsk" is an ñ, which only a vowel follows.
        return _UNKNOWN if re.search(rb"\xf1[ b-df-hj-np-tv-z]", words) else "cp1252"
    # Czech words with ý pass for Turkish.
    return _UNKNOWN if codec == "cp1254" else codec


def _scores(data: bytes, candidates: tuple[str, ...]) -> dict[str, float]:
    """Return chardet's confidence in each codec that fits, the best first."""
    import chardet

    found = chardet.detect_all(data, ignore_threshold=True, include_encodings=candidates, no_match_encoding=None)
    return {codecs.lookup(name).name: each["confidence"] for each in found if (name := each["encoding"])}


def keeps_ascii(codec: str | None) -> bool:
    """Tell whether a byte below 128 is always that ASCII character, so that the stored bytes can be cut at lines."""
    return codec in (None, "utf-8") or bool(_ONE_BYTE.fullmatch(codec or ""))


def is_utf8(data: bytes) -> bool:
    if data.isascii():
        return True
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def utf8_share(data: bytes) -> float:
    """Return the share of the bytes beyond ASCII that are valid UTF-8."""
    invalid = len(data) - len(data.decode(errors="ignore").encode())
    return 1 - invalid / len(data.translate(None, ASCII)) if invalid else 1
