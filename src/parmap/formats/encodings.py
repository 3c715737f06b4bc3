"""The keywords about a text file's encoding, and chardet's name for it where they give none."""

import codecs
import inspect
import json
import re
from dataclasses import dataclass

_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ALPHABETS = ("cp1251", "koi8-r", "cp1253", "cp1254", "cp1255", "cp1256", "cp874")
_EAST_ASIAN = ("gb18030", "big5", "cp932", "euc-jp", "cp949")
# What text in another encoding looks like when it is read as Windows-1252.
_LETTER = "A-Za-zÀ-ÖØ-öø-ÿ"
_NOT_WESTERN = re.compile(
    rf"""[À-ÖØ-öø-ÿ]{{3}} | [^\x00-\x7f]{{5}} | [ÐðÞþÝýÿ¤¦¨¬¯¸ƒˆ˜\0\ufffd] | [ÂÃ](?![A-Za-z])
    | (?<![{_LETTER}])[À-ÖØ-öø-ÿŒŠŽœšž]{{2}}(?![A-Za-z]) | [a-z][¡£¥±¶¼¾¿] | [a-ln-z][³¹]
    | [{_LETTER}][¡-¬®-³µ¶¸-¿×÷†‡‰][a-zà-ÿ] | [a-z][À-ÖØ-Ý] | (?<![{_LETTER}])[ìòù][a-z]""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Decoding:
    """The `encoding` and `encoding_errors` keywords. No encoding means that the file's bytes decide."""

    encoding: str | None = None
    errors: str = "strict"

    @property
    def drops_mark(self) -> bool:
        """Whether UTF-8's byte order mark is left out of the text."""
        return self.encoding in (None, "utf-8")

    @classmethod
    def of(cls, encoding: str | None, errors: str | None) -> "Decoding":
        try:
            codecs.lookup_error(errors or "strict")
            name = encoding and codecs.lookup(encoding).name
        except LookupError as error:
            raise ValueError(f"encoding={encoding!r}, encoding_errors={errors!r}: {error}") from None
        return cls("utf-8" if name == "utf-8-sig" else name, errors or "strict")


def name_encoding(sample: bytes) -> str:
    try:
        import chardet
    except ImportError:  # Old versions of pip miss it beside an old requests.
        return _unicode_or_western(sample)
    if "include_encodings" not in inspect.signature(chardet.detect_all).parameters:
        return _unicode_or_western(sample)
    # chardet takes all encodings to be equally common, so "città" would be Russian and "Muñoz" Polish.
    rare = min(sum(byte > 127 for byte in sample[:1000]) / 20, 0.5)
    weights = {"cp1252": 1, "cp1250": 0.5} | dict.fromkeys(_UNICODE, 1) | dict.fromkeys(_ALPHABETS + _EAST_ASIAN, rare)
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=weights, no_match_encoding="utf-8", compat_names=False
    )
    scores = {codecs.lookup(each["encoding"] or "utf-8").name: each["confidence"] + 0.001 for each in guesses}
    return max(scores, key=lambda name: scores[name] * weights.get(name, rare))


def _unicode_or_western(sample: bytes) -> str:
    """Name what the first release read, for where chardet is too old to tell. As UTF-8, other files are refused."""
    if (marked := json.detect_encoding(sample)) in ("utf-16", "utf-32"):
        return marked
    even, odd = sample[:4096:2].count(0), sample[1:4096:2].count(0)
    if max(even, odd) > 4 * min(even, odd) and max(even, odd) >= max(2, len(sample[:4096]) // 8):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8" if _NOT_WESTERN.search(sample.decode("cp1252", "replace")) else "cp1252"
