"""The keywords about a text file's encoding, and chardet's name for it where they give none."""

import codecs
import inspect
from dataclasses import dataclass

_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ALPHABETS = ("cp1251", "koi8-r", "cp1253", "cp1254", "cp1255", "cp1256", "cp874")
_EAST_ASIAN = ("gb18030", "big5", "cp932", "euc-jp", "cp949")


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
    except ImportError as error:  # Old versions of pip miss it beside an old requests.
        raise ImportError("A file is not plain UTF-8. Pass encoding=, or: pip install chardet") from error

    if "include_encodings" not in inspect.signature(chardet.detect_all).parameters:
        # Such an old chardet takes most European code pages for one. As UTF-8, the file is refused with advice.
        name = chardet.detect(sample)["encoding"] or ""
        return codecs.lookup(name).name if name.lower().startswith(("utf-16", "utf-32")) else "utf-8"
    # chardet takes all encodings to be equally common, so "città" would be Russian and "Muñoz" Polish.
    rare = min(sum(byte > 127 for byte in sample[:1000]) / 20, 0.5)
    weights = {"cp1252": 1, "cp1250": 0.5} | dict.fromkeys(_UNICODE, 1) | dict.fromkeys(_ALPHABETS + _EAST_ASIAN, rare)
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=weights, no_match_encoding="utf-8", compat_names=False
    )
    scores = {codecs.lookup(each["encoding"] or "utf-8").name: each["confidence"] + 0.001 for each in guesses}
    return max(scores, key=lambda name: scores[name] * weights.get(name, rare))
