"""The engine for WordPiece and Unigram: tokie, for the texts that it is known to get right."""

import re
from functools import lru_cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

_PROBES = ("_a_b _ A__ _", "_a_b _ A__ ª_ _")  # tokie takes another path for text that is all ASCII.
_LONGEST_PART = 2000
_PART = re.compile(rf"(.{{1,{_LONGEST_PART - 1}}}\w) (?=\w)", re.DOTALL)


class WordPieceEngine:
    """`twin` is a `tokenizers.Tokenizer` of its own, which encodes the other texts."""

    def __init__(self, fast_class: Any, twin: Any) -> None:
        tokens = twin.get_added_tokens_decoder().values()
        self._twin, self._fast = twin, _build(fast_class, twin.to_str())
        self._find_added = re.compile("|".join(re.escape(token.content) for token in tokens) or "(?!)").search
        self._agreed: set[str] = set()
        self._tried: set[str] = set()

    def __call__(self, texts: list[str]) -> list[list[int]]:
        return [self._fast_ids(text) or _ids(self._twin, text) for text in texts]

    def _fast_ids(self, text: str) -> list[int] | None:
        if self._find_added(text) or not (self._agreed.issuperset(text) or self._try_characters(text)):
            return None
        # On several threads tokie cuts a long text anywhere, so it gets short parts that end between two words.
        parts, start = [], 0
        while len(text) - start > _LONGEST_PART:
            if (part := _PART.match(text, start)) is None:
                return None
            parts.append(_ids(self._fast, part[1]))
            start = part.end()
        parts.append(_ids(self._fast, text[start:]))
        if min(map(len, parts)) <= 1:
            return None  # It gives one token for a text of just white space, and the tokenizer none.
        return list(chain.from_iterable(parts)) if start else parts[0]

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
