"""The engine for WordPiece: tokie, for the texts that it is known to get right."""

import re
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

_PROBES = ("_a_b _ A__ _", "_a_b _ A__ é_ _")  # tokie takes another path for text that is all ASCII.
_LONGEST_PART = 2000


class WordPieceEngine:
    """`twin` is a `tokenizers.Tokenizer` of its own, which new characters are tried on."""

    def __init__(self, fast_class: Any, twin: Any) -> None:
        tokens = twin.get_added_tokens_decoder().values()
        self._twin, self._fast = twin, _build(fast_class, twin.to_str())
        self._find_added = re.compile("|".join(re.escape(token.content) for token in tokens) or "(?!)").search
        self._agreed: set[str] = set()
        self._tried: set[str] = set()

    def __call__(self, texts: list[str]) -> list[list[int] | None]:
        return list(map(self._fast_ids, texts))

    def _fast_ids(self, text: str) -> list[int] | None:
        if self._find_added(text) or not (self._agreed.issuperset(text) or self._try_characters(text)):
            return None
        # On several threads tokie cuts a long text anywhere, so it gets short parts that end at a space.
        ids, start = [], 0
        while len(text) - start > _LONGEST_PART:
            if (stop := text.rfind(" ", start + 1, start + _LONGEST_PART)) < 0:
                return None
            ids += _ids(self._fast, text[start:stop])
            start = stop
        return ids + _ids(self._fast, text[start:])

    def _try_characters(self, text: str) -> bool:
        """The two have other Unicode tables, so each new character is tried on both, in each place of a word."""
        for character in set(text) - self._tried:
            probes = [probe.replace("_", character) for probe in _PROBES]
            if all(_ids(self._fast, probe) == _ids(self._twin, probe) for probe in probes):
                self._agreed.add(character)
            self._tried.add(character)
        return self._agreed.issuperset(text)


@lru_cache(maxsize=2)
def _build(fast_class: Any, description: str) -> Any:
    with TemporaryDirectory() as folder:
        (path := Path(folder, "tokenizer.json")).write_text(description, encoding="utf-8")
        return fast_class.from_json(str(path))


def _ids(tokenizer: Any, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
    return ids
