"""From the encoding that a text file has to UTF-8, which is all that the readers know."""

import codecs
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_ONE_BYTE = re.compile(r"ascii|iso8859-\d+|cp125\d|cp437|cp85\d|cp866|koi8-\w|mac-\w+")

# What text in another encoding looks like when it is read as Windows-1252.
_LETTER = "A-Za-zÀ-ÖØ-öø-ÿ"
_NOT_WESTERN = re.compile(
    rf"""[À-ÖØ-öø-ÿ]{{3}} | [^\x00-\x7f]{{5}} | [ÐðÞþÝýÿ¤¦¨¬¯¸ƒˆ˜\0] | [ÂÃ](?![A-Za-z])
    | (?<![{_LETTER}])[À-ÖØ-öø-ÿŒŠŽœšž]{{2}}(?![A-Za-z]) | [a-z][¡£¥±¶¼¾¿] | [a-ln-z][³¹]
    | [{_LETTER}][¡-¬®-³µ¶¸-¿×÷†‡‰][a-zà-ÿ] | [a-z][À-ÖØ-Ý] | (?<![{_LETTER}])[ìòù][a-z]""",
    re.VERBOSE,
)
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")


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

    def codec(self, head: bytes) -> str:
        """Name the codec of a file that starts with these bytes."""
        if self.encoding is not None:
            return self.encoding
        for mark, name in _MARKS.items():
            if head.startswith(mark):
                return name
        head = head[:4096]
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > 4 * min(even, odd) and max(even, odd) >= max(2, len(head) // 8):
            return "utf-16-be" if even > odd else "utf-16-le"
        return "utf-8"


def keeps_ascii(codec: str) -> bool:
    """Tell whether a byte below 128 is always that ASCII character, so that the stored bytes can be cut at lines."""
    return codec == "utf-8" or bool(_ONE_BYTE.fullmatch(codec))


def is_utf8(data: bytes) -> bool:
    if data.isascii():
        return True
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def as_windows_1252(data: bytes) -> str | None:
    """Decode bytes that are not UTF-8, if they read as a Western language and no part of them is UTF-8."""
    if _UTF8_SEQUENCE.search(data):
        return None
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    return None if _NOT_WESTERN.search(text) else text
