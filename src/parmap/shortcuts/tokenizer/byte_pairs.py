"""The engine for byte-level BPE: fastokens, for the texts that it is known to get right."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any


class BytePairEngine:
    """`twin` is a `tokenizers.Tokenizer` of its own, which it takes apart."""

    def __init__(self, fast_class: Any, twin: Any) -> None:
        self._is_unusual = _unusual_text(twin)
        twin.normalizer = twin.post_processor = None  # fastokens refuses some of these, and needs neither.
        self._fast = _build(fast_class, twin.to_str())

    def __call__(self, texts: list[str]) -> list[list[int] | None]:
        if len(texts) > 1 and not any(map(self._is_unusual, texts)):
            return [encoding.ids for encoding in self._fast.encode_batch(texts)]
        return [None if self._is_unusual(text) else self._fast.encode(text).ids for text in texts]


@lru_cache(maxsize=2)
def _build(fast_class: Any, description: str) -> Any:
    return fast_class.from_json_str(description)


def _unusual_text(backend: Any) -> Callable[[str], object]:
    """Return a test for the texts that are left to the tokenizer itself.

    Those are the ones that it would normalize, since Unicode's tables differ between the engines, and the ones with an
    added token that is not found by a plain search.
    """
    tokens = backend.get_added_tokens_decoder().values()
    normalize = backend.normalizer.normalize_str if backend.normalizer is not None else None
    # Tokens that are not normalized are searched for first, which shows where two overlap.
    has_two_passes = any(not token.normalized for token in tokens)
    contents = [
        normalize(token.content) if normalize and token.normalized else token.content
        for token in tokens
        if token.lstrip or token.rstrip or token.single_word or (token.normalized and (has_two_passes or normalize))
    ]
    search = re.compile("|".join(map(re.escape, contents))).search if contents else None
    return lambda text: (search and search(text)) or (normalize and not text.isascii() and normalize(text) != text)
